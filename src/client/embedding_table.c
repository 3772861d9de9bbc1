#include <shoal/embedding_table.h>

#include <string.h>

#include "base/error.h"
#include "client/array.h"
#include "client/fanout.h"
#include "client/optimizer.h"
#include "client/routing.h"
#include "rpc/codec/table_spec.h"

/* Immutable. Its key is the name and the packed spec. */
struct shoal_embedding_table {
    shoal_client_entry entry;
    shoal_client *client;
    const char *name;
    shoal_embedding_table_options options;
    size_t row_bytes;
};

static shoal_batch_value *add_name(shoal_batch *batch, const char *name)
{
    return shoal_batch_add_string(batch, name, strlen(name));
}

/* Begins `op`, whose only input is `name`, on every shard. */
static shoal_code begin_on_all_shards(shoal_fanout *fanout, shoal_client *client, const char *op,
                                      const char *name, shoal_error *error)
{
    SHOAL_TRY(shoal_fanout_begin(fanout, client, client->shard_count, error));
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_batch *batch = shoal_fanout_add(fanout, &client->shards[i]);
        shoal_batch_run(batch, SHOAL_OP(op, add_name(batch, name)));
    }
    return SHOAL_OK;
}

/* Finding and creating. */

typedef struct table_search {
    shoal_client *client;
    const char *name;
    const shoal_embedding_table_options *options;
    Shoal__TableSpec spec; /* That of the shards that have the table, or else the requested one. */
    uint32_t existing_count;
    bool exists[SHOAL_SHARD_COUNT_MAX];
} table_search;

/* Returns the name of an option that was given and differs from `spec`, or nullptr. */
static const char *find_conflicting_option(const shoal_embedding_table_options *options,
                                           const Shoal__TableSpec *spec)
{
    bool has_initializer =
        options->initializer != SHOAL_INITIALIZER_CONSTANT || options->offset != 0;
    if (has_initializer &&
        ((int32_t)options->initializer != spec->initializer || options->offset != spec->offset ||
         options->scale != spec->scale || options->seed != spec->seed)) {
        return "initializer or seed";
    }
    if (options->dtype != 0 && (int32_t)options->dtype != spec->dtype) {
        return "dtype";
    }
    if (options->admit_after != 0 && options->admit_after != spec->admit_after) {
        return "admit_after";
    }
    return options->expire_after != 0 && options->expire_after != spec->expire_after
               ? "expire_after"
               : nullptr;
}

static shoal_code check_existing(table_search *search, uint32_t shard_index, shoal_blob packed,
                                 shoal_error *error)
{
    const shoal_client *client = search->client;
    Shoal__TableSpec *spec = &search->spec;
    SHOAL_TRY(shoal_table_spec_unpack(packed.data, packed.size_bytes, spec, error));
    if (spec->shard_index != shard_index || spec->shard_count != client->shard_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%s has shard %u of %u of the table %s, not %u of %u: list the same "
                          "servers in the same order",
                          client->shards[shard_index].address, spec->shard_index, spec->shard_count,
                          search->name, shard_index, client->shard_count);
    }
    if (spec->dimension != search->options->dimension) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the table %s exists with the dimension %u, not %u", search->name,
                          spec->dimension, search->options->dimension);
    }
    const char *option = find_conflicting_option(search->options, spec);
    return option == nullptr
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the table %s exists with another %s",
                            search->name, option);
}

