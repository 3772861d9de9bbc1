/* Strided access to tensors. A layout maps coordinates to element offsets, so it can represent a
 * slice, a transpose, a reversal or a broadcast. */
#ifndef SHOAL_SERVER_KERNELS_LAYOUT_H
#define SHOAL_SERVER_KERNELS_LAYOUT_H

#include "base/tensor.h"
#include "simd/map.h"

/* The element at (i, j, ...) has the index offset + i * strides[0] + j * strides[1] + ... */
typedef struct shoal_layout {
    shoal_shape shape;
    ptrdiff_t strides[SHOAL_RANK_MAX];
    ptrdiff_t offset;
} shoal_layout;

/* Returns the contiguous row-major layout of `shape`. */
shoal_layout shoal_layout_from_shape(const shoal_shape *shape);

/* Returns the layout that broadcasts a tensor of shape `from` to the compatible shape `to`. */
shoal_layout shoal_layout_broadcast(const shoal_shape *from, const shoal_shape *to);

/* Restricts `axis` to [start, start + length). */
void shoal_layout_narrow(shoal_layout *layout, uint32_t axis, int64_t start, int64_t length);

/* Adds an innermost axis. */
[[nodiscard]] shoal_code shoal_layout_append(shoal_layout *layout, int64_t dim, ptrdiff_t stride,
                                             shoal_error *error);

/* Replaces `shape` with the broadcast of `shape` and `other`. Returns false if they are
 * incompatible. */
bool shoal_shape_broadcast(shoal_shape *shape, const shoal_shape *other);

constexpr size_t SHOAL_TILE_LAYOUTS_MAX = 4;

/* One axis of a tile: its length, and its stride in each layout. */
typedef struct shoal_tile_axis {
    ptrdiff_t count;
    ptrdiff_t strides[SHOAL_TILE_LAYOUTS_MAX];
} shoal_tile_axis;

/* A two-dimensional range of coordinates, with the offset of its first element in each layout. */
typedef struct shoal_tile {
    ptrdiff_t offsets[SHOAL_TILE_LAYOUTS_MAX];
    shoal_tile_axis rows;
    shoal_tile_axis columns;
} shoal_tile;

/* Returns the offset of `row` of `tile` in the layout with index `layout`. */
static inline ptrdiff_t shoal_tile_get_row_offset(const shoal_tile *tile, size_t layout,
                                                  ptrdiff_t row)
{
    return tile->offsets[layout] + row * tile->rows.strides[layout];
}

typedef void shoal_tile_visitor(void *context, const shoal_tile *tile);

/* Calls `visit` on maximal tiles that together cover `layouts`, which all have the same shape.
 * `cost_bytes` is the cost of one element. If the total cost is high, several threads call `visit`
 * concurrently. */
void shoal_layout_iterate(const shoal_layout *layouts, size_t layout_count, size_t cost_bytes,
                          shoal_tile_visitor *visit, void *context);

/* Copies the elements `from` of `in` to the elements `to` of `out`. Both layouts have the same
 * shape. */
void shoal_layout_copy(shoal_tensor *out, const shoal_layout *to, const shoal_tensor *in,
                       const shoal_layout *from);

/* Sets `*out` to the elements of `source` that `layout` selects, reshaped to `shape`. The result
 * may be a view of `source`. */
[[nodiscard]] shoal_code shoal_layout_extract(shoal_tensor *source, const shoal_layout *layout,
                                              const shoal_shape *shape, shoal_tensor **out,
                                              shoal_error *error);

/* Computes out = left op right, broadcasting both operands to the shape of `out`. `out` may alias
 * either operand. */
void shoal_tensor_map(shoal_map_op op, shoal_tensor *out, const shoal_tensor *left,
                      const shoal_tensor *right);

#endif
