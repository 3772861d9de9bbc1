/* Ops that concatenate, tile, pad and permute tensors. */
#include <stdckdint.h>

#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"

/* Copies all of `in` to the elements `to` of `out`. */
static void copy_into_layout(shoal_tensor *out, const shoal_layout *to, const shoal_tensor *in)
{
    shoal_layout from = shoal_layout_from_shape(&to->shape);
    shoal_layout_copy(out, to, in, &from);
}

/* Concatenates `parts` along `axis` into output 0. The output is treated as a matrix with one row
 * for each index of the axes before `axis`, and each part fills a range of its columns. */
static shoal_code concatenate_parts(shoal_kernel_call *call, shoal_tensor *const *parts,
                                    size_t part_count, const shoal_shape *shape, uint32_t axis)
{
    SHOAL_TRY(shoal_output_new(call, parts[0]->dtype, shape));
    shoal_tensor *out = call->outputs[0];
    size_t outer = shoal_shape_multiply_dims(shape, 0, axis);
    if (out->count == 0) {
        return SHOAL_OK;
    }
    shoal_layout to =
        shoal_layout_from_shape(&(shoal_shape){2, {(int64_t)outer, (int64_t)(out->count / outer)}});
    for (size_t i = 0; i < part_count; i++) {
        to.shape.dims[1] = (int64_t)(parts[i]->count / outer);
        copy_into_layout(out, &to, parts[i]);
        to.offset += to.shape.dims[1];
    }
    return SHOAL_OK;
}

/* Kernel variants: the position of the axis among the inputs. */
enum {
    AXIS_LAST,
    AXIS_FIRST
};

static shoal_code run_concatenate(shoal_kernel_call *call)
{
    size_t count = call->input_count - 1;
    shoal_tensor *const *parts = call->inputs + (call->variant == AXIS_FIRST);
    shoal_shape shape = parts[0]->shape;
    uint32_t axis;
    SHOAL_TRY(shoal_read_axis(call, call->inputs[call->variant == AXIS_FIRST ? 0 : count],
                              shape.rank, &axis));
    for (size_t i = 1; i < count; i++) {
        shoal_shape other = parts[i]->shape;
        other.dims[axis] = shape.dims[axis];
        SHOAL_REQUIRE(call,
                      shoal_shape_equal(&other, &shape) &&
                          !ckd_add(&shape.dims[axis], other.dims[axis], parts[i]->shape.dims[axis]),
                      "cannot concatenate shapes %s and %s along axis %" PRIu32,
                      SHOAL_SHAPE_STRING(parts[0]), SHOAL_SHAPE_STRING(parts[i]), axis);
    }
    return concatenate_parts(call, parts, count, &shape, axis);
}

static shoal_code run_pack(shoal_kernel_call *call)
{
    shoal_shape shape = call->inputs[0]->shape;
    uint32_t axis;
    SHOAL_TRY(shoal_resolve_axis(call, call->attributes->axis, shape.rank + 1, &axis));
    for (size_t i = 1; i < call->input_count; i++) {
        SHOAL_TRY(shoal_require_shape(call, &call->inputs[i]->shape, &shape, "each input"));
    }
    SHOAL_TRY(shoal_shape_insert(&shape, axis, (int64_t)call->input_count, call->error));
    return concatenate_parts(call, call->inputs, call->input_count, &shape, axis);
}

static shoal_code extract_output(shoal_kernel_call *call, const shoal_layout *layout)
{
    return shoal_layout_extract(call->inputs[0], layout, &layout->shape, call->outputs,
                                call->error);
}

/* Reads input 1, which must have one element for each axis of input 0. */
static shoal_code read_per_axis_list(const shoal_kernel_call *call, const char *description,
                                     shoal_shape *list)
{
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[1], description, list));
    SHOAL_REQUIRE(call, list->rank == call->inputs[0]->shape.rank,
                  "%s must have one element for each axis of shape %s", description,
                  SHOAL_SHAPE_STRING(call->inputs[0]));
    return SHOAL_OK;
}