/* Asks every shard for the table, and checks those that have it. */
static shoal_code find_table(table_search *search, shoal_error *error)
{
    uint32_t shard_count = search->client->shard_count;
    shoal_fanout fanout;
    shoal_array *specs[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(
        begin_on_all_shards(&fanout, search->client, "ShoalTableDescribe", search->name, error));
    SHOAL_TRY(shoal_fanout_fetch(&fanout, specs));
    shoal_code code = SHOAL_OK;
    search->existing_count = 0;
    for (uint32_t i = 0; i < shard_count; i++) {
        shoal_blob packed = shoal_array_get_string(specs[i]);
        search->exists[i] = packed.size_bytes > 0;
        search->existing_count += search->exists[i];
        if (search->exists[i] && code == SHOAL_OK) {
            code = check_existing(search, i, packed, error);
        }
        shoal_array_free(specs[i]);
    }
    return code;
}

/* Creates the table on those of the first `shard_count` shards that lack it. */
static shoal_code create_missing_shards(table_search *search, uint32_t shard_count, bool *created,
                                        shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, search->client, shard_count, error));
    for (uint32_t i = 0; i < shard_count; i++) {
        if (!search->exists[i]) {
            shoal_batch *batch = shoal_fanout_add(&fanout, &search->client->shards[i]);
            uint8_t *packed = shoal_batch_allocate(batch, 1, SHOAL_TABLE_MESSAGE_BYTES_MAX);
            search->spec.shard_index = i;
            size_t size_bytes =
                packed != nullptr ? shoal__table_spec__pack(&search->spec, packed) : 0;
            shoal_batch_run(batch, SHOAL_OP("ShoalTableCreate", add_name(batch, search->name),
                                            shoal_batch_add_string(batch, packed, size_bytes)));
        }
    }
    bool flags[SHOAL_SHARD_COUNT_MAX] = {};
    SHOAL_TRY(shoal_fanout_fetch_flags(&fanout, flags));
    *created = flags[0];
    return SHOAL_OK;
}

/* The client that creates the first shard decides the spec, which any client copies to the rest. */
static shoal_code find_or_create_table(table_search *search, bool *created, shoal_error *error)
{
    uint32_t shard_count = search->client->shard_count;
    *created = false;
    SHOAL_TRY(find_table(search, error));
    if (search->existing_count == 0) {
        SHOAL_TRY(create_missing_shards(search, 1, created, error));
        SHOAL_TRY(find_table(search, error));
    }
    bool has_completed;
    return search->existing_count < shard_count
               ? create_missing_shards(search, shard_count, &has_completed, error)
               : SHOAL_OK;
}

static shoal_code intern_table(table_search *search, shoal_embedding_table **out,
                               shoal_error *error)
{
    shoal_client *client = search->client;
    const Shoal__TableSpec *spec = &search->spec;
    char key[SHOAL_CLIENT_NAME_BYTES_MAX + 1 + SHOAL_TABLE_MESSAGE_BYTES_MAX];
    char *end = stpcpy(key, search->name) + 1;
    search->spec.shard_index = 0;
    end += shoal__table_spec__pack(spec, (uint8_t *)end);

    bool is_new;
    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_embedding_table *table =
        shoal_client_intern(&client->tables, key, (size_t)(end - key), sizeof *table, &is_new);
    if (table != nullptr && is_new) {
        table->client = client;
        table->name = table->entry.hh.key;
        table->row_bytes = spec->dimension * shoal_dtype_size((shoal_dtype)spec->dtype);
        table->options = (shoal_embedding_table_options){
            .struct_size = sizeof table->options,
            .dimension = spec->dimension,
            .dtype = (shoal_dtype)spec->dtype,
            .initializer = (shoal_initializer_kind)spec->initializer,
            .offset = spec->offset,
            .scale = spec->scale,
            .seed = spec->seed,
            .admit_after = spec->admit_after,
            .expire_after = spec->expire_after,
        };
    }
    shoal_client_unlock(client);
    if (table == nullptr) {
        return shoal_fail_memory(error, "a table");
    }
    *out = table;
    return SHOAL_OK;
}

