/* Ops that create constant tensors or ranges, and ops that forward their inputs unchanged. */
#include <math.h>

#include "rpc/codec/tensor_codec.h"
#include "server/kernels/identity_value.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"

static shoal_code prepare_constant(shoal_kernel *kernel, const shoal_kernel_node *node,
                                   shoal_error *error)
{
    const Shoal__Tf__AttrValue *value = SHOAL_ATTRIBUTE(node, "value", TENSOR);
    if (value == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "attribute value is missing");
    }
    shoal_tensor *tensor;
    SHOAL_TRY(shoal_tensor_decode(value->tensor, nullptr, &tensor, error));
    kernel->state = tensor;
    return SHOAL_OK;
}

static void release_constant(void *state)
{
    shoal_tensor_release(state);
}

static shoal_code run_constant(shoal_kernel_call *call)
{
    call->outputs[0] = shoal_tensor_retain(call->kernel->state);
    return SHOAL_OK;
}

static shoal_code prepare_identity_n(shoal_kernel *kernel, const shoal_kernel_node *node,
                                     shoal_error *)
{
    kernel->output_count = node->input_count;
    return SHOAL_OK;
}

/* No copy is needed, even for DeepCopy, since a shared tensor is immutable. */
static shoal_code run_identity(shoal_kernel_call *call)
{
    for (size_t i = 0; i < call->kernel->output_count; i++) {
        call->outputs[i] = call->inputs[i];
        call->inputs[i] = nullptr;
    }
    return SHOAL_OK;
}

static shoal_code run_fill(shoal_kernel_call *call)
{
    const shoal_tensor *dims = call->inputs[0];
    shoal_tensor *value = call->inputs[1];
    SHOAL_REQUIRE(call, value->count == 1 && value->shape.rank <= 1,
                  "the value must be a scalar, but has shape %s", SHOAL_SHAPE_STRING(value));
    shoal_layout layout = {};
    if (dims->shape.rank == 0) {
        layout.shape = *SHOAL_VECTOR(shoal_tensor_get_index(dims, 0));
    } else {
        SHOAL_TRY(shoal_read_index_vector(call, dims, "the shape", &layout.shape));
    }
    return shoal_layout_extract(value, &layout, &layout.shape, call->outputs, call->error);
}

static shoal_code run_zeros_like(shoal_kernel_call *call)
{
    SHOAL_TRY(shoal_output_new(call, call->inputs[0]->dtype, &call->inputs[0]->shape));
    shoal_tensor_zero(call->outputs[0]);
    return SHOAL_OK;
}

static shoal_code run_ones_like(shoal_kernel_call *call)
{
    SHOAL_TRY(shoal_output_reuse(call, call->inputs[0]->dtype, &call->inputs[0]->shape));
    shoal_fill_identity_value(call->outputs[0], SHOAL_MAP_MULTIPLY, false);
    return SHOAL_OK;
}

static shoal_code make_integer_range(shoal_kernel_call *call)
{
    int64_t start = shoal_tensor_get_index(call->inputs[0], 0);
    int64_t limit = shoal_tensor_get_index(call->inputs[1], 0);
    int64_t delta = shoal_tensor_get_index(call->inputs[2], 0);
    SHOAL_REQUIRE(call, delta > 0 ? start <= limit : delta < 0 && start >= limit,
                  "invalid range: start %" PRId64 ", limit %" PRId64 ", delta %" PRId64, start,
                  limit, delta);
    uint64_t distance = (uint64_t)limit - (uint64_t)start;
    size_t count = delta > 0 ? shoal_divide_up(distance, (uint64_t)delta)
                             : shoal_divide_up(-distance, -(uint64_t)delta);
    SHOAL_TRY(shoal_output_new(call, call->inputs[0]->dtype, SHOAL_VECTOR(count)));
    for (size_t i = 0; i < count; i++) {
        shoal_tensor_set_index(call->outputs[0], i,
                               (int64_t)((uint64_t)start + i * (uint64_t)delta));
    }
    return SHOAL_OK;
}

