#include "server/kernels/layout.h"

#include <string.h>

#include "base/error.h"
#include "base/parallel.h"
#include "simd/cast.h"

/* A strided copy is cache-blocked. It reads from one cache line for each column of a block, and at
 * strides near a power of two the L1 cache holds only eight such lines. */
constexpr ptrdiff_t BLOCK_ROWS = 16;
constexpr ptrdiff_t BLOCK_COLUMNS = 8;

static inline ptrdiff_t min_offset(ptrdiff_t a, ptrdiff_t b)
{
    return a < b ? a : b;
}

shoal_layout shoal_layout_from_shape(const shoal_shape *shape)
{
    shoal_layout layout = {.shape = *shape};
    ptrdiff_t stride = 1;
    for (uint32_t axis = shape->rank; axis-- > 0;) {
        layout.strides[axis] = stride;
        stride *= shape->dims[axis];
    }
    return layout;
}

shoal_layout shoal_layout_broadcast(const shoal_shape *from, const shoal_shape *to)
{
    shoal_layout layout = {.shape = *to};
    ptrdiff_t stride = 1;
    for (uint32_t from_end = 1; from_end <= from->rank; from_end++) {
        int64_t dim = from->dims[from->rank - from_end];
        layout.strides[to->rank - from_end] = dim == 1 ? 0 : stride;
        stride *= dim;
    }
    return layout;
}

void shoal_layout_narrow(shoal_layout *layout, uint32_t axis, int64_t start, int64_t length)
{
    layout->offset += length > 0 ? start * layout->strides[axis] : 0;
    layout->shape.dims[axis] = length;
}

shoal_code shoal_layout_append(shoal_layout *layout, int64_t dim, ptrdiff_t stride,
                               shoal_error *error)
{
    SHOAL_TRY(shoal_shape_append(&layout->shape, dim, error));
    layout->strides[layout->shape.rank - 1] = stride;
    return SHOAL_OK;
}

bool shoal_shape_broadcast(shoal_shape *shape, const shoal_shape *other)
{
    if (other->rank > shape->rank) {
        uint32_t added = other->rank - shape->rank;
        memmove(shape->dims + added, shape->dims, shape->rank * sizeof *shape->dims);
        memcpy(shape->dims, other->dims, added * sizeof *shape->dims);
        shape->rank = other->rank;
    }
    int64_t *dims = shape->dims + shape->rank - other->rank;
    for (uint32_t i = 0; i < other->rank; i++) {
        if (dims[i] == 1) {
            dims[i] = other->dims[i];
        } else if (other->dims[i] != 1 && other->dims[i] != dims[i]) {
            return false;
        }
    }
    return true;
}

/* The state of shoal_layout_iterate. `axes` are ordered innermost first. Axes of length 1 are
 * dropped, and adjacent axes that are contiguous in every layout are merged. axes[0] and axes[1]
 * are always valid, with length 1 if `rank` is lower. */
typedef struct iteration {
    shoal_tile_axis axes[SHOAL_RANK_MAX];
    uint32_t rank;
    ptrdiff_t offsets[SHOAL_TILE_LAYOUTS_MAX];
    shoal_tile_visitor *visit;
    void *context;
} iteration;

static bool can_merge_axes(const shoal_tile_axis *inner, const shoal_tile_axis *outer)
{
    for (size_t i = 0; i < SHOAL_TILE_LAYOUTS_MAX; i++) {
        if (outer->strides[i] != inner->strides[i] * inner->count) {
            return false;
        }
    }
    return true;
}

static void merge_axes(iteration *self, const shoal_layout *layouts, size_t layout_count)
{
    self->rank = 0;
    self->axes[0] = self->axes[1] = (shoal_tile_axis){.count = 1};
    for (uint32_t axis = layouts[0].shape.rank; axis-- > 0;) {
        shoal_tile_axis next_axis = {.count = layouts[0].shape.dims[axis]};
        for (size_t i = 0; i < layout_count; i++) {
            next_axis.strides[i] = layouts[i].strides[axis];
        }
        if (self->rank > 0 && can_merge_axes(&self->axes[self->rank - 1], &next_axis)) {
            self->axes[self->rank - 1].count *= next_axis.count;
        } else if (next_axis.count != 1) {
            self->axes[self->rank++] = next_axis;
        }
    }
    for (size_t i = 0; i < SHOAL_TILE_LAYOUTS_MAX; i++) {
        self->offsets[i] = i < layout_count ? layouts[i].offset : 0;
    }
}