shoal_code shoal_client_embedding_table(shoal_client *client, const char *name,
                                        const shoal_embedding_table_options *options,
                                        shoal_embedding_table **out, bool *created,
                                        shoal_error *error)
{
    SHOAL_TRY(shoal_client_check_name("table", name, error));
    if (options == nullptr || options->struct_size != sizeof *options) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "options->struct_size is %zu, expected %zu",
                          options != nullptr ? options->struct_size : 0, sizeof *options);
    }
    table_search search = {
        .client = client, .name = name, .options = options, .spec = SHOAL__TABLE_SPEC__INIT};
    search.spec.dtype = (int32_t)(options->dtype != 0 ? options->dtype : SHOAL_FLOAT32);
    search.spec.dimension = options->dimension;
    search.spec.initializer = (int32_t)options->initializer;
    search.spec.offset = options->offset;
    search.spec.scale = options->scale;
    search.spec.seed = options->seed;
    search.spec.admit_after = options->admit_after;
    search.spec.expire_after = options->expire_after;
    search.spec.shard_count = client->shard_count;
    SHOAL_TRY(shoal_table_spec_check(&search.spec, error));
    SHOAL_TRY(shoal_client_require_native(client, "an embedding table", error));

    bool has_created;
    SHOAL_TRY(find_or_create_table(&search, &has_created, error));
    SHOAL_TRY(intern_table(&search, out, error));
    if (created != nullptr) {
        *created = has_created;
    }
    return SHOAL_OK;
}

const char *shoal_embedding_table_name(const shoal_embedding_table *table)
{
    return table->name;
}

const shoal_embedding_table_options *
shoal_embedding_table_get_options(const shoal_embedding_table *table)
{
    return &table->options;
}

/* Reading. */

static shoal_route describe_route(const shoal_embedding_table *table, const int64_t *ids,
                                  size_t id_count, void *rows)
{
    return (shoal_route){.part_count = table->client->shard_count,
                         .row_count = SHOAL_ROUTE_BY_HASH,
                         .row_bytes = table->row_bytes,
                         .ids = ids,
                         .id_count = id_count,
                         .rows = rows};
}

static shoal_code read_parts(const shoal_embedding_table *table, const char *op,
                             const shoal_route *route, shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, table->client, route->part_count, error));
    for (uint32_t i = 0; i < route->part_count; i++) {
        shoal_route_part part = shoal_route_get_part(route, i);
        if (part.id_count > 0) {
            shoal_batch *batch = shoal_fanout_add(&fanout, &table->client->shards[i]);
            shoal_batch_run(batch,
                            SHOAL_OP(op, add_name(batch, table->name),
                                     shoal_batch_add_ids(batch, part.ids, part.id_count),
                                     shoal_batch_add_integer(batch, (int64_t)table->row_bytes)));
            shoal_batch_set_destination(batch, table->options.dtype, part.rows, part.size_bytes);
        }
    }
    shoal_code code = shoal_fanout_call(&fanout);
    shoal_fanout_clear(&fanout);
    return code;
}

static shoal_code read_rows(const shoal_embedding_table *table, const char *op, const int64_t *ids,
                            size_t id_count, void *out, size_t size_bytes, shoal_error *error)
{
    size_t actual_bytes = out != nullptr ? size_bytes : 0;
    if (actual_bytes % table->row_bytes != 0 || actual_bytes / table->row_bytes != id_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%zu rows of the table %s require a buffer of %zu bytes, not %zu",
                          id_count, table->name, id_count * table->row_bytes, actual_bytes);
    }
    shoal_route route = describe_route(table, ids, id_count, out);
    SHOAL_TRY(shoal_route_group(&route, false, error));
    shoal_code code = read_parts(table, op, &route, error);
    if (code == SHOAL_OK) {
        shoal_route_collect_rows(&route);
    }
    shoal_route_clear(&route);
    return code;
}

shoal_code shoal_embedding_table_gather(shoal_embedding_table *table, const int64_t *ids,
                                        size_t id_count, void *out, size_t size_bytes,
                                        shoal_error *error)
{
    return read_rows(table, "ShoalTableGather", ids, id_count, out, size_bytes, error);
}

shoal_code shoal_embedding_table_lookup(shoal_embedding_table *table, const int64_t *ids,
                                        size_t id_count, void *out, size_t size_bytes,
                                        shoal_error *error)
{
    return read_rows(table, "ShoalTableLookup", ids, id_count, out, size_bytes, error);
}

