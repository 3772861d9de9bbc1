/* Ops that query or change shapes. None accesses the elements. */
#include <stdlib.h>

#include "server/kernels/kernel_util.h"

static shoal_code prepare_shapes(shoal_kernel *kernel, const shoal_kernel_node *node,
                                 shoal_error *error)
{
    kernel->output_count = node->input_count;
    return shoal_prepare_index_output(kernel, node, error);
}

static shoal_code run_shape(shoal_kernel_call *call)
{
    for (size_t i = 0; i < call->input_count; i++) {
        const shoal_shape *shape = &call->inputs[i]->shape;
        SHOAL_TRY(shoal_output_set_indices(call, i, SHOAL_VECTOR(shape->rank), shape->dims));
    }
    return SHOAL_OK;
}

static shoal_code run_size(shoal_kernel_call *call)
{
    return shoal_output_set_indices(call, 0, SHOAL_SCALAR,
                                    &(int64_t){(int64_t)call->inputs[0]->count});
}

static shoal_code run_rank(shoal_kernel_call *call)
{
    return shoal_output_set_indices(call, 0, SHOAL_SCALAR, &(int64_t){call->inputs[0]->shape.rank});
}

static shoal_code make_reshaped_output(shoal_kernel_call *call, const shoal_shape *shape)
{
    return shoal_tensor_view(call->inputs[0], 0, shape, call->outputs, call->error);
}

/* Computes the dimension `axis`, which was given as -1. If the new shape has a zero dimension, zero
 * dimensions are ignored in both shapes, so that an empty tensor keeps its other dimensions. */
static shoal_code infer_dimension(const shoal_kernel_call *call, shoal_shape *shape, uint32_t axis)
{
    shape->dims[axis] = 1;
    size_t count;
    SHOAL_TRY(shoal_shape_count_elements(shape, &count, call->error));
    int64_t known_product = 1;
    for (uint32_t i = 0; i < shape->rank; i++) {
        known_product *= shape->dims[i] == 0 ? 1 : shape->dims[i];
    }
    const shoal_shape *from = &call->inputs[0]->shape;
    int64_t total = 1;
    for (uint32_t i = 0; i < from->rank; i++) {
        total *= count == 0 && from->dims[i] == 0 ? 1 : from->dims[i];
    }
    shape->dims[axis] = total / known_product;
    return SHOAL_OK;
}

static shoal_code run_reshape(shoal_kernel_call *call)
{
    const shoal_tensor *sizes = call->inputs[1];
    shoal_shape requested;
    if (sizes->shape.rank == 0) {
        requested = *SHOAL_VECTOR(shoal_tensor_get_index(sizes, 0));
    } else {
        SHOAL_TRY(shoal_read_index_vector(call, sizes, "the shape", &requested));
    }
    shoal_shape shape = requested;
    for (uint32_t axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] == -1) {
            SHOAL_TRY(infer_dimension(call, &shape, axis));
        }
    }
    size_t count;
    SHOAL_TRY(shoal_shape_count_elements(&shape, &count, call->error));
    SHOAL_REQUIRE(call, count == call->inputs[0]->count,
                  "cannot reshape a tensor of shape %s to %s", SHOAL_SHAPE_STRING(call->inputs[0]),
                  shoal_shape_format(&requested).text);
    return make_reshaped_output(call, &shape);
}

static shoal_code run_expand_dims(shoal_kernel_call *call)
{
    const shoal_shape *from = &call->inputs[0]->shape;
    uint32_t axis;
    SHOAL_TRY(shoal_read_axis(call, call->inputs[1], from->rank + 1, &axis));
    shoal_shape shape = *from;
    SHOAL_TRY(shoal_shape_insert(&shape, axis, 1, call->error));
    return make_reshaped_output(call, &shape);
}

static shoal_code prepare_squeeze(shoal_kernel *kernel, const shoal_kernel_node *node,
                                  shoal_error *error)
{
    shoal_shape *axes = kernel->state = calloc(1, sizeof *axes);
    if (axes == nullptr) {
        return shoal_fail_memory(error, "a list of axes");
    }
    const Shoal__Tf__AttrValue *squeeze_dims = SHOAL_ATTRIBUTE(node, "squeeze_dims", LIST);
    for (size_t i = 0; squeeze_dims != nullptr && i < squeeze_dims->list->n_i; i++) {
        SHOAL_TRY(shoal_shape_append(axes, squeeze_dims->list->i[i], error));
    }
    return SHOAL_OK;
}

