/* Reads and updates of variables, which are split among their parts. */
#include "client/variable.h"

#include <inttypes.h>

#include "base/error.h"
#include "client/array.h"
#include "client/fanout.h"
#include "client/routing.h"
#include "client/variable_ops.h"

/* Checks that the ids are valid row indices of `variable`, and returns the selection's shape. */
static shoal_code get_selection_shape(const shoal_remote_variable *variable,
                                      shoal_row_selection selection, shoal_shape *out,
                                      shoal_error *error)
{
    *out = variable->shape;
    if (!selection.by_rows) {
        return SHOAL_OK;
    }
    if (variable->shape.rank == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the variable %s is a scalar: it has no rows", variable->name);
    }
    int64_t row_count = variable->shape.dims[0];
    const int64_t *ids = selection.ids;
    for (size_t i = 0; i < selection.id_count; i++) {
        if (ids[i] < 0 || ids[i] >= row_count) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "ids[%zu] is %" PRId64 ", but the variable %s has %" PRId64 " rows",
                              i, ids[i], variable->name, row_count);
        }
    }
    out->dims[0] = (int64_t)selection.id_count;
    return SHOAL_OK;
}

/* A selection and its data, divided among the parts of a variable. */
typedef struct divided_selection {
    const shoal_remote_variable *variable;
    bool by_rows;
    char *data;
    shoal_route route;
} divided_selection;

/* On success the caller must clear `out->route`. `data` has `size_bytes`. */
static shoal_code divide_selection(const shoal_remote_variable *variable,
                                   shoal_row_selection selection, void *data, size_t size_bytes,
                                   bool is_update, divided_selection *out, shoal_error *error)
{
    *out = (divided_selection){.variable = variable, .by_rows = selection.by_rows, .data = data};
    if (!selection.by_rows) {
        return SHOAL_OK;
    }
    out->route = (shoal_route){.part_count = variable->part_count,
                               .row_count = variable->shape.dims[0],
                               .row_bytes = size_bytes / shoal_max(selection.id_count, 1),
                               .ids = selection.ids,
                               .id_count = selection.id_count,
                               .rows = data};
    return shoal_route_group(&out->route, is_update, error);
}

static shoal_route_part get_selection_part(const divided_selection *selection, uint32_t index)
{
    if (selection->by_rows) {
        return shoal_route_get_part(&selection->route, index);
    }
    const shoal_remote_variable *variable = selection->variable;
    shoal_route_part part = {.rows = selection->data,
                             .size_bytes = variable->parts[index]->layout.size_bytes};
    if (index > 0) {
        int64_t row_count = variable->shape.dims[0];
        part.rows = selection->data +
                    variable->layout.size_bytes / (size_t)row_count *
                        (size_t)shoal_get_first_row(row_count, index, variable->part_count);
    }
    return part;
}

static bool can_skip_part(const divided_selection *selection, shoal_route_part part)
{
    return selection->variable->part_count > 1 && selection->by_rows && part.id_count == 0;
}

/* Reading. */

static shoal_code compute_read_size(const shoal_remote_variable *variable,
                                    shoal_row_selection selection, shoal_shape *shape,
                                    size_t *size_bytes, shoal_error *error)
{
    SHOAL_TRY(get_selection_shape(variable, selection, shape, error));
    SHOAL_TRY(shoal_array_compute_bytes(variable->layout.dtype, shape, size_bytes, error));
    if (*size_bytes > SHOAL_BATCH_TENSOR_BYTES_MAX * variable->part_count) {
        return shoal_fail(
            error, SHOAL_RESOURCE_EXHAUSTED,
            "cannot read %zu bytes of %s at once: the limit is %zu. Gather fewer rows", *size_bytes,
            variable->name, SHOAL_BATCH_TENSOR_BYTES_MAX * variable->part_count);
    }
    return SHOAL_OK;
}

