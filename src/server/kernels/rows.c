#include "server/kernels/rows.h"

#include "base/parallel.h"
#include "server/kernels/kernel_util.h"

/* A row is prefetched in two stages. Its first cache line is prefetched FAR_DISTANCE indices ahead,
 * to start the address translation; further lines would only occupy the fill buffers until that
 * completes. They are prefetched NEAR_DISTANCE indices ahead. The hardware prefetcher covers the
 * part of a row beyond PREFETCH_BYTES_MAX. */
constexpr size_t FAR_DISTANCE = 12;
constexpr size_t NEAR_DISTANCE = 6;
constexpr size_t PREFETCH_BYTES_MAX = 512;

/* A random row access takes about as long as reading this many bytes sequentially. */
constexpr size_t ROW_COST_BYTES = 256;

static inline __attribute__((always_inline)) void prefetch_row_tail(const char *row,
                                                                    size_t row_bytes)
{
    size_t size_bytes = shoal_min(row_bytes, PREFETCH_BYTES_MAX);
    for (size_t offset = SHOAL_CACHE_LINE_BYTES; offset < size_bytes;
         offset += SHOAL_CACHE_LINE_BYTES) {
        __builtin_prefetch(row + offset);
    }
    __builtin_prefetch(row + size_bytes - 1);
}

shoal_code shoal_rows_check(const shoal_kernel_call *call, const shoal_tensor *indices,
                            int64_t min_index, int64_t row_count)
{
    for (size_t i = 0; i < indices->count; i++) {
        int64_t index = shoal_tensor_get_index(indices, i);
        SHOAL_REQUIRE(call, index >= min_index && index < row_count,
                      "indices[%zu] = %" PRId64 " is not in [0, %" PRId64 ")", i, index, row_count);
    }
    return SHOAL_OK;
}

/* Returns the flat row index for the `depth` coordinates that start at `first`, or -1 if one is out
 * of range. */
static int64_t flatten_coordinates(const shoal_tensor *coordinates, size_t first,
                                   const shoal_shape *shape, uint32_t depth)
{
    int64_t row = 0;
    for (uint32_t axis = 0; axis < depth; axis++) {
        int64_t coordinate = shoal_tensor_get_index(coordinates, first + axis);
        if (coordinate < 0 || coordinate >= shape->dims[axis]) {
            return -1;
        }
        row = row * shape->dims[axis] + coordinate;
    }
    return row;
}

shoal_code shoal_rows_from_coordinates(const shoal_kernel_call *call,
                                       const shoal_tensor *coordinates, const shoal_shape *shape,
                                       uint32_t *depth, shoal_tensor **indices)
{
    shoal_shape outer = coordinates->shape;
    SHOAL_REQUIRE(call, outer.rank >= 1 && outer.dims[outer.rank - 1] <= shape->rank,
                  "indices of shape %s cannot index shape %s", SHOAL_SHAPE_STRING(coordinates),
                  shoal_shape_format(shape).text);
    *depth = (uint32_t)outer.dims[--outer.rank];
    shoal_tensor *rows;
    SHOAL_TRY(shoal_tensor_new(SHOAL_INT64, &outer, &rows, call->error));
    for (size_t i = 0; i < rows->count; i++) {
        int64_t row = flatten_coordinates(coordinates, i * *depth, shape, *depth);
        if (row < 0 && !call->attributes->ignore_bad_indices) {
            shoal_tensor_release(rows);
            return shoal_fail(call->error, SHOAL_INVALID_ARGUMENT,
                              "indices[%zu] does not index into shape %s", i,
                              shoal_shape_format(shape).text);
        }
        shoal_tensor_set_index(rows, i, row);
    }
    *indices = rows;
    return SHOAL_OK;
}

/* Specialized by inlining for a constant `row_bytes`, so that a short row takes one move. */
static inline __attribute__((always_inline)) void
copy_indexed_rows(char *out, const char *matrix, const shoal_tensor *shared_indices, size_t first,
                  size_t end, size_t row_bytes)
{
    /* A local copy, which the stores below cannot alias. */
    const shoal_tensor indices = {.data = shared_indices->data, .dtype = shared_indices->dtype};
    for (size_t i = first; i < end; i++, out += row_bytes) {
        int64_t far = shoal_tensor_get_index(&indices, shoal_min(i + FAR_DISTANCE, end - 1));
        if (far >= 0) {
            __builtin_prefetch(matrix + (size_t)far * row_bytes);
        }
        int64_t near = shoal_tensor_get_index(&indices, shoal_min(i + NEAR_DISTANCE, end - 1));
        if (row_bytes > sizeof(uint64_t) && near >= 0) {
            prefetch_row_tail(matrix + (size_t)near * row_bytes, row_bytes);
        }
        int64_t row = shoal_tensor_get_index(&indices, i);
        if (row >= 0) {
            memcpy(out, matrix + (size_t)row * row_bytes, row_bytes);
        }
    }
}