static shoal_code make_float_range(shoal_kernel_call *call)
{
    shoal_dtype dtype = call->inputs[0]->dtype;
    double start = shoal_tensor_get_real(call->inputs[0], 0);
    double limit = shoal_tensor_get_real(call->inputs[1], 0);
    double delta = shoal_tensor_get_real(call->inputs[2], 0);
    /* Computed in the precision of `dtype`, since rounding can change the element count. */
    double steps = dtype == SHOAL_FLOAT32 ? ((float)limit - (float)start) / (float)delta
                                          : (limit - start) / delta;
    SHOAL_REQUIRE(call, delta != 0 && steps >= 0 && steps < 0x1p63,
                  "invalid range: start %g, limit %g, delta %g", start, limit, delta);
    SHOAL_TRY(shoal_output_new(call, dtype, SHOAL_VECTOR(ceil(steps))));
    shoal_tensor *out = call->outputs[0];
    for (size_t i = 0; i < out->count; i++) {
        if (dtype == SHOAL_FLOAT32) {
            ((float *)out->data)[i] = (float)start + (float)i * (float)delta;
        } else {
            ((double *)out->data)[i] = start + (double)i * delta;
        }
    }
    return SHOAL_OK;
}

#define RANGE_TYPES (SHOAL_TYPES_INDEX | SHOAL_TYPE(FLOAT32) | SHOAL_TYPE(FLOAT64))

static shoal_code prepare_range(shoal_kernel *, const shoal_kernel_node *node, shoal_error *error)
{
    const Shoal__Tf__AttrValue *type = SHOAL_ATTRIBUTE(node, "Tidx", TYPE);
    if (type != nullptr && !shoal_types_contain(RANGE_TYPES, (shoal_dtype)type->type)) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "no native kernel for type %s",
                          shoal_dtype_name((shoal_dtype)type->type));
    }
    return SHOAL_OK;
}

static shoal_code run_range(shoal_kernel_call *call)
{
    for (size_t i = 0; i < call->input_count; i++) {
        SHOAL_REQUIRE(call, call->inputs[i]->count == 1 && call->inputs[i]->shape.rank <= 1,
                      "input %zu must be a scalar, but has shape %s", i,
                      SHOAL_SHAPE_STRING(call->inputs[i]));
    }
    return shoal_types_contain(SHOAL_TYPES_INDEX, call->inputs[0]->dtype) ? make_integer_range(call)
                                                                          : make_float_range(call);
}

static size_t estimate_range_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    for (size_t i = 0; i < kernel->input_count; i++) {
        if (inputs[i]->count != 1 || !shoal_types_contain(RANGE_TYPES, inputs[i]->dtype)) {
            return 0;
        }
    }
    double steps = (shoal_tensor_get_real(inputs[1], 0) - shoal_tensor_get_real(inputs[0], 0)) /
                   shoal_tensor_get_real(inputs[2], 0);
    return steps > 0 ? (size_t)fmin(steps, 0x1p40) * sizeof(double) : 0;
}

#define IDENTITY(op, inputs, outputs) \
    SHOAL_KERNEL(op, inputs, outputs, 0, run_identity, .cost = shoal_estimate_zero_cost)

static const shoal_kernel_def defs[] = {
    SHOAL_KERNEL("Const", "", "output", 0, run_constant, .prepare = prepare_constant,
                 .release = release_constant),

    IDENTITY("NoOp", "", ""),
    IDENTITY("SyncDevice", "", ""),
    IDENTITY("DisableCopyOnRead", "v", ""),
    /* In TF1, the Identity of a reference shares the variable's memory and sees later updates. */
    IDENTITY("Identity", "&", "output"),
    IDENTITY("RefIdentity", "&", "output"),
    IDENTITY("Snapshot", ".", "output"),
    IDENTITY("DeepCopy", ".", "y"),
    IDENTITY("StopGradient", ".", "output"),
    IDENTITY("PreventGradient", ".", "output"),
    IDENTITY("PlaceholderWithDefault", ".", "output"),
    SHOAL_KERNEL("IdentityN", ".*", "output", 0, run_identity, .prepare = prepare_identity_n,
                 .cost = shoal_estimate_zero_cost),
    SHOAL_KERNEL("Fill", "iT", "output", SHOAL_TYPES_VALUE, run_fill,
                 .cost = shoal_estimate_first_shape_cost),
    SHOAL_KERNEL("ZerosLike", "T", "y", SHOAL_TYPES_VALUE, run_zeros_like),
    SHOAL_KERNEL("OnesLike", "T", "y", SHOAL_TYPES_REAL | SHOAL_TYPE(BOOL), run_ones_like),
    SHOAL_KERNEL("Range", "TTT", "output", RANGE_TYPES, run_range, .prepare = prepare_range,
                 .cost = estimate_range_cost),
};

SHOAL_KERNEL_FAMILY(shoal_constant_kernels, "Constants and identities", defs);
