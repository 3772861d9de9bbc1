/* Ops that group rows by ID, for sparse gradients and sharded embeddings. */
#include <stdlib.h>

#include "server/kernels/identity_value.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/rows.h"

/* Checks that `data` has one row for each element of `ids`, and sets `shape` to that of `row_count`
 * such rows. */
static shoal_code get_rows_shape(const shoal_kernel_call *call, const shoal_tensor *data,
                                 const shoal_tensor *ids, int64_t row_count, shoal_shape *shape)
{
    shoal_shape leading = data->shape;
    leading.rank = (uint32_t)shoal_min(leading.rank, ids->shape.rank);
    SHOAL_REQUIRE(call, shoal_shape_equal(&leading, &ids->shape),
                  "data shape %s must start with the indices shape %s", SHOAL_SHAPE_STRING(data),
                  SHOAL_SHAPE_STRING(ids));
    *shape = *SHOAL_VECTOR(row_count);
    return shoal_shape_extend(shape, &data->shape, leading.rank, data->shape.rank, call->error);
}

static shoal_code run_segments(shoal_kernel_call *call)
{
    const shoal_tensor *data = call->inputs[0];
    const shoal_tensor *ids = call->inputs[1];
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[2], "num_segments"));
    shoal_shape shape;
    SHOAL_TRY(get_rows_shape(call, data, ids, shoal_tensor_get_index(call->inputs[2], 0), &shape));
    SHOAL_TRY(shoal_output_new(call, data->dtype, &shape));
    shoal_fill_identity_value(call->outputs[0], call->variant, true);
    if (data->count > 0) {
        SHOAL_TRY(shoal_rows_check(call, ids, INT64_MIN, shape.dims[0]));
        shoal_rows_combine(call->variant, call->outputs[0], data->count / ids->count, ids, data);
    }
    return SHOAL_OK;
}

static size_t estimate_segments_cost(const shoal_kernel *, shoal_tensor *const *inputs)
{
    size_t size_bytes = shoal_estimate_value_bytes(inputs[0]);
    return size_bytes +
           shoal_cost_scale_by_tensor(size_bytes / shoal_max(inputs[1]->count, 1), inputs[2]);
}

static uint64_t hash_key(uint64_t key)
{
    key = (key ^ key >> 32) * UINT64_C(0x9E3779B97F4A7C15);
    return (key ^ key >> 29) * UINT64_C(0xBF58476D1CE4E5B9);
}

/* Assigns consecutive IDs to the distinct `keys` in order of first appearance. Stores the distinct
 * keys in `distinct` and each key's ID in `key_ids`, and returns the distinct count. `slots` is a
 * zeroed hash table of 2^bits entries with linear probing; an occupied entry holds an ID plus 1. */
static size_t assign_key_ids(const shoal_tensor *keys, uint32_t *slots, unsigned bits,
                             int64_t *distinct, shoal_tensor *key_ids)
{
    /* The address varies between runs, so no fixed set of keys always collides. */
    uint64_t salt = hash_key((uintptr_t)slots);
    size_t mask = ((size_t)1 << bits) - 1;
    uint32_t count = 0;
    for (size_t i = 0; i < keys->count; i++) {
        int64_t key = shoal_tensor_get_index(keys, i);
        size_t slot = hash_key((uint64_t)key + salt) >> (64 - bits);
        while (slots[slot] != 0 && distinct[slots[slot] - 1] != key) {
            slot = (slot + 1) & mask;
        }
        if (slots[slot] == 0) {
            distinct[count] = key;
            slots[slot] = ++count;
        }
        shoal_tensor_set_index(key_ids, i, slots[slot] - 1);
    }
    return count;
}

