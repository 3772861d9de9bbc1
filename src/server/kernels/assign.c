/* Ops that create, read and assign whole variables. */
#include <stdlib.h>

#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"

/* The shared_name with which TensorFlow requests a new anonymous variable on each run. */
static const char anonymous_name[] = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";

/* Kernel variants: a resource variable or a TF1 reference variable. */
enum {
    RESOURCE,
    REFERENCE
};

static void free_spec(void *state)
{
    shoal_variable_spec *spec = state;
    free((char *)spec->container);
    free((char *)spec->name);
    free(spec);
}

static shoal_code prepare_open(shoal_kernel *kernel, const shoal_kernel_node *node,
                               shoal_error *error)
{
    shoal_variable_spec *spec = kernel->state = calloc(1, sizeof *spec);
    if (spec == nullptr) {
        return shoal_fail_memory(error, "a variable");
    }
    spec->is_reference = kernel->def->variant == REFERENCE;
    spec->dtype = kernel->attributes.dtype;
    SHOAL_TRY(shoal_read_shape_attribute(node, &spec->shape, &spec->has_shape, error));
    for (uint32_t i = 0; i < spec->shape.rank; i++) {
        spec->has_shape &= spec->shape.dims[i] >= 0;
    }

    const Shoal__Tf__AttrValue *name = SHOAL_ATTRIBUTE(node, "shared_name", S);
    bool is_anonymous = shoal_attribute_equals(name, anonymous_name);
    if (!is_anonymous) {
        spec->name = shoal_attribute_copy_string(
            name, spec->is_reference && node->name != nullptr ? node->name : "");
    }
    spec->container =
        shoal_attribute_copy_string(SHOAL_ATTRIBUTE(node, "container", S), SHOAL_DEFAULT_CONTAINER);
    if (spec->container == nullptr || (spec->name == nullptr && !is_anonymous)) {
        return shoal_fail_memory(error, "a variable name");
    }
    return SHOAL_OK;
}

static shoal_code run_open(shoal_kernel_call *call)
{
    return shoal_variable_open(call->kernel->env->variables, call->kernel->state, call->outputs,
                               call->error);
}

static shoal_code run_read(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    SHOAL_TRY(shoal_variable_read(variable, call->outputs, call->error));
    shoal_dtype dtype = call->attributes->dtype;
    SHOAL_REQUIRE(call, dtype == 0 || dtype == call->outputs[0]->dtype,
                  "variable %s has type %s, expected %s", variable->resource.name,
                  shoal_dtype_name(call->outputs[0]->dtype), shoal_dtype_name(dtype));
    return SHOAL_OK;
}

static shoal_code run_shape(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    pthread_rwlock_rdlock(&variable->lock);
    shoal_code code = shoal_variable_check(variable, 0, call->error);
    if (code == SHOAL_OK) {
        const shoal_shape *shape = &variable->value->shape;
        code = shoal_output_set_indices(call, 0, SHOAL_VECTOR(shape->rank), shape->dims);
    }
    pthread_rwlock_unlock(&variable->lock);
    return code;
}

static shoal_code run_is_initialized(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    pthread_rwlock_rdlock(&variable->lock);
    bool is_initialized = variable->value != nullptr;
    pthread_rwlock_unlock(&variable->lock);
    return shoal_output_set_bool(call, is_initialized);
}

static shoal_code run_destroy(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    if (variable == nullptr) {
        variable = shoal_variable_from_table_handle(call->inputs[0]);
    }
    /* Anonymous variables and tables are freed with their last handle. */
    if (variable == nullptr || variable->spec.name == nullptr ||
        shoal_variable_destroy_value(variable, call->kernel->env->origin) ||
        call->attributes->ignore_lookup_error) {
        return SHOAL_OK;
    }
    return shoal_fail(call->error, SHOAL_NOT_FOUND, "resource %s/%s does not exist",
                      variable->resource.container, variable->resource.name);
}