shoal_code shoal_embedding_table_count_rows(shoal_embedding_table *table, uint64_t *row_count,
                                            shoal_error *error)
{
    shoal_fanout fanout;
    shoal_array *counts[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(
        begin_on_all_shards(&fanout, table->client, "ShoalTableCountRows", table->name, error));
    SHOAL_TRY(shoal_fanout_fetch(&fanout, counts));
    *row_count = 0;
    for (uint32_t i = 0; i < table->client->shard_count; i++) {
        *row_count += (uint64_t)shoal_array_get_int64(counts[i]);
        shoal_array_free(counts[i]);
    }
    return SHOAL_OK;
}

/* Updating. */

/* `optimizer` is nullptr unless `op` is a step. */
static shoal_code enqueue_parts(const shoal_embedding_table *table, const char *op,
                                const shoal_optimizer *optimizer, const shoal_route *route,
                                shoal_error *error)
{
    const shoal_optimizer *step = optimizer != nullptr ? optimizer : &(shoal_optimizer){};
    const double values[] = {step->learning_rate, step->epsilon, step->initial_accumulator,
                             step->beta1, step->beta2};
    const shoal_array hyperparameters = {
        .dtype = SHOAL_FLOAT64, .data = values, .size_bytes = sizeof values};
    /* Each shard counts updates for expiry, and steps for Adam. */
    bool includes_all_shards = table->options.expire_after > 0 || step->kind == SHOAL_ADAM;

    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, table->client, route->part_count, error));
    for (uint32_t i = 0; i < route->part_count; i++) {
        shoal_route_part part = shoal_route_get_part(route, i);
        if (part.id_count == 0 && !includes_all_shards) {
            continue;
        }
        shoal_batch *batch = shoal_fanout_add(&fanout, &table->client->shards[i]);
        const shoal_array rows = {
            .dtype = table->options.dtype, .data = part.rows, .size_bytes = part.size_bytes};
        const shoal_shape shape = {2, {(int64_t)part.id_count, table->options.dimension}};
        shoal_batch_value *inputs[5] = {add_name(batch, table->name),
                                        shoal_batch_add_ids(batch, part.ids, part.id_count),
                                        shoal_batch_add_array(batch, &rows, &shape)};
        size_t input_count = 3;
        if (optimizer != nullptr) {
            inputs[input_count++] = shoal_batch_add_integer(batch, optimizer->kind);
            inputs[input_count++] = shoal_batch_add_array(batch, &hyperparameters,
                                                          SHOAL_VECTOR(SHOAL_COUNT_OF(values)));
        }
        shoal_batch_run(
            batch, &(shoal_batch_op){.name = op, .inputs = inputs, .input_count = input_count});
    }
    return shoal_fanout_enqueue(&fanout);
}

static shoal_code update_rows(const shoal_embedding_table *table, const char *op,
                              const shoal_optimizer *optimizer, const int64_t *ids, size_t id_count,
                              const shoal_array *rows, shoal_error *error)
{
    const shoal_shape shape = {2, {(int64_t)id_count, table->options.dimension}};
    SHOAL_TRY(
        shoal_array_check_update(rows, table->options.dtype, &shape, "table", table->name, error));
    shoal_route route = describe_route(table, ids, id_count, (void *)rows->data);
    SHOAL_TRY(shoal_route_group(&route, true, error));
    shoal_code code = enqueue_parts(table, op, optimizer, &route, error);
    shoal_route_clear(&route);
    return code;
}

shoal_code shoal_embedding_table_assign(shoal_embedding_table *table, const int64_t *ids,
                                        size_t id_count, const shoal_array *rows,
                                        shoal_error *error)
{
    return update_rows(table, "ShoalTableAssign", nullptr, ids, id_count, rows, error);
}

shoal_code shoal_embedding_table_scatter_add(shoal_embedding_table *table, const int64_t *ids,
                                             size_t id_count, const shoal_array *rows,
                                             shoal_error *error)
{
    return update_rows(table, "ShoalTableScatterAdd", nullptr, ids, id_count, rows, error);
}

shoal_code shoal_embedding_table_step(shoal_embedding_table *table,
                                      const shoal_optimizer *optimizer, const int64_t *ids,
                                      size_t id_count, const shoal_array *gradient,
                                      shoal_error *error)
{
    SHOAL_TRY(shoal_optimizer_check(optimizer, error));
    return update_rows(table, "ShoalTableStep", optimizer, ids, id_count, gradient, error);
}