static shoal_code read_parts(const divided_selection *selection, shoal_error *error)
{
    const shoal_remote_variable *variable = selection->variable;
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, variable->client, variable->part_count, error));
    for (uint32_t i = 0; i < variable->part_count; i++) {
        shoal_route_part part = get_selection_part(selection, i);
        if (!can_skip_part(selection, part)) {
            shoal_batch *batch = shoal_fanout_add(&fanout, variable->parts[i]->shard);
            shoal_batch_fetch(
                batch, variable->parts[i],
                selection->by_rows ? shoal_batch_add_ids(batch, part.ids, part.id_count) : nullptr);
            shoal_batch_set_destination(batch, variable->layout.dtype, part.rows, part.size_bytes);
        }
    }
    shoal_code code = shoal_fanout_call(&fanout);
    shoal_fanout_clear(&fanout);
    return code;
}

static shoal_code read_selection(const shoal_remote_variable *variable,
                                 shoal_row_selection selection, void *out, size_t size_bytes,
                                 shoal_error *error)
{
    divided_selection divided;
    SHOAL_TRY(divide_selection(variable, selection, out, size_bytes, false, &divided, error));
    shoal_code code = read_parts(&divided, error);
    if (code == SHOAL_OK) {
        shoal_route_collect_rows(&divided.route);
    }
    shoal_route_clear(&divided.route);
    return code;
}

/* Returns the array of the reply itself, which may hold strings. */
static shoal_code fetch_only_part(shoal_remote_part *part, shoal_row_selection selection,
                                  shoal_array **out, shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, part->shard->client, 1, error));
    shoal_batch *batch = shoal_fanout_add(&fanout, part->shard);
    shoal_batch_fetch(batch, part,
                      selection.by_rows
                          ? shoal_batch_add_ids(batch, selection.ids, selection.id_count)
                          : nullptr);
    return shoal_fanout_fetch(&fanout, out);
}

static shoal_code read_new_array(shoal_remote_variable *variable, shoal_row_selection selection,
                                 shoal_array **out, shoal_error *error)
{
    shoal_shape shape;
    size_t size_bytes;
    SHOAL_TRY(compute_read_size(variable, selection, &shape, &size_bytes, error));
    if (variable->part_count == 1) {
        return fetch_only_part(variable->parts[0], selection, out, error);
    }
    shoal_tensor *tensor;
    SHOAL_TRY(shoal_tensor_new(variable->layout.dtype, &shape, &tensor, error));
    shoal_code code = read_selection(variable, selection, tensor->data, size_bytes, error);
    if (code != SHOAL_OK) {
        shoal_tensor_release(tensor);
        return code;
    }
    return shoal_array_from_tensor(tensor, out, error);
}

static shoal_code read_into_buffer(shoal_remote_variable *variable, shoal_row_selection selection,
                                   void *out, size_t size_bytes, shoal_error *error)
{
    shoal_shape shape;
    size_t expected_bytes;
    SHOAL_TRY(compute_read_size(variable, selection, &shape, &expected_bytes, error));
    if (variable->layout.dtype == SHOAL_STRING) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the variable %s holds strings, which cannot be read into a buffer",
                          variable->name);
    }
    if (size_bytes != expected_bytes || (out == nullptr && size_bytes > 0)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "this read of the variable %s requires a buffer of %zu bytes, not %zu",
                          variable->name, expected_bytes, out != nullptr ? size_bytes : 0);
    }
    return read_selection(variable, selection, out, size_bytes, error);
}

shoal_code shoal_client_read(shoal_remote_variable *variable, shoal_array **out, shoal_error *error)
{
    return read_new_array(variable, (shoal_row_selection){}, out, error);
}

shoal_code shoal_client_gather(shoal_remote_variable *variable, const int64_t *ids, size_t id_count,
                               shoal_array **out, shoal_error *error)
{
    return read_new_array(variable, (shoal_row_selection){true, ids, id_count}, out, error);
}

shoal_code shoal_client_read_into(shoal_remote_variable *variable, void *out, size_t size_bytes,
                                  shoal_error *error)
{
    return read_into_buffer(variable, (shoal_row_selection){}, out, size_bytes, error);
}

shoal_code shoal_client_gather_into(shoal_remote_variable *variable, const int64_t *ids,
                                    size_t id_count, void *out, size_t size_bytes,
                                    shoal_error *error)
{
    return read_into_buffer(variable, (shoal_row_selection){true, ids, id_count}, out, size_bytes,
                            error);
}