static shoal_code check_assignment(const shoal_kernel_call *call, const shoal_variable *variable,
                                   const shoal_tensor *value)
{
    const shoal_variable_spec *spec = &variable->spec;
    const shoal_shape *shape = spec->is_reference && spec->has_shape ? &spec->shape : nullptr;
    /* Prevents reference cycles, which would never be freed. */
    const shoal_variable *referent = shoal_variable_from_handle(value);
    SHOAL_REQUIRE(call,
                  referent == nullptr ||
                      (spec->dtype == SHOAL_RESOURCE && referent->spec.dtype != SHOAL_RESOURCE),
                  "variable %s cannot hold a handle to %s: the first must have the type resource, "
                  "and the second must not",
                  variable->resource.name, referent->resource.name);
    if (variable->value != nullptr) {
        SHOAL_TRY(shoal_variable_check(variable, value->dtype, call->error));
        shape = &variable->value->shape;
    } else if (spec->name == nullptr || spec->is_reference) {
        SHOAL_REQUIRE(call, spec->dtype == 0 || spec->dtype == value->dtype,
                      "cannot assign to a variable of type %s from a value of type %s",
                      shoal_dtype_name(spec->dtype), shoal_dtype_name(value->dtype));
    }
    if (call->attributes->validate_shape && shape != nullptr) {
        return shoal_require_shape(call, &value->shape, shape, "the value");
    }
    return SHOAL_OK;
}

/* Whether retaining `value` would keep a much larger buffer allocated. */
static bool retains_excess_memory(const shoal_tensor *value)
{
    const shoal_buffer *buffer = (value->base != nullptr ? value->base : value)->buffer;
    size_t size_bytes = shoal_tensor_bytes(value);
    return buffer != nullptr && buffer->size_bytes - size_bytes > size_bytes / 16 + SHOAL_KIB;
}

static shoal_code run_assign(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    shoal_tensor *value = call->inputs[1];
    if (retains_excess_memory(value)) {
        SHOAL_TRY(shoal_tensor_copy(call->inputs[1], &value, call->error));
    } else {
        /* Moves the reference, so that a concurrent update immediately finds the value
         * exclusive. */
        call->inputs[1] = nullptr;
    }
    pthread_rwlock_wrlock(&variable->lock);
    shoal_code code = check_assignment(call, variable, value);
    if (code == SHOAL_OK) {
        value = shoal_variable_exchange(variable, value);
        shoal_variable_commit(variable, call->kernel->env->origin);
    }
    pthread_rwlock_unlock(&variable->lock);
    shoal_tensor_release(value);
    if (call->kernel->output_count == 1) {
        call->outputs[0] = shoal_tensor_retain(call->inputs[0]);
    }
    return code;
}

/* Assigns input 1 unless the variable has a value, and outputs whether it did. */
static shoal_code run_initialize(shoal_kernel_call *call)
{
    shoal_tensor *value = call->inputs[1];
    if (retains_excess_memory(value)) {
        SHOAL_TRY(shoal_tensor_copy(value, &call->inputs[1], call->error));
        shoal_tensor_release(value);
    }
    return shoal_variable_initialize(call, shoal_variable_from_handle(call->inputs[0]),
                                     call->inputs[1]);
}

static shoal_code run_type(shoal_kernel_call *call)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    SHOAL_TRY(shoal_output_new(call, SHOAL_INT32, SHOAL_SCALAR));
    pthread_rwlock_rdlock(&variable->lock);
    shoal_code code = shoal_variable_check(variable, 0, call->error);
    if (code == SHOAL_OK) {
        shoal_tensor_set_index(call->outputs[0], 0, variable->value->dtype);
    }
    pthread_rwlock_unlock(&variable->lock);
    return code;
}

/* Computes variable = variable op input 1. If a snapshot references the value, the result is
 * written directly to a new tensor, which avoids a separate copy. */
