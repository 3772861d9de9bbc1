/* TensorFlow's kernels cannot access Shoal's variables. For the duration of an op, each variable
 * therefore has a shadow variable in libtensorflow with the same value. After the op, the shadow's
 * value is copied back. */
#include "server/tensorflow/run_op.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory_limit.h"
#include "base/text.h"
#include "server/kernels/variable_changes.h"
#include "server/tensorflow/convert.h"

/* Optimizer ops take at most four variables. */
constexpr int VARIABLES_MAX = 8;

typedef struct shadow_variable {
    shoal_variable *variable;
    TFE_TensorHandle *handle;
} shadow_variable;

typedef struct op_run {
    shoal_tf_runtime *runtime;
    shadow_variable shadows[VARIABLES_MAX]; /* Sorted by address, which is the lock order. */
    size_t shadow_count;
    bool has_written; /* Some variable has received its shadow's value. */
    TFE_TensorHandle **inputs;
    TFE_TensorHandle **outputs;
} op_run;

static shoal_code add_shadow(op_run *run, shoal_variable *variable, shoal_error *error)
{
    size_t index = 0;
    while (index < run->shadow_count &&
           (uintptr_t)run->shadows[index].variable < (uintptr_t)variable) {
        index++;
    }
    if (index < run->shadow_count && run->shadows[index].variable == variable) {
        return SHOAL_OK;
    }
    if (run->shadow_count == VARIABLES_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "an op in libtensorflow takes more than the limit of %d variables",
                          VARIABLES_MAX);
    }
    memmove(&run->shadows[index + 1], &run->shadows[index],
            (run->shadow_count++ - index) * sizeof *run->shadows);
    run->shadows[index] = (shadow_variable){.variable = variable};
    return SHOAL_OK;
}

/* Runs the op `name`, which creates, assigns or reads `shadow`. Only VarHandleOp has no inputs, and
 * only it takes the attributes after `dtype`. Attribute values are serialized AttrValues. */
static shoal_code run_shadow_op(op_run *run, const char *name, const shadow_variable *shadow,
                                TFE_TensorHandle *const *inputs, size_t input_count,
                                TFE_TensorHandle **output, shoal_error *error)
{
    static const char anonymous[] = "\x12\x24"
                                    "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
    static const uint8_t unknown_shape[] = {0x3A, 2, 0x18, 1};
    const uint8_t dtype[] = {0x30, (uint8_t)shadow->variable->value->dtype};
    shoal_packed_attribute attributes[] = {
        {"dtype", dtype, sizeof dtype},
        {"shape", unknown_shape, sizeof unknown_shape},
        {"shared_name", anonymous, strlen(anonymous)},
    };
    shoal_tf_op op = {
        .name = name,
        .attributes = attributes,
        .attribute_count = input_count == 0 ? SHOAL_COUNT_OF(attributes) : 1,
        .input_count = input_count,
        .output_count = output != nullptr,
    };
    return shoal_tf_runtime_execute(run->runtime, &op, inputs, output, error);
}

static shoal_code create_shadow(op_run *run, shadow_variable *shadow, shoal_error *error)
{
    SHOAL_TRY(shoal_variable_check(shadow->variable, 0, error));
    SHOAL_TRY(run_shadow_op(run, "VarHandleOp", shadow, nullptr, 0, &shadow->handle, error));
    TFE_TensorHandle *inputs[2] = {shadow->handle};
    SHOAL_TRY(shoal_tensor_export(run->runtime, shadow->variable->value, &inputs[1], error));
    shoal_code code = run_shadow_op(run, "AssignVariableOp", shadow, inputs, 2, nullptr, error);
    run->runtime->tf.TFE_DeleteTensorHandle(inputs[1]);
    return code;
}

static shoal_code copy_back_shadow(op_run *run, const shadow_variable *shadow, shoal_error *error)
{
    TFE_TensorHandle *read;
    SHOAL_TRY(run_shadow_op(run, "ReadVariableOp", shadow, &shadow->handle, 1, &read, error));
    shoal_tensor *value;
    shoal_code code = shoal_tensor_import(run->runtime, read, &value, error);
    run->runtime->tf.TFE_DeleteTensorHandle(read);
    if (code == SHOAL_OK) {
        shoal_tensor_release(shoal_variable_exchange(shadow->variable, value));
        run->has_written = true;
    }
    return code;
}

static TFE_TensorHandle *find_shadow_handle(const op_run *run, const shoal_tensor *input)
{
    for (size_t i = 0; i < run->shadow_count; i++) {
        if (run->shadows[i].variable == shoal_variable_from_handle(input)) {
            return run->shadows[i].handle;
        }
    }
    return nullptr;
}