/* Updating. */

static shoal_code enqueue_parts(const shoal_variable_update *update,
                                const divided_selection *selection, shoal_error *error)
{
    const shoal_remote_variable *variable = update->variable;
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, variable->client, variable->part_count, error));
    for (uint32_t i = 0; i < variable->part_count; i++) {
        shoal_route_part rows = get_selection_part(selection, i);
        if (can_skip_part(selection, rows) && !update->includes_all_parts) {
            continue;
        }
        shoal_part_update part = {.part_index = i, .part = variable->parts[i]};
        part.batch = shoal_fanout_add(&fanout, part.part->shard);
        shoal_shape shape = part.part->shape;
        if (selection->by_rows) {
            shape.dims[0] = (int64_t)rows.id_count;
            part.ids = shoal_batch_add_ids(part.batch, rows.ids, rows.id_count);
        }
        const shoal_array value = {
            .dtype = variable->layout.dtype, .data = rows.rows, .size_bytes = rows.size_bytes};
        part.value = shoal_batch_add_array(part.batch, &value, &shape);
        update->add_ops(update->context, &part);
    }
    return shoal_fanout_enqueue(&fanout);
}

shoal_code shoal_variable_update_enqueue(const shoal_variable_update *update, shoal_error *error)
{
    const shoal_remote_variable *variable = update->variable;
    const shoal_array *value = update->value;
    shoal_shape shape;
    SHOAL_TRY(get_selection_shape(variable, update->selection, &shape, error));
    SHOAL_TRY(shoal_array_check_update(value, variable->layout.dtype, &shape, "variable",
                                       variable->name, error));
    if (update->prepare != nullptr) {
        SHOAL_TRY(update->prepare(update->context, error));
    }
    divided_selection divided;
    SHOAL_TRY(divide_selection(variable, update->selection, (void *)value->data,
                               value->data != nullptr ? value->size_bytes : 0, true, &divided,
                               error));
    shoal_code code = enqueue_parts(update, &divided, error);
    shoal_route_clear(&divided.route);
    return code;
}

static shoal_code check_numeric(const shoal_remote_variable *variable, shoal_error *error)
{
    shoal_dtype dtype = variable->layout.dtype;
    if (dtype == SHOAL_STRING || dtype == SHOAL_BOOL) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "cannot add to the %s variable %s",
                          shoal_dtype_name(dtype), variable->name);
    }
    return SHOAL_OK;
}

static void add_assignment(void *, const shoal_part_update *update)
{
    shoal_batch_assign(update->batch, update->part, update->value, true);
}

static void add_addition(void *, const shoal_part_update *update)
{
    shoal_batch_update(update->batch, "AssignAddVariableOp", update->part, update->value);
}

static void add_scatter(void *, const shoal_part_update *update)
{
    shoal_batch_scatter(update->batch, "ResourceScatterAdd", update->part, update->ids,
                        update->value);
}

shoal_code shoal_client_assign(shoal_remote_variable *variable, const shoal_array *value,
                               shoal_error *error)
{
    const shoal_variable_update update = {
        .variable = variable, .value = value, .add_ops = add_assignment};
    return shoal_variable_update_enqueue(&update, error);
}

shoal_code shoal_client_add(shoal_remote_variable *variable, const shoal_array *delta,
                            shoal_error *error)
{
    SHOAL_TRY(check_numeric(variable, error));
    const shoal_variable_update update = {
        .variable = variable, .value = delta, .add_ops = add_addition};
    return shoal_variable_update_enqueue(&update, error);
}

shoal_code shoal_client_scatter_add(shoal_remote_variable *variable, const int64_t *ids,
                                    size_t id_count, const shoal_array *rows, shoal_error *error)
{
    SHOAL_TRY(check_numeric(variable, error));
    const shoal_variable_update update = {.variable = variable,
                                          .selection = {true, ids, id_count},
                                          .value = rows,
                                          .add_ops = add_scatter};
    return shoal_variable_update_enqueue(&update, error);
}