static shoal_code make_unique_outputs(shoal_kernel_call *call, const int64_t *distinct,
                                      size_t count)
{
    SHOAL_TRY(shoal_output_new(call, call->inputs[0]->dtype, SHOAL_VECTOR(count)));
    for (size_t i = 0; i < count; i++) {
        shoal_tensor_set_index(call->outputs[0], i, distinct[i]);
    }
    if (call->kernel->output_count == 3) {
        const shoal_tensor *key_ids = call->outputs[1];
        SHOAL_TRY(
            shoal_tensor_new(key_ids->dtype, SHOAL_VECTOR(count), &call->outputs[2], call->error));
        shoal_tensor *counts = call->outputs[2];
        shoal_tensor_zero(counts);
        for (size_t i = 0; i < key_ids->count; i++) {
            size_t id = (size_t)shoal_tensor_get_index(key_ids, i);
            shoal_tensor_set_index(counts, id, shoal_tensor_get_index(counts, id) + 1);
        }
    }
    return SHOAL_OK;
}

static shoal_code run_unique(shoal_kernel_call *call)
{
    const shoal_tensor *keys = call->inputs[0];
    SHOAL_REQUIRE(call, keys->shape.rank == 1 && keys->count <= INT32_MAX,
                  "the input must be a vector of fewer than 2^31 elements, but has shape %s",
                  SHOAL_SHAPE_STRING(keys));
    SHOAL_TRY(
        shoal_tensor_new(call->attributes->out_type, &keys->shape, &call->outputs[1], call->error));

    /* Keeps the load factor at or below 1/3. */
    unsigned bits = 64 - (unsigned)__builtin_clzll(3 * keys->count + 1);
    size_t slot_bytes = sizeof(uint32_t) << bits;
    shoal_buffer *scratch;
    SHOAL_TRY(shoal_buffer_new(slot_bytes + keys->count * sizeof(int64_t), &scratch, call->error));
    uint32_t *slots = memset(scratch->data, 0, slot_bytes);
    int64_t *distinct = (int64_t *)(scratch->data + slot_bytes);
    size_t count = assign_key_ids(keys, slots, bits, distinct, call->outputs[1]);
    shoal_code code = make_unique_outputs(call, distinct, count);
    shoal_buffer_release(scratch);
    return code;
}

/* `row_counts` is zeroed scratch space with one element for each partition. */
static shoal_code partition_rows(shoal_kernel_call *call, shoal_shape shape, size_t *row_counts)
{
    const shoal_tensor *data = call->inputs[0];
    const shoal_tensor *ids = call->inputs[1];
    for (size_t i = 0; i < ids->count; i++) {
        row_counts[shoal_tensor_get_index(ids, i)]++;
    }
    for (size_t i = 0; i < call->kernel->output_count; i++) {
        shape.dims[0] = (int64_t)row_counts[i];
        SHOAL_TRY(shoal_tensor_new(data->dtype, &shape, &call->outputs[i], call->error));
        row_counts[i] = 0;
    }
    size_t row_length = shoal_shape_multiply_dims(&shape, 1, shape.rank);
    size_t row_bytes = row_length * shoal_element_size(data->dtype);
    for (size_t i = 0; i < ids->count; i++) {
        int64_t id = shoal_tensor_get_index(ids, i);
        shoal_elements_copy(data->dtype,
                            (char *)call->outputs[id]->data + row_counts[id]++ * row_bytes,
                            (char *)data->data + i * row_bytes, row_length);
    }
    return SHOAL_OK;
}

static shoal_code run_partition(shoal_kernel_call *call)
{
    size_t count = call->kernel->output_count;
    SHOAL_REQUIRE(call, count > 0, "num_partitions must be at least 1, not 0");
    shoal_shape shape;
    SHOAL_TRY(get_rows_shape(call, call->inputs[0], call->inputs[1], 0, &shape));
    SHOAL_TRY(shoal_rows_check(call, call->inputs[1], 0, (int64_t)count));
    size_t *row_counts = calloc(count, sizeof *row_counts);
    if (row_counts == nullptr) {
        return shoal_fail_memory(call->error, "the partition sizes");
    }
    shoal_code code = partition_rows(call, shape, row_counts);
    free(row_counts);
    return code;
}

