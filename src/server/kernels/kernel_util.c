#include "server/kernels/kernel_util.h"

#include <stdckdint.h>

#include "base/parallel.h"
#include "simd/cast.h"

double shoal_tensor_get_real(const shoal_tensor *tensor, size_t flat_index)
{
    double value;
    shoal_cast(&value, SHOAL_FLOAT64, shoal_tensor_get_element(tensor, flat_index), tensor->dtype,
               1);
    return value;
}

static void zero_range(void *context, size_t begin, size_t end)
{
    memset((char *)context + begin, 0, end - begin);
}

void shoal_tensor_zero(shoal_tensor *tensor)
{
    size_t size_bytes = shoal_tensor_bytes(tensor);
    shoal_parallel_for(size_bytes, size_bytes, zero_range, tensor->data);
}

static void cast_range(void *context, size_t begin, size_t end)
{
    shoal_tensor **pair = context;
    shoal_cast(shoal_tensor_get_element(pair[0], begin), pair[0]->dtype,
               shoal_tensor_get_element(pair[1], begin), pair[1]->dtype, end - begin);
}

shoal_code shoal_tensor_cast(shoal_tensor *source, shoal_dtype dtype, shoal_tensor **out,
                             shoal_error *error)
{
    if (source->dtype == dtype) {
        *out = shoal_tensor_retain(source);
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_tensor_new(dtype, &source->shape, out, error));
    shoal_parallel_for(source->count, shoal_tensor_bytes(source) + shoal_tensor_bytes(*out),
                       cast_range, (shoal_tensor *[]){*out, source});
    return SHOAL_OK;
}

shoal_code shoal_require_scalar(const shoal_kernel_call *call, const shoal_tensor *tensor,
                                const char *description)
{
    SHOAL_REQUIRE(call, tensor->shape.rank == 0, "%s must be a scalar, but has shape %s",
                  description, SHOAL_SHAPE_STRING(tensor));
    return SHOAL_OK;
}

shoal_code shoal_require_shape(const shoal_kernel_call *call, const shoal_shape *actual,
                               const shoal_shape *expected, const char *description)
{
    SHOAL_REQUIRE(call, shoal_shape_equal(actual, expected), "%s must have shape %s, not %s",
                  description, shoal_shape_format(expected).text, shoal_shape_format(actual).text);
    return SHOAL_OK;
}

