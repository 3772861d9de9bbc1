/* Ops that gather rows from a tensor or a variable. A variable is read in place under its read
 * lock, because a snapshot would force a concurrent scatter to copy the whole table. */
#include "server/kernels/kernel_util.h"
#include "server/kernels/rows.h"

enum {
    BY_INDEX,
    BY_COORDINATES
};

static shoal_code read_axes(const shoal_kernel_call *call, const shoal_shape *shape,
                            uint32_t *batch_rank, uint32_t *axis)
{
    const shoal_shape *indices_shape = &call->inputs[1]->shape;
    int64_t batch_dims = call->attributes->batch_dims;
    batch_dims += batch_dims < 0 ? indices_shape->rank : 0;
    SHOAL_REQUIRE(call,
                  batch_dims >= 0 && batch_dims <= indices_shape->rank && batch_dims < shape->rank,
                  "cannot gather from shape %s with indices of shape %s and batch_dims %" PRId64,
                  shoal_shape_format(shape).text, shoal_shape_format(indices_shape).text,
                  call->attributes->batch_dims);
    *batch_rank = (uint32_t)batch_dims;
    *axis = *batch_rank;
    if (call->input_count == 3) {
        SHOAL_TRY(shoal_require_scalar(call, call->inputs[2], "the axis"));
        SHOAL_TRY(shoal_read_axis(call, call->inputs[2], shape->rank, axis));
        SHOAL_REQUIRE(call, *axis >= *batch_rank,
                      "axis %" PRIu32 " is less than batch_dims %" PRIu32, *axis, *batch_rank);
    }
    for (uint32_t i = 0; i < *batch_rank; i++) {
        SHOAL_REQUIRE(call, shape->dims[i] == indices_shape->dims[i],
                      "the shapes %s and %s differ in their batch dimensions",
                      shoal_shape_format(shape).text, shoal_shape_format(indices_shape).text);
    }
    return SHOAL_OK;
}

static shoal_code gather_by_index(shoal_kernel_call *call, const shoal_tensor *table)
{
    const shoal_shape *from = &table->shape;
    const shoal_tensor *indices = call->inputs[1];
    uint32_t batch_rank;
    uint32_t axis;
    SHOAL_TRY(read_axes(call, from, &batch_rank, &axis));

    shoal_shape shape = *from;
    shape.rank = axis;
    SHOAL_TRY(
        shoal_shape_extend(&shape, &indices->shape, batch_rank, indices->shape.rank, call->error));
    SHOAL_TRY(shoal_shape_extend(&shape, from, axis + 1, from->rank, call->error));
    SHOAL_TRY(shoal_output_new(call, table->dtype, &shape));
    if (call->outputs[0]->count > 0) {
        SHOAL_TRY(shoal_rows_check(call, indices, 0, from->dims[axis]));
        shoal_rows_gather(
            &(shoal_gather_args){.out = call->outputs[0],
                                 .table = table,
                                 .indices = indices,
                                 .batch_count = shoal_shape_multiply_dims(from, 0, batch_rank),
                                 .outer_count = shoal_shape_multiply_dims(from, batch_rank, axis),
                                 .row_count = (size_t)from->dims[axis]});
    }
    return SHOAL_OK;
}

static shoal_code gather_rows(shoal_kernel_call *call, const shoal_tensor *table,
                              const shoal_tensor *indices, uint32_t depth)
{
    shoal_shape shape = indices->shape;
    SHOAL_TRY(shoal_shape_extend(&shape, &table->shape, depth, table->shape.rank, call->error));
    SHOAL_TRY(shoal_output_new(call, table->dtype, &shape));
    if (call->attributes->ignore_bad_indices) {
        shoal_tensor_zero(call->outputs[0]);
    }
    if (call->outputs[0]->count > 0) {
        shoal_rows_gather(
            &(shoal_gather_args){.out = call->outputs[0],
                                 .table = table,
                                 .indices = indices,
                                 .batch_count = 1,
                                 .outer_count = 1,
                                 .row_count = shoal_shape_multiply_dims(&table->shape, 0, depth)});
    }
    return SHOAL_OK;
}

static shoal_code gather_from_table(shoal_kernel_call *call, const shoal_tensor *table)
{
    SHOAL_REQUIRE(call, table->shape.rank > 0, "cannot gather from a scalar");
    if (call->variant == BY_INDEX) {
        return gather_by_index(call, table);
    }
    uint32_t depth;
    shoal_tensor *indices;
    SHOAL_TRY(shoal_rows_from_coordinates(call, call->inputs[1], &table->shape, &depth, &indices));
    shoal_code code = gather_rows(call, table, indices, depth);
    shoal_tensor_release(indices);
    return code;
}

static shoal_code run_gather(shoal_kernel_call *call)
{
    const shoal_tensor *source = call->inputs[0];
    if (call->kernel->def->inputs[0] != 'v' && !source->is_reference) {
        return gather_from_table(call, source);
    }
    shoal_variable *variable = shoal_variable_from_handle(source);
    pthread_rwlock_rdlock(&variable->lock);
    shoal_code code = shoal_variable_check(variable, call->attributes->dtype, call->error);
    if (code == SHOAL_OK) {
        code = gather_from_table(call, variable->value);
    }
    pthread_rwlock_unlock(&variable->lock);
    return code;
}

static size_t estimate_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    const shoal_variable *variable = shoal_variable_from_handle(inputs[0]);
    size_t row_bytes = shoal_tensor_bytes(inputs[0]);
    if (variable != nullptr) {
        row_bytes = atomic_load(&variable->row_bytes);
    } else if (row_bytes > 0 && inputs[0]->shape.rank > 0) {
        row_bytes /= (size_t)inputs[0]->shape.dims[0];
    }
    /* With a nonzero axis, one index may select as much as the whole tensor. */
    const shoal_tensor *axis = kernel->input_count == 3 ? inputs[2] : nullptr;
    if (axis != nullptr && axis->count == 1 &&
        shoal_types_contain(SHOAL_TYPES_INDEX, axis->dtype) &&
        shoal_tensor_get_index(axis, 0) != 0) {
        row_bytes = shoal_estimate_value_bytes(inputs[0]);
    }
    return shoal_cost_scale(shoal_max(row_bytes, SHOAL_CACHE_LINE_BYTES), inputs[1]->count);
}

#define GATHER(op, inputs, index_kind)                                                         \
    SHOAL_KERNEL(op, inputs, "output", SHOAL_TYPES_VALUE, run_gather, .variant = (index_kind), \
                 .cost = estimate_cost)

static const shoal_kernel_def defs[] = {
    GATHER("ResourceGather", "vi", BY_INDEX), GATHER("Gather", "&i", BY_INDEX),
    GATHER("GatherV2", "&ii", BY_INDEX),      GATHER("ResourceGatherNd", "vi", BY_COORDINATES),
    GATHER("GatherNd", "&i", BY_COORDINATES),
};

SHOAL_KERNEL_FAMILY(shoal_gather_kernels, "Gathers", defs);
