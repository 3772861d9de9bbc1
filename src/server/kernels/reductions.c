/* Reductions over axes. Each run of adjacent reduced axes takes one pass. */
#include "base/parallel.h"
#include "server/kernels/identity_value.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"
#include "simd/cast.h"

constexpr size_t BLOCK_BYTES = 4096;
constexpr size_t ROW_SUM_LENGTH_MAX = 256;

/* A kernel variant in addition to the shoal_map_op values. */
#define MEAN SHOAL_MAP_END

/* One pass treats its input as a sequence of matrices with `row_count` rows, and reduces each
 * matrix to one row. */
typedef struct pass {
    shoal_map_loop *loop;
    shoal_row_sum_loop *sum_rows; /* Fast path for short one-column matrices, or nullptr. */
    char *out;
    const char *in;
    size_t row_count; /* At least 2. */
    size_t row_length;
    size_t row_bytes;
} pass;

/* Accumulates `width` short rows at a time as one long row, and then reduces that row pairwise.
 * This keeps the SIMD vectors full and the rounding errors small. */
static void reduce_matrix(const pass *self, char *out, const char *in)
{
    alignas(SHOAL_CACHE_LINE_BYTES) char block[BLOCK_BYTES];
    size_t length = self->row_length;
    size_t row_bytes = self->row_bytes;
    size_t width = self->row_count / 2;
    if (width * row_bytes > BLOCK_BYTES) {
        width = shoal_max(BLOCK_BYTES / row_bytes, 1);
    }
    char *partial = width == 1 ? out : block;
    self->loop(partial, in, in + width * row_bytes, width * length);
    for (size_t row = 2 * width; row < self->row_count; row += width) {
        self->loop(partial, partial, in + row * row_bytes,
                   shoal_min(width, self->row_count - row) * length);
    }
    while (width > 1) {
        size_t half = width / 2;
        width -= half;
        self->loop(width == 1 ? out : block, block, block + width * row_bytes, half * length);
    }
}

static void reduce_matrices(void *context, size_t begin, size_t end)
{
    const pass *self = context;
    if (self->sum_rows != nullptr) {
        self->sum_rows(self->out + begin * self->row_bytes,
                       self->in + begin * self->row_count * self->row_bytes, end - begin,
                       self->row_count);
        return;
    }
    for (size_t matrix = begin; matrix < end; matrix++) {
        reduce_matrix(self, self->out + matrix * self->row_bytes,
                      self->in + matrix * self->row_count * self->row_bytes);
    }
}

/* Replaces `*value` with its reduction over the axes [first, end), which are kept with length 1. */
static shoal_code reduce_axis_range(shoal_map_op op, shoal_tensor **value, uint32_t first,
                                    uint32_t end, shoal_error *error)
{
    shoal_tensor *in = *value;
    size_t row_count = shoal_shape_multiply_dims(&in->shape, first, end);
    if (row_count == 1) {
        return SHOAL_OK;
    }
    shoal_shape shape = in->shape;
    for (uint32_t axis = first; axis < end; axis++) {
        shape.dims[axis] = 1;
    }
    SHOAL_TRY(shoal_tensor_new(in->dtype, &shape, value, error));
    if (in->count == 0) {
        shoal_fill_identity_value(*value, op, false);
    } else {
        size_t row_length = shoal_shape_multiply_dims(&shape, end, shape.rank);
        pass self = {.loop = shoal_map_find(op, in->dtype).loop,
                     .out = (*value)->data,
                     .in = in->data,
                     .row_count = row_count,
                     .row_length = row_length,
                     .row_bytes = row_length * shoal_dtype_size(in->dtype)};
        if (op == SHOAL_MAP_ADD && row_length == 1 && row_count <= ROW_SUM_LENGTH_MAX) {
            self.sum_rows = SHOAL_ISA_SELECT(shoal_map_loops)->row_sums[in->dtype];
        }
        shoal_parallel_for(shoal_shape_multiply_dims(&shape, 0, first), shoal_tensor_bytes(in),
                           reduce_matrices, &self);
    }
    shoal_tensor_release(in);
    return SHOAL_OK;
}

/* The functions below each replace output 0, which the caller releases on failure, so they need no
 * cleanup code. */

static shoal_code reduce_output(shoal_kernel_call *call, shoal_map_op op, uint32_t axes)
{
    uint32_t rank = call->outputs[0]->shape.rank;
    for (uint32_t first = 0, end = 0; first < rank; first = ++end) {
        while (axes >> end & 1) {
            end++;
        }
        SHOAL_TRY(reduce_axis_range(op, call->outputs, first, end, call->error));
    }
    return SHOAL_OK;
}