/* Returns the largest tile that starts at the flat index `position` and has at most `limit`
 * elements. */
static shoal_tile get_tile(const iteration *self, ptrdiff_t position, ptrdiff_t limit)
{
    shoal_tile tile = {.columns = self->axes[0], .rows = self->axes[1]};
    memcpy(tile.offsets, self->offsets, sizeof tile.offsets);
    ptrdiff_t coordinates[SHOAL_RANK_MAX] = {};
    for (uint32_t axis = 0; position > 0; position /= self->axes[axis++].count) {
        coordinates[axis] = position % self->axes[axis].count;
        for (size_t i = 0; i < SHOAL_TILE_LAYOUTS_MAX; i++) {
            tile.offsets[i] += coordinates[axis] * self->axes[axis].strides[i];
        }
    }
    if (coordinates[0] > 0 || limit < tile.columns.count) {
        tile.columns.count = min_offset(tile.columns.count - coordinates[0], limit);
        tile.rows.count = 1;
    } else {
        tile.rows.count = min_offset(tile.rows.count - coordinates[1], limit / tile.columns.count);
    }
    return tile;
}

static void iterate_range(void *context, size_t begin, size_t end)
{
    const iteration *self = context;
    while (begin < end) {
        shoal_tile tile = get_tile(self, (ptrdiff_t)begin, (ptrdiff_t)(end - begin));
        self->visit(self->context, &tile);
        begin += (size_t)(tile.rows.count * tile.columns.count);
    }
}

void shoal_layout_iterate(const shoal_layout *layouts, size_t layout_count, size_t cost_bytes,
                          shoal_tile_visitor *visit, void *context)
{
    size_t count = shoal_shape_multiply_dims(&layouts[0].shape, 0, layouts[0].shape.rank);
    if (count > 0) {
        iteration self = {.visit = visit, .context = context};
        merge_axes(&self, layouts, layout_count);
        shoal_parallel_for(count, count * cost_bytes, iterate_range, &self);
    }
}

typedef struct copy_context {
    char *out;
    const char *in;
    ptrdiff_t element_bytes;
    shoal_dtype dtype;
} copy_context;

/* Copies `tile` one element at a time. It is specialized by inlining for constant values of `size`
 * and `dtype`. `dtype` is 0 for types that memcpy can copy. */
static inline __attribute__((always_inline)) void copy_strided(copy_context self, shoal_tile tile,
                                                               ptrdiff_t size, shoal_dtype dtype)
{
    ptrdiff_t out_step = tile.columns.strides[0] * size;
    ptrdiff_t in_step = tile.columns.strides[1] * size;
    for (ptrdiff_t top = 0; top < tile.rows.count; top += BLOCK_ROWS) {
        for (ptrdiff_t left = 0; left < tile.columns.count; left += BLOCK_COLUMNS) {
            ptrdiff_t right = min_offset(left + BLOCK_COLUMNS, tile.columns.count);
            for (ptrdiff_t row = top; row < min_offset(top + BLOCK_ROWS, tile.rows.count); row++) {
                char *out = self.out + shoal_tile_get_row_offset(&tile, 0, row) * size;
                const char *in = self.in + shoal_tile_get_row_offset(&tile, 1, row) * size;
                for (ptrdiff_t i = left; i < right; i++) {
                    if (dtype == 0) {
                        memcpy(out + i * out_step, in + i * in_step, (size_t)size);
                    } else {
                        shoal_elements_copy(dtype, out + i * out_step, in + i * in_step, 1);
                    }
                }
            }
        }
    }
}

static void copy_rows(copy_context self, shoal_tile tile)
{
    ptrdiff_t size = self.element_bytes;
    for (ptrdiff_t row = 0; row < tile.rows.count; row++) {
        char *out = self.out + shoal_tile_get_row_offset(&tile, 0, row) * size;
        const char *in = self.in + shoal_tile_get_row_offset(&tile, 1, row) * size;
        if (tile.columns.strides[1] == 0) {
            shoal_fill(out, in, (size_t)size, (size_t)tile.columns.count);
        } else {
            memcpy(out, in, (size_t)(tile.columns.count * size));
        }
    }
}