static shoal_code combine_into_variable(shoal_kernel_call *call, shoal_variable *variable)
{
    shoal_tensor *value = variable->value;
    SHOAL_TRY(shoal_require_shape(call, &call->inputs[1]->shape, &value->shape, "the update"));
    shoal_tensor *result = value;
    if (!shoal_tensor_is_exclusive(value)) {
        SHOAL_TRY(shoal_tensor_new(value->dtype, &value->shape, &result, call->error));
    }
    shoal_tensor_map(call->variant, result, value, call->inputs[1]);
    if (result != value) {
        shoal_tensor_release(shoal_variable_exchange(variable, result));
    }
    return SHOAL_OK;
}

static shoal_code run_combine(shoal_kernel_call *call)
{
    return shoal_update_variable(call, call->inputs[1]->dtype, combine_into_variable);
}

static shoal_code increment_counter(shoal_kernel_call *call, shoal_variable *variable)
{
    SHOAL_TRY(shoal_require_scalar(call, variable->value, "the counter"));
    SHOAL_REQUIRE(call, shoal_types_contain(SHOAL_TYPES_INDEX, variable->value->dtype),
                  "the counter must have type int32 or int64, not %s",
                  shoal_dtype_name(variable->value->dtype));
    int64_t count = shoal_tensor_get_index(variable->value, 0);
    if (count >= call->attributes->limit) {
        return shoal_fail(call->error, SHOAL_OUT_OF_RANGE, "Reached limit of %" PRId64,
                          call->attributes->limit);
    }
    call->outputs[0] = shoal_tensor_retain(variable->value);
    SHOAL_TRY(shoal_variable_make_writable(variable, call->error));
    shoal_tensor_set_index(variable->value, 0, count + 1);
    return SHOAL_OK;
}

static shoal_code run_count_up(shoal_kernel_call *call)
{
    return shoal_update_variable(call, call->attributes->dtype, increment_counter);
}

#define OPEN(op, output, kind)                                                 \
    SHOAL_KERNEL(op, "", output, SHOAL_TYPES_ALL, run_open, .variant = (kind), \
                 .prepare = prepare_open, .release = free_spec)
#define COMBINE(op, output, map_op)                                                                \
    SHOAL_KERNEL(op, "vT", output, SHOAL_TYPES_NUMBER, run_combine, .variant = SHOAL_MAP_##map_op, \
                 .is_map = true)
#define ZERO_COST(op, inputs, outputs, run) \
    SHOAL_KERNEL(op, inputs, outputs, SHOAL_TYPES_ALL, run, .cost = shoal_estimate_zero_cost)

static const shoal_kernel_def defs[] = {
    OPEN("VarHandleOp", "resource", RESOURCE),
    OPEN("VariableV2", "ref", REFERENCE),
    ZERO_COST("ReadVariableOp", "v", "value", run_read),
    ZERO_COST("VarIsInitializedOp", "v", "is_initialized", run_is_initialized),
    ZERO_COST("IsVariableInitialized", "v", "is_initialized", run_is_initialized),
    ZERO_COST("DestroyResourceOp", ".", "", run_destroy),
    ZERO_COST("AssignVariableOp", "vT", "", run_assign),
    ZERO_COST("Assign", "vT", "output_ref", run_assign),
    COMBINE("AssignAddVariableOp", "", ADD),
    COMBINE("AssignSubVariableOp", "", SUBTRACT),
    COMBINE("AssignAdd", "output_ref", ADD),
    COMBINE("AssignSub", "output_ref", SUBTRACT),
    SHOAL_KERNEL("VariableShape", "v", "output", SHOAL_TYPES_VALUE, run_shape,
                 .prepare = shoal_prepare_index_output),
    SHOAL_KERNEL("ResourceCountUpTo", "v", "output", SHOAL_TYPES_INDEX, run_count_up),
    SHOAL_KERNEL("CountUpTo", "v", "output", SHOAL_TYPES_INDEX, run_count_up),
    /* For Shoal's client. */
    SHOAL_KERNEL("ShoalInitializeVariable", "vT", "created", SHOAL_TYPES_VALUE, run_initialize,
                 .cost = shoal_estimate_zero_cost),
    ZERO_COST("ShoalVariableType", "v", "dtype", run_type),
};

SHOAL_KERNEL_FAMILY(shoal_variable_kernels, "Variables", defs);