static void divide_output(shoal_kernel_call *call, size_t divisor)
{
    shoal_tensor *sum = call->outputs[0];
    uint64_t element;
    shoal_cast(&element, sum->dtype, &(uint64_t){divisor}, SHOAL_UINT64, 1);
    shoal_map map = shoal_map_find(SHOAL_MAP_DIVIDE, sum->dtype);
    shoal_map_run(&map, sum->data, (shoal_map_operand){sum->data, false},
                  (shoal_map_operand){&element, true}, sum->count);
}

static shoal_code finish_output(shoal_kernel_call *call, const shoal_shape *shape)
{
    shoal_tensor *narrowed;
    SHOAL_TRY(shoal_tensor_cast(call->outputs[0], call->inputs[0]->dtype, &narrowed, call->error));
    shoal_tensor_release(call->outputs[0]);
    call->outputs[0] = nullptr;
    shoal_code code = shoal_tensor_view(narrowed, 0, shape, call->outputs, call->error);
    shoal_tensor_release(narrowed);
    return code;
}

static shoal_code run_reduce(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    uint32_t axes = 0;
    for (size_t i = 0; i < call->inputs[1]->count; i++) {
        uint32_t axis;
        SHOAL_TRY(shoal_resolve_unique_axis(call, shoal_tensor_get_index(call->inputs[1], i), &axes,
                                            &axis));
    }
    shoal_shape shape = {};
    size_t term_count = 1;
    for (uint32_t axis = 0; axis < in->shape.rank; axis++) {
        bool is_reduced = axes >> axis & 1;
        term_count *= is_reduced ? (size_t)in->shape.dims[axis] : 1;
        if (!is_reduced || call->attributes->keep_dims) {
            shape.dims[shape.rank++] = is_reduced ? 1 : in->shape.dims[axis];
        }
    }

    bool is_mean = call->variant == MEAN;
    shoal_map_op op = is_mean ? SHOAL_MAP_ADD : call->variant;
    if (in->count == 0 && !is_mean) {
        SHOAL_TRY(shoal_output_new(call, in->dtype, &shape));
        shoal_fill_identity_value(call->outputs[0], op, false);
        return SHOAL_OK;
    }
    shoal_dtype compute_dtype =
        is_mean && in->dtype == SHOAL_INT32 ? SHOAL_INT64 : shoal_get_compute_dtype(in->dtype);
    SHOAL_TRY(shoal_tensor_cast(in, compute_dtype, call->outputs, call->error));
    SHOAL_TRY(reduce_output(call, op, axes));
    /* With one term, the output still aliases the input and must not be written. */
    if (is_mean && term_count != 1) {
        divide_output(call, term_count);
    }
    return finish_output(call, &shape);
}

static shoal_code run_l2_loss(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    shoal_tensor *wide;
    SHOAL_TRY(shoal_tensor_cast(in, shoal_get_compute_dtype(in->dtype), &wide, call->error));
    shoal_code code = shoal_output_new(call, wide->dtype, &wide->shape);
    if (code == SHOAL_OK) {
        shoal_tensor_map(SHOAL_MAP_SQUARE, call->outputs[0], wide, wide);
    }
    shoal_tensor_release(wide);
    SHOAL_TRY(code);
    SHOAL_TRY(reduce_axis_range(SHOAL_MAP_ADD, call->outputs, 0, in->shape.rank, call->error));
    divide_output(call, 2);
    return finish_output(call, SHOAL_SCALAR);
}

#define REDUCE(op, types, map_op) \
    SHOAL_KERNEL(op, "Ti", "output", types, run_reduce, .variant = (map_op))

static const shoal_kernel_def defs[] = {
    REDUCE("Sum", SHOAL_TYPES_REAL, SHOAL_MAP_ADD),
    REDUCE("Mean", SHOAL_TYPES_REAL, MEAN),
    REDUCE("Prod", SHOAL_TYPES_REAL, SHOAL_MAP_MULTIPLY),
    REDUCE("Min", SHOAL_TYPES_REAL, SHOAL_MAP_MINIMUM),
    REDUCE("Max", SHOAL_TYPES_REAL, SHOAL_MAP_MAXIMUM),
    REDUCE("All", SHOAL_TYPE(BOOL), SHOAL_MAP_AND),
    REDUCE("Any", SHOAL_TYPE(BOOL), SHOAL_MAP_OR),
    SHOAL_KERNEL("L2Loss", "T", "output", SHOAL_TYPES_FLOAT, run_l2_loss),
};

SHOAL_KERNEL_FAMILY(shoal_reduction_kernels, "Reductions", defs);