/* As shoal_tensor_export, but resolves the handle of a named table. */
static shoal_code export_input(shoal_tf_runtime *runtime, shoal_tensor *input,
                               TFE_TensorHandle **out, shoal_error *error)
{
    shoal_variable *table = shoal_variable_from_table_handle(input);
    if (table == nullptr) {
        return shoal_tensor_export(runtime, input, out, error);
    }
    shoal_tensor *handle;
    if (shoal_variable_read(table, &handle, nullptr) != SHOAL_OK) {
        return shoal_fail(
            error, SHOAL_NOT_FOUND,
            "table %s/%s does not exist: it was destroyed, or its container was reset",
            table->resource.container, table->resource.name);
    }
    shoal_code code = shoal_tensor_export(runtime, handle, out, error);
    shoal_tensor_release(handle);
    return code;
}

static shoal_code run_locked(op_run *run, const shoal_tf_op *op, shoal_tensor *const *inputs,
                             shoal_tensor **outputs, shoal_error *error)
{
    for (size_t i = 0; i < run->shadow_count; i++) {
        SHOAL_TRY(create_shadow(run, &run->shadows[i], error));
    }
    for (size_t i = 0; i < op->input_count; i++) {
        run->inputs[i] = find_shadow_handle(run, inputs[i]);
        if (run->inputs[i] == nullptr) {
            SHOAL_TRY(export_input(run->runtime, inputs[i], &run->inputs[i], error));
        }
    }
    SHOAL_TRY(shoal_tf_runtime_execute(run->runtime, op, run->inputs, run->outputs, error));

    bool is_read_only = shoal_starts_with(op->name, "ResourceGather");
    for (size_t i = 0; i < run->shadow_count && !is_read_only; i++) {
        SHOAL_TRY(copy_back_shadow(run, &run->shadows[i], error));
    }
    for (size_t i = 0; i < op->output_count; i++) {
        SHOAL_TRY(shoal_tensor_import(run->runtime, run->outputs[i], &outputs[i], error));
    }
    return SHOAL_OK;
}

/* Allocations in libtensorflow cannot be refused, so an op that copies its inputs into a table or
 * queue there runs only if there is memory for them and the container's overhead. */
static shoal_code check_memory_for_inputs(const shoal_tf_op *op, shoal_tensor *const *inputs,
                                          shoal_error *error)
{
    constexpr size_t overhead_factor = 4;
    static const char *const storing_verbs[] = {"Insert", "Import", "Initialize", "Enqueue",
                                                "Stage"};
    bool stores_inputs = false;
    for (size_t i = 0; i < SHOAL_COUNT_OF(storing_verbs) && op->is_stateful; i++) {
        stores_inputs |= strstr(op->name, storing_verbs[i]) != nullptr;
    }
    if (!stores_inputs || op->output_count > 0) {
        return SHOAL_OK;
    }
    size_t input_bytes = 0;
    for (size_t i = 0; i < op->input_count; i++) {
        input_bytes += shoal_tensor_bytes(inputs[i]);
    }
    return shoal_memory_check_growth(overhead_factor * input_bytes, error);
}

static void commit_variables(const op_run *run, const shoal_commit_origin *origin,
                             shoal_tensor *const *outputs, size_t output_count)
{
    shoal_commit commit;
    if (run->has_written &&
        shoal_commit_begin(&commit, &run->shadows[0].variable->replicable, origin)) {
        for (size_t i = 0; i < run->shadow_count; i++) {
            shoal_variable_add_value(&commit, run->shadows[i].variable);
        }
        shoal_commit_save_results(&commit, outputs, output_count);
        shoal_commit_end(&commit);
    }
}

shoal_code shoal_tf_runtime_run_op(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                   const shoal_commit_origin *origin, shoal_tensor *const *inputs,
                                   shoal_tensor **outputs, shoal_error *error)
{
    SHOAL_TRY(check_memory_for_inputs(op, inputs, error));
    op_run run = {.runtime = runtime};
    /* A stateless op can only forward a handle, and a handle to a shadow would outlive the
     * shadow. */
    for (size_t i = 0; i < op->input_count && op->is_stateful; i++) {
        shoal_variable *variable = shoal_variable_from_handle(inputs[i]);
        SHOAL_TRY(variable != nullptr ? add_shadow(&run, variable, error) : SHOAL_OK);
    }
    size_t handle_count = op->input_count + op->output_count;
    TFE_TensorHandle **handles = calloc(handle_count + 1, sizeof *handles);
    if (handles == nullptr) {
        return shoal_fail_memory(error, "an op's handles");
    }
    run.inputs = handles;
    run.outputs = handles + op->input_count;

    for (size_t i = 0; i < run.shadow_count; i++) {
        pthread_rwlock_wrlock(&run.shadows[i].variable->lock);
    }
    shoal_code code = run_locked(&run, op, inputs, outputs, error);
    commit_variables(&run, origin, outputs, code == SHOAL_OK ? op->output_count : 0);
    for (size_t i = 0; i < handle_count; i++) {
        if (i >= op->input_count || find_shadow_handle(&run, inputs[i]) == nullptr) {
            runtime->tf.TFE_DeleteTensorHandle(handles[i]);
        }
    }
    for (size_t i = 0; i < run.shadow_count; i++) {
        runtime->tf.TFE_DeleteTensorHandle(run.shadows[i].handle);
        pthread_rwlock_unlock(&run.shadows[i].variable->lock);
    }
    free(handles);
    return code;
}