static void gather_range(void *context, size_t begin, size_t end)
{
    const shoal_gather_args *self = context;
    shoal_dtype dtype = self->table->dtype;
    size_t indices_per_batch = self->indices->count / self->batch_count;
    size_t row_length = self->out->count / (self->indices->count * self->outer_count);
    size_t row_bytes = row_length * shoal_element_size(dtype);
    while (begin < end) {
        size_t matrix_index = begin / indices_per_batch;
        size_t count = shoal_min(indices_per_batch - begin % indices_per_batch, end - begin);
        size_t first =
            matrix_index / self->outer_count * indices_per_batch + begin % indices_per_batch;
        char *out = (char *)self->out->data + begin * row_bytes;
        const char *matrix = (char *)self->table->data + matrix_index * self->row_count * row_bytes;
        if (shoal_dtype_is_object(dtype)) {
            for (size_t i = 0; i < count; i++) {
                int64_t row = shoal_tensor_get_index(self->indices, first + i);
                if (row >= 0) {
                    shoal_elements_copy(dtype, out + i * row_bytes,
                                        matrix + (size_t)row * row_bytes, row_length);
                }
            }
        } else if (row_bytes == 4) {
            copy_indexed_rows(out, matrix, self->indices, first, first + count, 4);
        } else if (row_bytes == 8) {
            copy_indexed_rows(out, matrix, self->indices, first, first + count, 8);
        } else {
            copy_indexed_rows(out, matrix, self->indices, first, first + count, row_bytes);
        }
        begin += count;
    }
}

void shoal_rows_gather(const shoal_gather_args *gather)
{
    size_t rows = gather->indices->count * gather->outer_count;
    shoal_parallel_for(rows, 2 * shoal_tensor_bytes(gather->out) + rows * ROW_COST_BYTES,
                       gather_range, (void *)gather);
}

/* Each thread scans all indices, and visits those in its own row range [begin, end). */
static void visit_range(void *context, size_t begin, size_t end)
{
    const shoal_row_visitor *self = context;
    size_t count = self->indices->count;
    for (size_t i = 0; i < count; i++) {
        size_t far =
            (size_t)shoal_tensor_get_index(self->indices, shoal_min(i + FAR_DISTANCE, count - 1));
        size_t near =
            (size_t)shoal_tensor_get_index(self->indices, shoal_min(i + NEAR_DISTANCE, count - 1));
        for (size_t table = 0; table < self->table_count; table++) {
            const char *rows = self->tables[table];
            if (far >= begin && far < end) {
                __builtin_prefetch(rows + far * self->row_bytes);
            }
            if (near >= begin && near < end) {
                prefetch_row_tail(rows + near * self->row_bytes, self->row_bytes);
            }
        }
        size_t row = (size_t)shoal_tensor_get_index(self->indices, i);
        if (row >= begin && row < end) {
            self->visit(self->context, row, i);
        }
    }
}

void shoal_rows_visit(const shoal_row_visitor *rows)
{
    size_t row_cost = rows->table_count * (3 * rows->row_bytes + ROW_COST_BYTES);
    shoal_parallel_for(rows->row_count, shoal_cost_scale(row_cost, rows->indices->count),
                       visit_range, (void *)rows);
}

typedef struct combine_context {
    shoal_map map;
    shoal_dtype dtype;
    char *table;
    const char *updates;
    size_t row_length;
    size_t row_bytes;
    bool is_scalar;
} combine_context;

static void combine_row(void *context, size_t row, size_t position)
{
    const combine_context *self = context;
    char *target = self->table + row * self->row_bytes;
    shoal_map_operand update = {self->updates + (self->is_scalar ? 0 : position * self->row_bytes),
                                self->is_scalar};
    shoal_map_run(&self->map, target, (shoal_map_operand){target, false}, update, self->row_length);
}

static void replace_row(void *context, size_t row, size_t position)
{
    const combine_context *self = context;
    char *target = self->table + row * self->row_bytes;
    if (!self->is_scalar) {
        shoal_elements_copy(self->dtype, target, self->updates + position * self->row_bytes,
                            self->row_length);
        return;
    }
    size_t element_bytes = self->row_bytes / self->row_length;
    for (size_t i = 0; i < self->row_length; i++) {
        shoal_elements_copy(self->dtype, target + i * element_bytes, self->updates, 1);
    }
}

void shoal_rows_combine(shoal_map_op op, shoal_tensor *table, size_t row_length,
                        const shoal_tensor *indices, const shoal_tensor *updates)
{
    if (table->count == 0) {
        return;
    }
    combine_context self = {.dtype = table->dtype,
                            .table = table->data,
                            .updates = updates->data,
                            .row_length = row_length,
                            .row_bytes = row_length * shoal_element_size(table->dtype),
                            .is_scalar = updates->count == 1};
    if (op != SHOAL_ROWS_REPLACE) {
        self.map = shoal_map_find(op, table->dtype);
    }
    shoal_rows_visit(
        &(shoal_row_visitor){.indices = indices,
                             .tables = &table->data,
                             .table_count = 1,
                             .row_count = table->count / row_length,
                             .row_bytes = self.row_bytes,
                             .visit = op == SHOAL_ROWS_REPLACE ? replace_row : combine_row,
                             .context = &self});
}
