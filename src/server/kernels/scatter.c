/* Ops that update rows of a variable or a tensor. All indices are validated first, so a failed
 * scatter has no effect. */
#include "server/kernels/kernel_util.h"
#include "server/kernels/rows.h"

/* Checks that `updates` has, for each index, one row with the dimensions of `table` from axis
 * `depth` on. */
static shoal_code check_updates(const shoal_kernel_call *call, const shoal_tensor *updates,
                                const shoal_tensor *indices, const shoal_shape *table,
                                uint32_t depth)
{
    shoal_shape shape = indices->shape;
    SHOAL_TRY(shoal_shape_extend(&shape, table, depth, table->rank, call->error));
    return shoal_require_shape(call, &updates->shape, &shape, "the updates");
}

static shoal_code scatter_by_index(shoal_kernel_call *call, shoal_variable *variable)
{
    shoal_shape shape = variable->value->shape;
    const shoal_tensor *indices = call->inputs[1];
    const shoal_tensor *updates = call->inputs[2];
    SHOAL_REQUIRE(call, shape.rank > 0, "cannot scatter into a scalar");
    if (updates->shape.rank > 0) {
        SHOAL_TRY(check_updates(call, updates, indices, &shape, 1));
    }
    if (indices->count == 0) {
        shoal_variable_mark_rows(variable, indices, 1);
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_rows_check(call, indices, 0, shape.dims[0]));
    if (call->variant == SHOAL_MAP_DIVIDE) {
        SHOAL_TRY(shoal_require_nonzero_divisor(call, updates));
    }
    SHOAL_TRY(shoal_variable_make_writable(variable, call->error));
    size_t row_length = shoal_shape_multiply_dims(&shape, 1, shape.rank);
    shoal_rows_combine(call->variant, variable->value, row_length, indices, updates);
    shoal_variable_mark_rows(variable, indices, row_length);
    return SHOAL_OK;
}

static shoal_code run_scatter(shoal_kernel_call *call)
{
    return shoal_update_variable(call, call->inputs[2]->dtype, scatter_by_index);
}

/* `variable` is the one whose value is `table`, or nullptr. */
static shoal_code scatter_by_coordinates(shoal_kernel_call *call, shoal_tensor *table,
                                         shoal_variable *variable, const shoal_tensor *coordinates,
                                         const shoal_tensor *updates)
{
    const shoal_shape *shape = &table->shape;
    SHOAL_REQUIRE(call, shape->rank > 0, "cannot scatter into a scalar");
    uint32_t depth;
    shoal_tensor *indices;
    SHOAL_TRY(shoal_rows_from_coordinates(call, coordinates, shape, &depth, &indices));
    shoal_code code = check_updates(call, updates, indices, shape, depth);
    if (code == SHOAL_OK) {
        size_t row_length = shoal_shape_multiply_dims(shape, depth, shape->rank);
        shoal_rows_combine(call->variant, table, row_length, indices, updates);
        if (variable != nullptr) {
            shoal_variable_mark_rows(variable, indices, row_length);
        }
    }
    shoal_tensor_release(indices);
    return code;
}

static shoal_code scatter_variable_nd(shoal_kernel_call *call, shoal_variable *variable)
{
    SHOAL_TRY(shoal_variable_make_writable(variable, call->error));
    return scatter_by_coordinates(call, variable->value, variable, call->inputs[1],
                                  call->inputs[2]);
}

static shoal_code run_scatter_nd(shoal_kernel_call *call)
{
    return shoal_update_variable(call, call->inputs[2]->dtype, scatter_variable_nd);
}

static shoal_code run_scatter_tensor(shoal_kernel_call *call)
{
    if (shoal_tensor_is_exclusive(call->inputs[0])) {
        call->outputs[0] = shoal_tensor_retain(call->inputs[0]);
    } else {
        SHOAL_TRY(shoal_tensor_copy(call->inputs[0], call->outputs, call->error));
    }
    return scatter_by_coordinates(call, call->outputs[0], nullptr, call->inputs[1],
                                  call->inputs[2]);
}

static shoal_code run_scatter_zeros(shoal_kernel_call *call)
{
    shoal_shape shape;
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[2], "the shape", &shape));
    SHOAL_TRY(shoal_output_new(call, call->inputs[1]->dtype, &shape));
    shoal_tensor_zero(call->outputs[0]);
    return scatter_by_coordinates(call, call->outputs[0], nullptr, call->inputs[0],
                                  call->inputs[1]);
}

static size_t estimate_cost(const shoal_kernel *, shoal_tensor *const *inputs)
{
    const shoal_variable *variable = shoal_variable_from_handle(inputs[0]);
    size_t row_bytes = variable != nullptr ? atomic_load(&variable->row_bytes) : 0;
    return shoal_cost_scale(shoal_max(row_bytes, SHOAL_CACHE_LINE_BYTES), inputs[1]->count);
}

/* Defines the op for both resource variables and TF1 references. */
#define SCATTER(name, types, run, op)                                                  \
    SHOAL_KERNEL("ResourceScatter" name, "viT", "", types, run, .variant = (op),       \
                 .cost = estimate_cost),                                               \
        SHOAL_KERNEL("Scatter" name, "viT", "output_ref", types, run, .variant = (op), \
                     .cost = estimate_cost)
#define SCATTER_ND(name, types, op)                                                    \
    SCATTER("Nd" name, types, run_scatter_nd, op),                                     \
        SHOAL_KERNEL("TensorScatter" name, "TiT", "output", types, run_scatter_tensor, \
                     .variant = (op))

static const shoal_kernel_def defs[] = {
    SCATTER("Update", SHOAL_TYPES_VALUE, run_scatter, SHOAL_ROWS_REPLACE),
    SCATTER("Add", SHOAL_TYPES_NUMBER, run_scatter, SHOAL_MAP_ADD),
    SCATTER("Sub", SHOAL_TYPES_NUMBER, run_scatter, SHOAL_MAP_SUBTRACT),
    SCATTER("Mul", SHOAL_TYPES_NUMBER, run_scatter, SHOAL_MAP_MULTIPLY),
    SCATTER("Div", SHOAL_TYPES_NUMBER, run_scatter, SHOAL_MAP_DIVIDE),
    SCATTER("Min", SHOAL_TYPES_REAL, run_scatter, SHOAL_MAP_MINIMUM),
    SCATTER("Max", SHOAL_TYPES_REAL, run_scatter, SHOAL_MAP_MAXIMUM),
    SCATTER_ND("Update", SHOAL_TYPES_VALUE, SHOAL_ROWS_REPLACE),
    SCATTER_ND("Add", SHOAL_TYPES_NUMBER, SHOAL_MAP_ADD),
    SCATTER_ND("Sub", SHOAL_TYPES_NUMBER, SHOAL_MAP_SUBTRACT),
    SCATTER_ND("Min", SHOAL_TYPES_REAL, SHOAL_MAP_MINIMUM),
    SCATTER_ND("Max", SHOAL_TYPES_REAL, SHOAL_MAP_MAXIMUM),
    SHOAL_KERNEL("ScatterNd", "iTi", "output", SHOAL_TYPES_NUMBER, run_scatter_zeros,
                 .variant = SHOAL_MAP_ADD, .cost = shoal_estimate_last_shape_cost),
};

SHOAL_KERNEL_FAMILY(shoal_scatter_kernels, "Scatters", defs);
