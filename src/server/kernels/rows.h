/* Indexed access to the rows of a table. In a large table nearly every row is a cache miss, so
 * these functions prefetch rows several indices ahead. */
#ifndef SHOAL_SERVER_KERNELS_ROWS_H
#define SHOAL_SERVER_KERNELS_ROWS_H

#include "server/kernels/kernel.h"
#include "simd/map.h"

/* An extra shoal_map_op value for shoal_rows_combine: the update overwrites the row. */
#define SHOAL_ROWS_REPLACE SHOAL_MAP_END

/* Fails unless every element of `indices` is in [min_index, row_count). */
[[nodiscard]] shoal_code shoal_rows_check(const shoal_kernel_call *call,
                                          const shoal_tensor *indices, int64_t min_index,
                                          int64_t row_count);

/* Converts the last axis of `coordinates`, which indexes the leading axes of `shape`, to a new
 * int64 tensor `*indices` of flat row indices. Sets `*depth` to the number of indexed axes.
 * Out-of-range coordinates become -1 if the op ignores bad indices, and are otherwise an error. */
[[nodiscard]] shoal_code shoal_rows_from_coordinates(const shoal_kernel_call *call,
                                                     const shoal_tensor *coordinates,
                                                     const shoal_shape *shape, uint32_t *depth,
                                                     shoal_tensor **indices);

/* The arguments of a gather, with the tensors flattened to these shapes, where n is the number of
 * indices in one batch:
 *   table    (batch_count, outer_count, row_count, row length)
 *   indices  (batch_count, n)
 *   out      (batch_count, outer_count, n, row length)
 * A negative index leaves its row of `out` unchanged. */
typedef struct shoal_gather_args {
    shoal_tensor *out; /* Not empty. */
    const shoal_tensor *table;
    const shoal_tensor *indices;
    size_t batch_count;
    size_t outer_count;
    size_t row_count;
} shoal_gather_args;

void shoal_rows_gather(const shoal_gather_args *gather);

typedef struct shoal_row_visitor {
    const shoal_tensor *indices; /* Negative indices are skipped. */
    void *const *tables;         /* Arrays of equal shape whose rows are prefetched. */
    size_t table_count;
    size_t row_count;
    size_t row_bytes;
    void (*visit)(void *context, size_t row, size_t position);
    void *context;
} shoal_row_visitor;

/* Calls `rows->visit` with each row index and its position in `rows->indices`. Large inputs are
 * partitioned among threads by row, so the visits to any one row are sequential and in order. */
void shoal_rows_visit(const shoal_row_visitor *rows);

/* Computes table[indices[i]] = table[indices[i]] op updates[i], for rows of `row_length` elements.
 * `updates` has either one row for each index or a single element, which is broadcast. */
void shoal_rows_combine(shoal_map_op op, shoal_tensor *table, size_t row_length,
                        const shoal_tensor *indices, const shoal_tensor *updates);

#endif
