/* Ops that depend on a condition: Select, Where and assertions. */
#include <math.h>
#include <stdlib.h>

#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"
#include "simd/cast.h"

/* Kernel variants: how the condition is matched to the shape of the output. */
enum {
    BY_ROWS,
    BY_BROADCAST
};

constexpr size_t BLOCK_LENGTH = 512;

/* The operands of one tile row. Each has a column stride of 0 or 1. */
typedef struct select_row {
    char *out;
    const element_BOOL *condition;
    const char *sources[2]; /* Indexed by the value of the condition. */
} select_row;

/* Selects with the SIMD `loop`. A source with stride 0 is first broadcast to a scratch block. */
static void select_vectors(shoal_select_loop *loop, select_row row, const shoal_tile_axis *columns,
                           size_t size)
{
    uint64_t blocks[2][BLOCK_LENGTH];
    size_t count = (size_t)columns->count;
    size_t steps[] = {size * (size_t)columns->strides[2], size * (size_t)columns->strides[3]};
    for (size_t i = 0; i < 2; i++) {
        if (steps[i] == 0) {
            shoal_fill(blocks[i], row.sources[i], size, shoal_min(count, BLOCK_LENGTH));
            row.sources[i] = (const char *)blocks[i];
        }
    }
    for (size_t start = 0; start < count; start += BLOCK_LENGTH) {
        loop(row.out + start * size, row.condition + start, row.sources[1] + start * steps[1],
             row.sources[0] + start * steps[0], shoal_min(count - start, BLOCK_LENGTH));
    }
}

static void select_elements(shoal_dtype dtype, select_row row, const shoal_tile_axis *columns,
                            ptrdiff_t size)
{
    for (ptrdiff_t i = 0; i < columns->count; i++) {
        bool is_true = row.condition[i * columns->strides[1]] != 0;
        const char *selected = row.sources[is_true] + i * columns->strides[2 + is_true] * size;
        if (selected != row.out + i * size) {
            shoal_elements_copy(dtype, row.out + i * size, selected, 1);
        }
    }
}

static void select_tile(void *context, const shoal_tile *tile)
{
    const shoal_kernel_call *call = context;
    shoal_dtype dtype = call->outputs[0]->dtype;
    size_t size = shoal_element_size(dtype);
    shoal_select_loop *loop = SHOAL_ISA_SELECT(shoal_map_loops)->selects[shoal_dtype_size(dtype)];
    for (ptrdiff_t i = 0; i < tile->rows.count; i++) {
        select_row row = {
            shoal_tensor_get_element(call->outputs[0], shoal_tile_get_row_offset(tile, 0, i)),
            (element_BOOL *)call->inputs[0]->data + shoal_tile_get_row_offset(tile, 1, i),
            {shoal_tensor_get_element(call->inputs[2], shoal_tile_get_row_offset(tile, 2, i)),
             shoal_tensor_get_element(call->inputs[1], shoal_tile_get_row_offset(tile, 3, i))}};
        bool is_true = *row.condition != 0;
        if (loop != nullptr && tile->columns.strides[1] == 1) {
            select_vectors(loop, row, &tile->columns, size);
        } else if (loop != nullptr && tile->columns.strides[2 + is_true] == 1) {
            memmove(row.out, row.sources[is_true], (size_t)tile->columns.count * size);
        } else {
            select_elements(dtype, row, &tile->columns, (ptrdiff_t)size);
        }
    }
}

/* The condition of Select (unlike SelectV2) is a scalar, a vector with one element for each row, or
 * has the shape of the output. Pads the vector form with trailing dimensions of 1. */
static shoal_code align_condition_with_rows(const shoal_kernel_call *call, shoal_shape *condition)
{
    const shoal_shape *shape = &call->inputs[1]->shape;
    SHOAL_TRY(shoal_require_shape(call, &call->inputs[2]->shape, shape, "the else input"));
    if (condition->rank == 1 && shape->rank > 1 && condition->dims[0] == shape->dims[0]) {
        while (condition->rank < shape->rank) {
            condition->dims[condition->rank++] = 1;
        }
    } else if (condition->rank > 0) {
        return shoal_require_shape(call, condition, shape, "the condition");
    }
    return SHOAL_OK;
}

static shoal_code run_select(shoal_kernel_call *call)
{
    shoal_tensor *const *inputs = call->inputs;
    shoal_shape condition = inputs[0]->shape;
    if (call->variant == BY_ROWS) {
        SHOAL_TRY(align_condition_with_rows(call, &condition));
    }
    shoal_shape shape = condition;
    SHOAL_REQUIRE(call,
                  shoal_shape_broadcast(&shape, &inputs[1]->shape) &&
                      shoal_shape_broadcast(&shape, &inputs[2]->shape),
                  "cannot broadcast shapes %s, %s and %s", SHOAL_SHAPE_STRING(inputs[0]),
                  SHOAL_SHAPE_STRING(inputs[1]), SHOAL_SHAPE_STRING(inputs[2]));
    if (inputs[0]->count == 1) {
        shoal_tensor *selected = inputs[*(element_BOOL *)inputs[0]->data ? 1 : 2];
        shoal_layout layout = shoal_layout_broadcast(&selected->shape, &shape);
        return shoal_layout_extract(selected, &layout, &shape, call->outputs, call->error);
    }
    SHOAL_TRY(shoal_output_reuse(call, inputs[1]->dtype, &shape));
    shoal_layout layouts[] = {shoal_layout_from_shape(&shape),
                              shoal_layout_broadcast(&condition, &shape),
                              shoal_layout_broadcast(&inputs[2]->shape, &shape),
                              shoal_layout_broadcast(&inputs[1]->shape, &shape)};
    shoal_layout_iterate(layouts, 4, 3 * shoal_element_size(inputs[1]->dtype), select_tile, call);
    return SHOAL_OK;
}