static shoal_code run_tile(shoal_kernel_call *call)
{
    shoal_shape multiples;
    SHOAL_TRY(read_per_axis_list(call, "the multiples", &multiples));
    shoal_shape shape = call->inputs[0]->shape;
    shoal_layout contiguous = shoal_layout_from_shape(&shape);
    shoal_layout layout = {};
    for (uint32_t axis = 0; axis < shape.rank; axis++) {
        int64_t dim = shape.dims[axis];
        int64_t multiple = multiples.dims[axis];
        SHOAL_REQUIRE(call, multiple >= 0 && !ckd_mul(&shape.dims[axis], dim, multiple),
                      "multiples[%" PRIu32 "] = %" PRId64 " is negative or too large", axis,
                      multiple);
        if (multiple != 1) {
            SHOAL_TRY(shoal_layout_append(&layout, multiple, 0, call->error));
        }
        if (dim != 1) {
            SHOAL_TRY(shoal_layout_append(&layout, dim, contiguous.strides[axis], call->error));
        }
    }
    return shoal_layout_extract(call->inputs[0], &layout, &shape, call->outputs, call->error);
}

static size_t estimate_tile_cost(const shoal_kernel *, shoal_tensor *const *inputs)
{
    return shoal_cost_scale_by_tensor(shoal_estimate_value_bytes(inputs[0]), inputs[1]);
}

static shoal_code run_broadcast(shoal_kernel_call *call)
{
    const shoal_shape *from = &call->inputs[0]->shape;
    shoal_shape shape;
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[1], "the shape", &shape));
    shoal_shape broadcast = shape;
    SHOAL_REQUIRE(call,
                  shoal_shape_broadcast(&broadcast, from) && shoal_shape_equal(&broadcast, &shape),
                  "cannot broadcast shape %s to %s", shoal_shape_format(from).text,
                  shoal_shape_format(&shape).text);
    shoal_layout layout = shoal_layout_broadcast(from, &shape);
    return extract_output(call, &layout);
}

static shoal_code run_transpose(shoal_kernel_call *call)
{
    shoal_shape order;
    SHOAL_TRY(read_per_axis_list(call, "the permutation", &order));
    shoal_layout contiguous = shoal_layout_from_shape(&call->inputs[0]->shape);
    shoal_layout layout = contiguous;
    for (uint32_t i = 0, seen = 0; i < order.rank; i++) {
        uint32_t axis;
        SHOAL_TRY(shoal_resolve_unique_axis(call, order.dims[i], &seen, &axis));
        layout.shape.dims[i] = contiguous.shape.dims[axis];
        layout.strides[i] = contiguous.strides[axis];
    }
    return extract_output(call, &layout);
}

static shoal_code run_reverse(shoal_kernel_call *call)
{
    shoal_layout layout = shoal_layout_from_shape(&call->inputs[0]->shape);
    if (call->inputs[0]->count == 0 || layout.shape.rank == 0) {
        return extract_output(call, &layout);
    }
    shoal_shape axes;
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[1], "the axes", &axes));
    for (uint32_t i = 0, seen = 0; i < axes.rank; i++) {
        uint32_t axis;
        SHOAL_TRY(shoal_resolve_unique_axis(call, axes.dims[i], &seen, &axis));
        layout.offset += (layout.shape.dims[axis] - 1) * layout.strides[axis];
        layout.strides[axis] = -layout.strides[axis];
    }
    return extract_output(call, &layout);
}

static shoal_code run_pad(shoal_kernel_call *call)
{
    const shoal_tensor *in = call->inputs[0];
    const shoal_tensor *paddings = call->inputs[1];
    shoal_shape shape = in->shape;
    SHOAL_TRY(shoal_require_shape(call, &paddings->shape, &(shoal_shape){2, {shape.rank, 2}},
                                  "the paddings"));
    for (size_t i = 0; i < paddings->count; i++) {
        int64_t padding = shoal_tensor_get_index(paddings, i);
        int64_t *dim = &shape.dims[i / 2];
        SHOAL_REQUIRE(call, padding >= 0 && !ckd_add(dim, *dim, padding),
                      "padding %" PRId64 " is negative or too large", padding);
    }
    SHOAL_TRY(shoal_output_new(call, in->dtype, &shape));
    shoal_layout to = shoal_layout_from_shape(&shape);
    if (call->input_count == 3) {
        SHOAL_TRY(shoal_require_scalar(call, call->inputs[2], "constant_values"));
        shoal_layout_copy(call->outputs[0], &to, call->inputs[2], &(shoal_layout){.shape = shape});
    } else {
        shoal_tensor_zero(call->outputs[0]);
    }
    for (uint32_t axis = 0; axis < shape.rank; axis++) {
        shoal_layout_narrow(&to, axis, shoal_tensor_get_index(paddings, 2 * axis),
                            in->shape.dims[axis]);
    }
    copy_into_layout(call->outputs[0], &to, in);
    return SHOAL_OK;
}

