/* Ops that slice and split tensors, or assign to a slice of a variable. */
#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"

constexpr size_t SLICE_TERMS_MAX = 32;

static shoal_code run_slice(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    shoal_shape begin;
    shoal_shape size;
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[1], "begin", &begin));
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[2], "size", &size));
    SHOAL_REQUIRE(call, begin.rank == in->shape.rank && size.rank == in->shape.rank,
                  "begin and size must have one element for each axis of shape %s",
                  SHOAL_SHAPE_STRING(in));
    shoal_layout layout = shoal_layout_from_shape(&in->shape);
    for (uint32_t axis = 0; axis < in->shape.rank; axis++) {
        int64_t dim = in->shape.dims[axis];
        int64_t start = begin.dims[axis];
        int64_t length = size.dims[axis];
        SHOAL_REQUIRE(call, start >= 0 && start <= dim && length >= -1 && length <= dim - start,
                      "slice with size %s and begin %s is out of bounds for shape %s",
                      shoal_shape_format(&size).text, shoal_shape_format(&begin).text,
                      SHOAL_SHAPE_STRING(in));
        shoal_layout_narrow(&layout, axis, start, length == -1 ? dim - start : length);
    }
    return shoal_layout_extract(in, &layout, &layout.shape, call->outputs, call->error);
}

static bool has_bit(int64_t mask, size_t term)
{
    return ((uint64_t)mask >> term & 1) != 0;
}

/* Normalizes a slice bound as Python does: a negative `bound` counts from the end, and the result
 * is clamped to the axis. */
static int64_t clamp_bound(int64_t bound, int64_t dim, int64_t step)
{
    int64_t minimum = step > 0 ? 0 : -1;
    bound += bound < 0 ? dim : 0;
    return bound < minimum ? minimum : bound > dim + minimum ? dim + minimum : bound;
}

/* Applies slice term number `term`, either begin:end:step or a single index, to an axis with length
 * `dim` and `stride`. Updates `layout`. */
static shoal_code apply_term(const shoal_kernel_call *call, size_t term, int64_t dim,
                             ptrdiff_t stride, shoal_layout *layout)
{
    const shoal_attributes *masks = call->attributes;
    int64_t begin = shoal_tensor_get_index(call->inputs[1], term);
    int64_t end = shoal_tensor_get_index(call->inputs[2], term);
    int64_t step = shoal_tensor_get_index(call->inputs[3], term);
    SHOAL_REQUIRE(call, step != 0, "strides[%zu] must be non-zero", term);
    if (has_bit(masks->shrink_axis_mask, term)) {
        SHOAL_REQUIRE(call, step > 0, "strides[%zu] must be positive for a shrunk axis", term);
        SHOAL_REQUIRE(call, begin >= -dim && begin < dim,
                      "slice index %" PRId64 " of dimension %zu out of bounds", begin, term);
        layout->offset += (begin < 0 ? begin + dim : begin) * stride;
        return SHOAL_OK;
    }
    if (has_bit(masks->begin_mask, term)) {
        begin = step > 0 ? 0 : INT64_MAX;
    }
    if (has_bit(masks->end_mask, term)) {
        end = step > 0 ? INT64_MAX : INT64_MIN;
    }
    begin = clamp_bound(begin, dim, step);
    int64_t distance = clamp_bound(end, dim, step) - begin;
    int64_t length = 0;
    if (distance != 0 && (distance > 0) == (step > 0)) {
        length = distance / step + (distance % step != 0);
        layout->offset += begin * stride;
    }
    return shoal_layout_append(layout, length, length > 1 ? step * stride : 0, call->error);
}

/* Sets `layout` to the strided slice of `shape` that inputs 1 to 3 and the mask attributes
 * specify. */