static shoal_code run_squeeze(shoal_kernel_call *call)
{
    const shoal_shape *from = &call->inputs[0]->shape;
    const shoal_shape *requested_axes = call->kernel->state;
    uint32_t axes = requested_axes->rank == 0 ? UINT32_MAX : 0;
    for (uint32_t i = 0; i < requested_axes->rank; i++) {
        uint32_t axis;
        SHOAL_TRY(shoal_resolve_axis(call, requested_axes->dims[i], from->rank, &axis));
        SHOAL_REQUIRE(call, from->dims[axis] == 1,
                      "axis %" PRIu32 " of shape %s does not have length 1", axis,
                      shoal_shape_format(from).text);
        axes |= UINT32_C(1) << axis;
    }
    shoal_shape shape = {};
    for (uint32_t axis = 0; axis < from->rank; axis++) {
        if (from->dims[axis] != 1 || (axes >> axis & 1) == 0) {
            shape.dims[shape.rank++] = from->dims[axis];
        }
    }
    return make_reshaped_output(call, &shape);
}

/* The kernel state is the expected shape, or nullptr if its rank is unknown. */
static shoal_code prepare_ensure_shape(shoal_kernel *kernel, const shoal_kernel_node *node,
                                       shoal_error *error)
{
    shoal_shape shape;
    bool has_rank;
    SHOAL_TRY(shoal_read_shape_attribute(node, &shape, &has_rank, error));
    if (has_rank) {
        kernel->state = malloc(sizeof shape);
        if (kernel->state == nullptr) {
            return shoal_fail_memory(error, "a shape");
        }
        memcpy(kernel->state, &shape, sizeof shape);
    }
    return SHOAL_OK;
}

static shoal_code run_ensure_shape(shoal_kernel_call *call)
{
    const shoal_shape *actual = &call->inputs[0]->shape;
    if (call->kernel->state != nullptr) {
        shoal_shape expected = *(const shoal_shape *)call->kernel->state;
        for (uint32_t i = 0; i < shoal_min(expected.rank, actual->rank); i++) {
            expected.dims[i] = expected.dims[i] < 0 ? actual->dims[i] : expected.dims[i];
        }
        SHOAL_TRY(shoal_require_shape(call, actual, &expected, "the tensor"));
    }
    call->outputs[0] = shoal_tensor_retain(call->inputs[0]);
    return SHOAL_OK;
}

static shoal_code run_bitcast(shoal_kernel_call *call)
{
    const shoal_tensor *in = call->inputs[0];
    shoal_dtype dtype = call->attributes->out_type;
    SHOAL_REQUIRE(call, shoal_types_contain(SHOAL_TYPES_NUMBER, dtype), "cannot bitcast to %s",
                  shoal_dtype_name(dtype));
    int64_t from_bytes = (int64_t)shoal_dtype_size(in->dtype);
    int64_t to_bytes = (int64_t)shoal_dtype_size(dtype);
    shoal_shape shape = in->shape;
    if (from_bytes > to_bytes) {
        SHOAL_TRY(shoal_shape_append(&shape, from_bytes / to_bytes, call->error));
    } else if (from_bytes < to_bytes) {
        SHOAL_REQUIRE(call, shape.rank > 0 && shape.dims[shape.rank - 1] == to_bytes / from_bytes,
                      "cannot bitcast %s of shape %s to %s", shoal_dtype_name(in->dtype),
                      SHOAL_SHAPE_STRING(in), shoal_dtype_name(dtype));
        shape.rank--;
    }
    SHOAL_TRY(make_reshaped_output(call, SHOAL_VECTOR(in->count)));
    shoal_tensor *view = call->outputs[0];
    view->dtype = dtype;
    view->shape = shape;
    return shoal_shape_count_elements(&shape, &view->count, call->error);
}

#define VIEW(op, inputs, ...)                                        \
    SHOAL_KERNEL(op, inputs, "output", SHOAL_TYPES_ALL, __VA_ARGS__, \
                 .cost = shoal_estimate_zero_cost)

static const shoal_kernel_def defs[] = {
    VIEW("Shape", "T", run_shape, .prepare = prepare_shapes),
    VIEW("ShapeN", "TT*", run_shape, .prepare = prepare_shapes),
    VIEW("Size", "T", run_size, .prepare = prepare_shapes),
    VIEW("Rank", "T", run_rank, .prepare = prepare_shapes),
    VIEW("Reshape", "Ti", run_reshape),
    VIEW("ExpandDims", "Ti", run_expand_dims),
    VIEW("Squeeze", "T", run_squeeze, .prepare = prepare_squeeze, .release = free),
    VIEW("EnsureShape", "T", run_ensure_shape, .prepare = prepare_ensure_shape, .release = free),
    SHOAL_KERNEL("Bitcast", "T", "output", SHOAL_TYPES_NUMBER, run_bitcast,
                 .cost = shoal_estimate_zero_cost),
};

SHOAL_KERNEL_FAMILY(shoal_shape_kernels, "Shapes", defs);