/* Returns the layout of the diagonal of a tensor whose shape is `half` concatenated with itself. */
static shoal_layout get_diagonal_layout(const shoal_shape *half)
{
    ptrdiff_t count = (ptrdiff_t)shoal_shape_multiply_dims(half, 0, half->rank);
    return (shoal_layout){.shape = *SHOAL_VECTOR(count), .strides = {count + 1}};
}

static shoal_code run_diagonal_part(shoal_kernel_call *call)
{
    const shoal_shape *from = &call->inputs[0]->shape;
    shoal_shape half = *from;
    half.rank /= 2;
    SHOAL_REQUIRE(
        call,
        from->rank > 0 && from->rank % 2 == 0 &&
            memcmp(from->dims, from->dims + half.rank, half.rank * sizeof *half.dims) == 0,
        "the input must have a shape [D1..Dk, D1..Dk], not %s", shoal_shape_format(from).text);
    shoal_layout layout = get_diagonal_layout(&half);
    return shoal_layout_extract(call->inputs[0], &layout, &half, call->outputs, call->error);
}

static shoal_code run_diagonal(shoal_kernel_call *call)
{
    const shoal_tensor *in = call->inputs[0];
    SHOAL_REQUIRE(call, in->shape.rank > 0, "the diagonal must have rank at least 1, not 0");
    shoal_shape shape = in->shape;
    SHOAL_TRY(shoal_shape_extend(&shape, &in->shape, 0, in->shape.rank, call->error));
    SHOAL_TRY(shoal_output_new(call, in->dtype, &shape));
    shoal_tensor_zero(call->outputs[0]);
    shoal_layout to = get_diagonal_layout(&in->shape);
    copy_into_layout(call->outputs[0], &to, in);
    return SHOAL_OK;
}

#define ARRAY_OP(op, inputs, ...) SHOAL_KERNEL(op, inputs, "output", SHOAL_TYPES_VALUE, __VA_ARGS__)

static const shoal_kernel_def defs[] = {
    ARRAY_OP("ConcatV2", "TT*i", run_concatenate, .variant = AXIS_LAST),
    ARRAY_OP("Concat", "iTT*", run_concatenate, .variant = AXIS_FIRST),
    ARRAY_OP("Pack", "TT*", run_pack),
    ARRAY_OP("Tile", "Ti", run_tile, .cost = estimate_tile_cost),
    ARRAY_OP("BroadcastTo", "Ti", run_broadcast, .cost = shoal_estimate_last_shape_cost),
    SHOAL_KERNEL("Transpose", "Ti", "y", SHOAL_TYPES_VALUE, run_transpose),
    /* TensorFlow's oneDNN pass rewrites Transpose to this op. */
    SHOAL_KERNEL("_MklTranspose", "Ti", "y", SHOAL_TYPES_VALUE, run_transpose),
    ARRAY_OP("ReverseV2", "Ti", run_reverse),
    ARRAY_OP("Pad", "Ti", run_pad, .cost = shoal_estimate_large_cost),
    ARRAY_OP("PadV2", "TiT", run_pad, .cost = shoal_estimate_large_cost),
    SHOAL_KERNEL("DiagPart", "T", "diagonal", SHOAL_TYPES_NUMBER, run_diagonal_part),
    SHOAL_KERNEL("Diag", "T", "output", SHOAL_TYPES_NUMBER, run_diagonal,
                 .cost = shoal_estimate_large_cost),
};

SHOAL_KERNEL_FAMILY(shoal_array_kernels, "Array ops", defs);