static shoal_code make_strided_layout(const shoal_kernel_call *call, const shoal_shape *shape,
                                      shoal_layout *layout)
{
    size_t term_count = call->inputs[1]->count;
    for (size_t i = 1; i <= 3; i++) {
        SHOAL_REQUIRE(call,
                      call->inputs[i]->shape.rank == 1 && call->inputs[i]->count == term_count,
                      "begin, end and strides must be vectors of equal length");
    }
    SHOAL_REQUIRE(call, term_count < SLICE_TERMS_MAX,
                  "a slice must have fewer than %zu terms, not %zu", SLICE_TERMS_MAX, term_count);
    uint64_t terms = (UINT64_C(1) << term_count) - 1;
    uint64_t ellipsis = (uint64_t)call->attributes->ellipsis_mask & terms;
    uint64_t new_axes = (uint64_t)call->attributes->new_axis_mask & terms & ~ellipsis;
    uint32_t indexed_axis_count = (uint32_t)__builtin_popcountll(terms & ~ellipsis & ~new_axes);
    SHOAL_REQUIRE(call, (ellipsis & (ellipsis - 1)) == 0,
                  "ellipsis_mask has more than one bit set");
    SHOAL_REQUIRE(call, indexed_axis_count <= shape->rank, "too many indices for shape %s",
                  shoal_shape_format(shape).text);
    /* Without an ellipsis, one is implied at the end. */
    if (ellipsis == 0) {
        ellipsis = UINT64_C(1) << term_count++;
    }

    shoal_layout contiguous = shoal_layout_from_shape(shape);
    *layout = (shoal_layout){};
    for (uint32_t term = 0, axis = 0; term < term_count; term++) {
        if (ellipsis >> term & 1) {
            for (uint32_t end = axis + shape->rank - indexed_axis_count; axis < end; axis++) {
                SHOAL_TRY(shoal_layout_append(layout, shape->dims[axis], contiguous.strides[axis],
                                              call->error));
            }
        } else if (new_axes >> term & 1) {
            SHOAL_TRY(shoal_layout_append(layout, 1, 0, call->error));
        } else {
            SHOAL_TRY(apply_term(call, term, shape->dims[axis], contiguous.strides[axis], layout));
            axis++;
        }
    }
    return SHOAL_OK;
}

static shoal_code run_strided_slice(shoal_kernel_call *call)
{
    shoal_layout layout;
    SHOAL_TRY(make_strided_layout(call, &call->inputs[0]->shape, &layout));
    return shoal_layout_extract(call->inputs[0], &layout, &layout.shape, call->outputs,
                                call->error);
}

/* Marks the smallest range that contains the nonempty `slice`. */
static void mark_slice(shoal_variable *variable, const shoal_layout *slice)
{
    ptrdiff_t first = slice->offset, last = slice->offset;
    for (uint32_t axis = 0; axis < slice->shape.rank; axis++) {
        ptrdiff_t span = (slice->shape.dims[axis] - 1) * slice->strides[axis];
        *(span < 0 ? &first : &last) += span;
    }
    shoal_variable_mark_range(variable, (size_t)first, (size_t)last + 1);
}

static shoal_code assign_slice(shoal_kernel_call *call, shoal_variable *variable)
{
    const shoal_tensor *value = call->inputs[4];
    shoal_layout to;
    SHOAL_TRY(make_strided_layout(call, &variable->value->shape, &to));
    if (shoal_shape_multiply_dims(&to.shape, 0, to.shape.rank) == 0) {
        return SHOAL_OK;
    }
    shoal_shape shape = value->shape;
    while (shape.rank > to.shape.rank && shape.dims[0] == 1) {
        memmove(shape.dims, shape.dims + 1, --shape.rank * sizeof *shape.dims);
    }
    shoal_shape broadcast = to.shape;
    SHOAL_REQUIRE(
        call, shoal_shape_broadcast(&broadcast, &shape) && shoal_shape_equal(&broadcast, &to.shape),
        "cannot broadcast value shape %s to slice shape %s", SHOAL_SHAPE_STRING(value),
        shoal_shape_format(&to.shape).text);
    SHOAL_TRY(shoal_variable_make_writable(variable, call->error));
    shoal_layout from = shoal_layout_broadcast(&shape, &to.shape);
    shoal_layout_copy(variable->value, &to, value, &from);
    mark_slice(variable, &to);
    return SHOAL_OK;
}

static shoal_code run_assign_slice(shoal_kernel_call *call)
{
    return shoal_update_variable(call, call->inputs[4]->dtype, assign_slice);
}

/* Sets output `output_index` to the range [start, start + length) of `in` along `axis`. */
static shoal_code extract_output_range(shoal_kernel_call *call, size_t output_index,
                                       shoal_tensor *in, uint32_t axis, int64_t start,
                                       int64_t length)
{
    shoal_layout layout = shoal_layout_from_shape(&in->shape);
    shoal_layout_narrow(&layout, axis, start, length);
    return shoal_layout_extract(in, &layout, &layout.shape, &call->outputs[output_index],
                                call->error);
}