static void copy_tile(void *context, const shoal_tile *tile)
{
    const copy_context *self = context;
    const ptrdiff_t *strides = tile->columns.strides;
    if (shoal_dtype_is_object(self->dtype)) {
        copy_strided(*self, *tile, self->element_bytes, self->dtype);
    } else if (strides[0] == 1 && (strides[1] == 0 || strides[1] == 1)) {
        copy_rows(*self, *tile);
    } else if (self->element_bytes == 2) {
        copy_strided(*self, *tile, 2, 0);
    } else if (self->element_bytes == 4) {
        copy_strided(*self, *tile, 4, 0);
    } else if (self->element_bytes == 8) {
        copy_strided(*self, *tile, 8, 0);
    } else {
        copy_strided(*self, *tile, self->element_bytes, 0);
    }
}

void shoal_layout_copy(shoal_tensor *out, const shoal_layout *to, const shoal_tensor *in,
                       const shoal_layout *from)
{
    size_t element_bytes = shoal_element_size(out->dtype);
    copy_context self = {out->data, in->data, (ptrdiff_t)element_bytes, out->dtype};
    shoal_layout_iterate((shoal_layout[]){*to, *from}, 2, 2 * element_bytes, copy_tile, &self);
}

static bool is_contiguous(const shoal_layout *layout)
{
    iteration merged;
    merge_axes(&merged, layout, 1);
    return merged.rank == 0 || (merged.rank == 1 && merged.axes[0].strides[0] == 1);
}

shoal_code shoal_layout_extract(shoal_tensor *source, const shoal_layout *layout,
                                const shoal_shape *shape, shoal_tensor **out, shoal_error *error)
{
    size_t count;
    SHOAL_TRY(shoal_shape_count_elements(shape, &count, error));
    /* A view keeps all of `source` allocated, and forces a variable to copy on its next update. A
     * small part is therefore copied. */
    if (count > 0 && count >= source->count / 8 && is_contiguous(layout)) {
        return shoal_tensor_view(source, (size_t)layout->offset, shape, out, error);
    }
    SHOAL_TRY(shoal_tensor_new(source->dtype, shape, out, error));
    if (count > 0) {
        shoal_layout contiguous = shoal_layout_from_shape(&layout->shape);
        shoal_layout_copy(*out, &contiguous, source, layout);
    }
    return SHOAL_OK;
}

typedef struct map_context {
    shoal_map map;
    char *out;
    const char *left;
    const char *right;
    ptrdiff_t operand_bytes;
    ptrdiff_t result_bytes;
} map_context;

static void map_tile(void *context, const shoal_tile *tile)
{
    const map_context *self = context;
    for (ptrdiff_t row = 0; row < tile->rows.count; row++) {
        shoal_map_operand left = {self->left +
                                      shoal_tile_get_row_offset(tile, 1, row) * self->operand_bytes,
                                  tile->columns.strides[1] == 0};
        shoal_map_operand right = {self->right + shoal_tile_get_row_offset(tile, 2, row) *
                                                     self->operand_bytes,
                                   tile->columns.strides[2] == 0};
        shoal_map_run(&self->map,
                      self->out + shoal_tile_get_row_offset(tile, 0, row) * self->result_bytes,
                      left, right, (size_t)tile->columns.count);
    }
}

void shoal_tensor_map(shoal_map_op op, shoal_tensor *out, const shoal_tensor *left,
                      const shoal_tensor *right)
{
    size_t operand_bytes = shoal_dtype_size(left->dtype);
    map_context self = {shoal_map_find(op, left->dtype),
                        out->data,
                        left->data,
                        right->data,
                        (ptrdiff_t)operand_bytes,
                        (ptrdiff_t)shoal_dtype_size(out->dtype)};
    size_t cost_bytes = operand_bytes * shoal_map_get_cost_factor(op);
    bool is_flat = (left->count == out->count || left->count == 1) &&
                   (right->count == out->count || right->count == 1);
    if (is_flat && out->count * cost_bytes < SHOAL_MIB) {
        shoal_map_run(&self.map, out->data, (shoal_map_operand){left->data, left->count == 1},
                      (shoal_map_operand){right->data, right->count == 1}, out->count);
        return;
    }
    shoal_layout layouts[] = {shoal_layout_from_shape(&out->shape),
                              shoal_layout_broadcast(&left->shape, &out->shape),
                              shoal_layout_broadcast(&right->shape, &out->shape)};
    shoal_layout_iterate(layouts, 3, cost_bytes, map_tile, &self);
}