shoal_code shoal_require_nonzero_divisor(const shoal_kernel_call *call, const shoal_tensor *tensor)
{
    if (shoal_types_contain(SHOAL_TYPES_INTEGER, tensor->dtype)) {
        static const uint64_t zero;
        size_t element_bytes = shoal_dtype_size(tensor->dtype);
        const char *element = tensor->data;
        for (size_t i = 0; i < tensor->count; i++, element += element_bytes) {
            SHOAL_REQUIRE(call, *element != 0 || memcmp(element, &zero, element_bytes) != 0,
                          "Integer division by zero");
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_read_index_vector(const shoal_kernel_call *call, const shoal_tensor *tensor,
                                   const char *description, shoal_shape *list)
{
    SHOAL_REQUIRE(call, tensor->shape.rank == 1, "%s must be a vector, but has shape %s",
                  description, SHOAL_SHAPE_STRING(tensor));
    list->rank = 0;
    for (size_t i = 0; i < tensor->count; i++) {
        SHOAL_TRY(shoal_shape_append(list, shoal_tensor_get_index(tensor, i), call->error));
    }
    return SHOAL_OK;
}

shoal_code shoal_resolve_axis(const shoal_kernel_call *call, int64_t value, uint32_t rank,
                              uint32_t *axis)
{
    SHOAL_REQUIRE(call, value >= -(int64_t)rank && value < rank,
                  "axis %" PRId64 " is out of range for rank %" PRIu32, value, rank);
    *axis = (uint32_t)(value < 0 ? value + rank : value);
    return SHOAL_OK;
}

shoal_code shoal_read_axis(const shoal_kernel_call *call, const shoal_tensor *tensor, uint32_t rank,
                           uint32_t *axis)
{
    SHOAL_REQUIRE(call, tensor->count == 1, "the axis must have one element, but has shape %s",
                  SHOAL_SHAPE_STRING(tensor));
    return shoal_resolve_axis(call, shoal_tensor_get_index(tensor, 0), rank, axis);
}

shoal_code shoal_resolve_unique_axis(const shoal_kernel_call *call, int64_t value, uint32_t *seen,
                                     uint32_t *axis)
{
    SHOAL_TRY(shoal_resolve_axis(call, value, call->inputs[0]->shape.rank, axis));
    SHOAL_REQUIRE(call, (*seen >> *axis & 1) == 0, "duplicate axis %" PRIu32, *axis);
    *seen |= UINT32_C(1) << *axis;
    return SHOAL_OK;
}

shoal_code shoal_read_shape_attribute(const shoal_kernel_node *node, shoal_shape *shape,
                                      bool *has_rank, shoal_error *error)
{
    const Shoal__Tf__AttrValue *value = SHOAL_ATTRIBUTE(node, "shape", SHAPE);
    *has_rank = value != nullptr && !value->shape->unknown_rank;
    shape->rank = 0;
    for (size_t i = 0; *has_rank && i < value->shape->n_dim; i++) {
        SHOAL_TRY(shoal_shape_append(shape, value->shape->dim[i]->size, error));
    }
    return SHOAL_OK;
}

shoal_code shoal_output_new(shoal_kernel_call *call, shoal_dtype dtype, const shoal_shape *shape)
{
    return shoal_tensor_new(dtype, shape, &call->outputs[0], call->error);
}

shoal_code shoal_output_reuse(shoal_kernel_call *call, shoal_dtype dtype, const shoal_shape *shape)
{
    for (size_t i = 0; i < call->input_count; i++) {
        shoal_tensor *input = call->inputs[i];
        if (input->dtype == dtype && shoal_shape_equal(&input->shape, shape) &&
            shoal_tensor_is_exclusive(input)) {
            call->outputs[0] = shoal_tensor_retain(input);
            return SHOAL_OK;
        }
    }
    return shoal_output_new(call, dtype, shape);
}

shoal_code shoal_output_set_bool(shoal_kernel_call *call, bool value)
{
    SHOAL_TRY(shoal_output_new(call, SHOAL_BOOL, SHOAL_SCALAR));
    *(element_BOOL *)call->outputs[0]->data = value;
    return SHOAL_OK;
}

shoal_code shoal_output_set_indices(shoal_kernel_call *call, size_t output_index,
                                    const shoal_shape *shape, const int64_t *values)
{
    shoal_dtype dtype = call->attributes->out_type;
    SHOAL_TRY(shoal_tensor_new(dtype, shape, &call->outputs[output_index], call->error));
    for (size_t i = 0; i < call->outputs[output_index]->count; i++) {
        SHOAL_REQUIRE(call, dtype == SHOAL_INT64 || values[i] <= INT32_MAX,
                      "%" PRId64 " does not fit in int32", values[i]);
        shoal_tensor_set_index(call->outputs[output_index], i, values[i]);
    }
    return SHOAL_OK;
}

shoal_code shoal_update_variable(shoal_kernel_call *call, shoal_dtype dtype,
                                 shoal_variable_update_fn *update)
{
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    const shoal_commit_origin *origin = call->kernel->env->origin;
    SHOAL_TRY(shoal_commit_origin_check_write(origin, call->error));
    pthread_rwlock_wrlock(&variable->lock);
    shoal_code code = shoal_variable_check(variable, dtype, call->error);
    if (code == SHOAL_OK) {
        code = update(call, variable);
    }
    shoal_commit commit;
    if (code == SHOAL_OK && shoal_commit_begin(&commit, &variable->replicable, origin)) {
        shoal_variable_add_value(&commit, variable);
        shoal_commit_save_results(&commit, call->outputs,
                                  call->kernel->output_count == 1 && call->outputs[0] != nullptr);
        shoal_commit_end(&commit);
    }
    pthread_rwlock_unlock(&variable->lock);
    if (call->kernel->output_count == 1 && call->outputs[0] == nullptr) {
        call->outputs[0] = shoal_tensor_retain(call->inputs[0]);
    }
    return code;
}

shoal_code shoal_prepare_index_output(shoal_kernel *kernel, const shoal_kernel_node *,
                                      shoal_error *error)
{
    shoal_dtype *dtype = &kernel->attributes.out_type;
    *dtype = *dtype == 0 ? SHOAL_INT32 : *dtype;
    if (!shoal_types_contain(SHOAL_TYPES_INDEX, *dtype)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "out_type must be int32 or int64, not %s",
                          shoal_dtype_name(*dtype));
    }
    return SHOAL_OK;
}

shoal_code shoal_prepare_list_output(shoal_kernel *kernel, const shoal_kernel_node *,
                                     shoal_error *error)
{
    if (kernel->attributes.count < 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "output count %" PRId64 " is negative",
                          kernel->attributes.count);
    }
    kernel->output_count = (size_t)kernel->attributes.count;
    return SHOAL_OK;
}

size_t shoal_cost_scale(size_t cost, size_t factor)
{
    size_t product;
    bool overflows = ckd_mul(&product, cost, factor);
    return shoal_min(overflows ? SIZE_MAX : product, SHOAL_COST_BLOCKING / 2);
}

size_t shoal_cost_scale_by_tensor(size_t cost, const shoal_tensor *factors)
{
    if (shoal_types_contain(SHOAL_TYPES_INDEX, factors->dtype) &&
        factors->count <= SHOAL_RANK_MAX) {
        for (size_t i = 0; i < factors->count; i++) {
            cost = shoal_cost_scale(cost, (size_t)shoal_tensor_get_index(factors, i));
        }
    }
    return cost;
}

size_t shoal_estimate_zero_cost(const shoal_kernel *, shoal_tensor *const *)
{
    return 0;
}

size_t shoal_estimate_large_cost(const shoal_kernel *, shoal_tensor *const *)
{
    return SHOAL_GIB;
}

size_t shoal_estimate_first_shape_cost(const shoal_kernel *, shoal_tensor *const *inputs)
{
    return shoal_cost_scale_by_tensor(sizeof(double), inputs[0]);
}

size_t shoal_estimate_last_shape_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    return shoal_cost_scale_by_tensor(sizeof(double), inputs[kernel->input_count - 1]);
}

size_t shoal_estimate_broadcast_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    size_t cost = 0;
    size_t output_bytes = shoal_element_size(inputs[kernel->input_count - 1]->dtype);
    uint32_t rank = 0;
    for (size_t i = 0; i < kernel->input_count; i++) {
        cost += shoal_estimate_value_bytes(inputs[i]);
        rank = (uint32_t)shoal_max(rank, inputs[i]->shape.rank);
    }
    for (uint32_t from_end = 1; from_end <= rank; from_end++) {
        size_t dim = 0;
        for (size_t i = 0; i < kernel->input_count; i++) {
            const shoal_shape *shape = &inputs[i]->shape;
            if (shape->rank >= from_end) {
                dim = shoal_max(dim, (size_t)shape->dims[shape->rank - from_end]);
            }
        }
        output_bytes = shoal_cost_scale(output_bytes, dim);
    }
    return shoal_max(cost, output_bytes);
}