static shoal_code output_true_coordinates(shoal_kernel_call *call, const shoal_tensor *condition)
{
    const element_BOOL *flags = condition->data;
    const shoal_shape *shape = &condition->shape;
    int64_t count = 0;
    for (size_t i = 0; i < condition->count; i++) {
        count += flags[i] != 0;
    }
    SHOAL_TRY(shoal_output_new(call, SHOAL_INT64, &(shoal_shape){2, {count, shape->rank}}));
    int64_t *next = call->outputs[0]->data;
    for (size_t i = 0; i < condition->count && shape->rank > 0; i++) {
        if (flags[i] != 0) {
            int64_t remainder = (int64_t)i;
            for (uint32_t axis = shape->rank - 1; axis > 0; remainder /= shape->dims[axis--]) {
                next[axis] = remainder % shape->dims[axis];
            }
            next[0] = remainder;
            next += shape->rank;
        }
    }
    return SHOAL_OK;
}

static shoal_code run_where(shoal_kernel_call *call)
{
    shoal_tensor *condition;
    SHOAL_TRY(shoal_tensor_cast(call->inputs[0], SHOAL_BOOL, &condition, call->error));
    shoal_code code = output_true_coordinates(call, condition);
    shoal_tensor_release(condition);
    return code;
}

/* Appends the first element of `data` to the message of `error`. */
static void append_data_summary(const shoal_tensor *data, shoal_error *error)
{
    const char *ellipsis = data->count > 1 ? " ..." : "";
    if (data->count > 0 && data->dtype == SHOAL_STRING) {
        shoal_error_set(error, error->code, "%s [%s%s]", error->message,
                        shoal_tensor_get_string(data, 0).data, ellipsis);
    } else if (data->count > 0 &&
               shoal_types_contain(SHOAL_TYPES_REAL | SHOAL_TYPE(BOOL), data->dtype)) {
        shoal_error_set(error, error->code, "%s [%.9g%s]", error->message,
                        shoal_tensor_get_real(data, 0), ellipsis);
    }
}

static shoal_code run_assert(shoal_kernel_call *call)
{
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[0], "the condition"));
    if (*(element_BOOL *)call->inputs[0]->data) {
        return SHOAL_OK;
    }
    shoal_error_set(call->error, SHOAL_INVALID_ARGUMENT, "assertion failed:");
    for (size_t i = 1; i < call->input_count && call->error != nullptr &&
                       strlen(call->error->message) < SHOAL_ERROR_BYTES_MAX / 2;
         i++) {
        append_data_summary(call->inputs[i], call->error);
    }
    return SHOAL_INVALID_ARGUMENT;
}

static shoal_code prepare_message(shoal_kernel *kernel, const shoal_kernel_node *node,
                                  shoal_error *error)
{
    kernel->state = shoal_attribute_copy_string(SHOAL_ATTRIBUTE(node, "message", S), "");
    return kernel->state != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a message");
}

static shoal_code run_check_numerics(shoal_kernel_call *call)
{
    shoal_tensor *in = call->inputs[0];
    shoal_tensor *finite;
    SHOAL_TRY(shoal_tensor_new(SHOAL_BOOL, &in->shape, &finite, call->error));
    shoal_tensor_map(SHOAL_MAP_IS_FINITE, finite, in, in);
    const char *found = memchr(finite->data, 0, finite->count);
    ptrdiff_t flat_index = found != nullptr ? found - (char *)finite->data : -1;
    shoal_tensor_release(finite);
    SHOAL_REQUIRE(call, flat_index < 0, "%s : Tensor had %s values", (char *)call->kernel->state,
                  isnan(shoal_tensor_get_real(in, (size_t)flat_index)) ? "NaN" : "Inf");
    call->outputs[0] = shoal_tensor_retain(in);
    return SHOAL_OK;
}

static const shoal_kernel_def defs[] = {
    SHOAL_KERNEL("Select", "bTT", "output", SHOAL_TYPES_VALUE, run_select, .variant = BY_ROWS),
    SHOAL_KERNEL("SelectV2", "bTT", "output", SHOAL_TYPES_VALUE, run_select,
                 .variant = BY_BROADCAST, .cost = shoal_estimate_broadcast_cost),
    SHOAL_KERNEL("Where", "T", "index", SHOAL_TYPES_REAL | SHOAL_TYPE(BOOL), run_where),
    SHOAL_KERNEL("Assert", "b.*", "", 0, run_assert, .cost = shoal_estimate_zero_cost),
    SHOAL_KERNEL("CheckNumerics", "T", "output", SHOAL_TYPES_FLOAT, run_check_numerics,
                 .prepare = prepare_message, .release = free),
};

SHOAL_KERNEL_FAMILY(shoal_selection_kernels, "Conditions", defs);