/* The first half of the inputs are index tensors, and the second half are their data tensors. */
static shoal_code run_stitch(shoal_kernel_call *call)
{
    size_t count = call->input_count / 2;
    SHOAL_REQUIRE(call, call->input_count % 2 == 0,
                  "expected one data input for each indices input, but got %zu inputs in total",
                  call->input_count);
    shoal_tensor *const *indices = call->inputs;
    shoal_tensor *const *data = call->inputs + count;
    shoal_shape shape;
    SHOAL_TRY(get_rows_shape(call, data[0], indices[0], 0, &shape));
    int64_t max_index = -1;
    for (size_t i = 0; i < count; i++) {
        SHOAL_REQUIRE(call, indices[i]->dtype == SHOAL_INT32 && data[i]->dtype == data[0]->dtype,
                      "indices[%zu] and data[%zu] have types %s and %s, expected int32 and %s", i,
                      i, shoal_dtype_name(indices[i]->dtype), shoal_dtype_name(data[i]->dtype),
                      shoal_dtype_name(data[0]->dtype));
        shoal_shape other;
        SHOAL_TRY(get_rows_shape(call, data[i], indices[i], 0, &other));
        SHOAL_REQUIRE(call, shoal_shape_equal(&other, &shape),
                      "data[%zu] and data[0] have different row shapes", i);
        SHOAL_TRY(shoal_rows_check(call, indices[i], 0, INT32_MAX));
        for (size_t j = 0; j < indices[i]->count; j++) {
            int64_t index = shoal_tensor_get_index(indices[i], j);
            max_index = index > max_index ? index : max_index;
        }
    }
    shape.dims[0] = max_index + 1;
    SHOAL_TRY(shoal_output_new(call, data[0]->dtype, &shape));
    shoal_tensor_zero(call->outputs[0]);
    for (size_t i = 0; i < count; i++) {
        shoal_rows_combine(SHOAL_ROWS_REPLACE, call->outputs[0],
                           shoal_shape_multiply_dims(&shape, 1, shape.rank), indices[i], data[i]);
    }
    return SHOAL_OK;
}

/* The output size depends on the largest index, not only on the input sizes. */
static size_t estimate_stitch_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    size_t cost = 0;
    for (size_t i = 0, count = kernel->input_count / 2; i < count; i++) {
        const shoal_tensor *indices = inputs[i];
        size_t data_bytes = shoal_estimate_value_bytes(inputs[count + i]);
        size_t row_count = indices->count;
        for (size_t j = 0; j < indices->count && indices->dtype == SHOAL_INT32; j++) {
            row_count = shoal_max(row_count, (uint32_t)shoal_tensor_get_index(indices, j));
        }
        size_t row_bytes = data_bytes / shoal_max(indices->count, 1);
        cost = shoal_max(cost, shoal_cost_scale(row_bytes, row_count));
    }
    return cost;
}

#define SEGMENTS(name, map_op)                                                            \
    SHOAL_KERNEL("UnsortedSegment" name, "Tii", "output", SHOAL_TYPES_REAL, run_segments, \
                 .variant = SHOAL_MAP_##map_op, .cost = estimate_segments_cost)

static const shoal_kernel_def defs[] = {
    SEGMENTS("Sum", ADD),
    SEGMENTS("Prod", MULTIPLY),
    SEGMENTS("Min", MINIMUM),
    SEGMENTS("Max", MAXIMUM),
    SHOAL_KERNEL("Unique", "T", "y idx", SHOAL_TYPES_INDEX, run_unique,
                 .prepare = shoal_prepare_index_output),
    SHOAL_KERNEL("UniqueWithCounts", "T", "y idx count", SHOAL_TYPES_INDEX, run_unique,
                 .prepare = shoal_prepare_index_output),
    SHOAL_KERNEL("DynamicPartition", "Ti", "outputs", SHOAL_TYPES_VALUE, run_partition,
                 .prepare = shoal_prepare_list_output),
    SHOAL_KERNEL("DynamicStitch", "i.*T", "merged", SHOAL_TYPES_VALUE, run_stitch,
                 .cost = estimate_stitch_cost),
    SHOAL_KERNEL("ParallelDynamicStitch", "i.*T", "merged", SHOAL_TYPES_VALUE, run_stitch,
                 .cost = estimate_stitch_cost),
};

SHOAL_KERNEL_FAMILY(shoal_segment_kernels, "Segments and partitions", defs);