static shoal_code run_split(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[1];
    uint32_t axis;
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[0], "the axis"));
    SHOAL_TRY(shoal_read_axis(call, call->inputs[0], in->shape.rank, &axis));
    int64_t count = call->attributes->count;
    SHOAL_REQUIRE(call, count > 0 && in->shape.dims[axis] % count == 0,
                  "axis %" PRIu32 " of shape %s cannot be split into %" PRId64 " equal parts", axis,
                  SHOAL_SHAPE_STRING(in), count);
    int64_t length = in->shape.dims[axis] / count;
    for (int64_t i = 0; i < count; i++) {
        SHOAL_TRY(extract_output_range(call, (size_t)i, in, axis, i * length, length));
    }
    return SHOAL_OK;
}

static shoal_code run_split_sizes(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    const shoal_tensor *sizes = call->inputs[1];
    size_t count = call->kernel->output_count;
    uint32_t axis;
    SHOAL_TRY(shoal_read_axis(call, call->inputs[2], in->shape.rank, &axis));
    SHOAL_TRY(shoal_require_shape(call, &sizes->shape, SHOAL_VECTOR(count), "the sizes"));

    /* One size may be -1, which means the remainder of the axis. */
    int64_t remainder = in->shape.dims[axis];
    size_t inferred_count = 0;
    bool are_sizes_valid = true;
    for (size_t i = 0; i < count && are_sizes_valid; i++) {
        int64_t size = shoal_tensor_get_index(sizes, i);
        are_sizes_valid = size >= -1 && size <= remainder;
        inferred_count += size == -1;
        remainder -= size > 0 ? size : 0;
    }
    SHOAL_REQUIRE(call,
                  are_sizes_valid && count > 0 &&
                      (inferred_count == 1 || (inferred_count == 0 && remainder == 0)),
                  "the sizes do not sum to the length of axis %" PRIu32 " of shape %s", axis,
                  SHOAL_SHAPE_STRING(in));
    int64_t start = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t length =
            shoal_tensor_get_index(sizes, i) == -1 ? remainder : shoal_tensor_get_index(sizes, i);
        SHOAL_TRY(extract_output_range(call, i, in, axis, start, length));
        start += length;
    }
    return SHOAL_OK;
}

static shoal_code run_unpack(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    uint32_t axis;
    SHOAL_TRY(shoal_resolve_axis(call, call->attributes->axis, in->shape.rank, &axis));
    SHOAL_REQUIRE(call, in->shape.dims[axis] == call->attributes->count,
                  "axis %" PRIu32 " of shape %s does not have length %" PRId64, axis,
                  SHOAL_SHAPE_STRING(in), call->attributes->count);
    for (size_t i = 0; i < call->kernel->output_count; i++) {
        SHOAL_TRY(extract_output_range(call, i, in, axis, (int64_t)i, 1));
        shoal_shape *shape = &call->outputs[i]->shape;
        shape->rank--;
        memmove(shape->dims + axis, shape->dims + axis + 1,
                (shape->rank - axis) * sizeof *shape->dims);
    }
    return SHOAL_OK;
}

#define SPLIT(op, inputs, run) \
    SHOAL_KERNEL(op, inputs, "output", SHOAL_TYPES_VALUE, run, .prepare = shoal_prepare_list_output)

static const shoal_kernel_def defs[] = {
    SHOAL_KERNEL("Slice", "Tii", "output", SHOAL_TYPES_VALUE, run_slice),
    SHOAL_KERNEL("StridedSlice", "Tiii", "output", SHOAL_TYPES_VALUE, run_strided_slice),
    SHOAL_KERNEL("ResourceStridedSliceAssign", "viiiT", "", SHOAL_TYPES_VALUE, run_assign_slice),
    SHOAL_KERNEL("StridedSliceAssign", "viiiT", "output_ref", SHOAL_TYPES_VALUE, run_assign_slice),
    SPLIT("Split", "iT", run_split),
    SPLIT("SplitV", "Tii", run_split_sizes),
    SPLIT("Unpack", "T", run_unpack),
};

SHOAL_KERNEL_FAMILY(shoal_slice_kernels, "Slices", defs);
