#include "server/tables/table.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/sharding.h"
#include "server/tables/initializer.h"

/* The keys whose lookups overlap in an import. */
constexpr size_t IMPORT_GROUP_LENGTH = 256;

static void destroy_table(shoal_object *object)
{
    shoal_table *table = SHOAL_CONTAINER_OF(object, shoal_table, resource.object);
    shoal_replicable_unregister(&table->replicable);
    for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
        shoal_row_store_clear(&table->stores[store]);
    }
    pthread_rwlock_destroy(&table->lock);
    shoal_pool_free(table, sizeof *table);
}

shoal_row_format shoal_table_get_format(const Shoal__TableSpec *spec,
                                        const Shoal__TableState *state, shoal_store_id store)
{
    size_t value_bytes = store == SHOAL_STORE_ROWS
                             ? spec->dimension * shoal_dtype_size((shoal_dtype)spec->dtype)
                             : 0;
    return (shoal_row_format){{
        [SHOAL_COLUMN_KEY] = sizeof(int64_t),
        [SHOAL_COLUMN_STAMP] = spec->expire_after > 0 ? sizeof(int64_t) : 0,
        [SHOAL_COLUMN_COUNT] = store == SHOAL_STORE_CANDIDATES ? sizeof(int64_t) : 0,
        [SHOAL_COLUMN_VALUE] = value_bytes,
        [SHOAL_COLUMN_ACCUMULATOR] = state->has_adagrad ? value_bytes : 0,
        [SHOAL_COLUMN_FIRST_MOMENT] = state->has_adam ? value_bytes : 0,
        [SHOAL_COLUMN_SECOND_MOMENT] = state->has_adam ? value_bytes : 0,
    }};
}

shoal_code shoal_table_new(const Shoal__TableSpec *spec, const shoal_replicable_ops *ops,
                           shoal_commit_log *log, shoal_table **out, shoal_error *error)
{
    shoal_table *table = shoal_pool_alloc(sizeof *table, error);
    if (table == nullptr) {
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    *table = (shoal_table){
        .resource = {.object = {.reference_count = 1, .destroy = destroy_table},
                     .device = "",
                     .container = SHOAL_TABLES_CONTAINER,
                     .name = "embedding table"},
        .spec = *spec,
        .value_bytes = spec->dimension * shoal_dtype_size((shoal_dtype)spec->dtype),
        /* Prefers writers, so that continuous gathers cannot starve an update. */
        .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
        .state = SHOAL__TABLE_STATE__INIT,
    };
    table->spec.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&shoal__table_spec__descriptor);
    shoal_replicable_init(&table->replicable, ops, &table->resource.object, log);
    for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
        shoal_row_format format = shoal_table_get_format(spec, &table->state, store);
        shoal_row_store_init(&table->stores[store], format.cell_bytes[SHOAL_COLUMN_VALUE]);
        for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
            if (id != SHOAL_COLUMN_VALUE && format.cell_bytes[id] > 0) {
                /* Cannot fail, since there are no rows. */
                (void)shoal_row_store_add_column(&table->stores[store], id, format.cell_bytes[id],
                                                 nullptr);
            }
        }
    }
    *out = table;
    return SHOAL_OK;
}

shoal_table *shoal_table_from_handle(const shoal_tensor *handle)
{
    shoal_resource *resource = shoal_tensor_get_resource(handle);
    return resource != nullptr && resource->object.destroy == destroy_table
               ? SHOAL_CONTAINER_OF(resource, shoal_table, resource)
               : nullptr;
}

static void fill_cell(shoal_table *table, shoal_column_id id, uint32_t row, double value)
{
    shoal_fill_elements(shoal_row_store_get(&table->stores[SHOAL_STORE_ROWS], id, row),
                        (shoal_dtype)table->spec.dtype, table->spec.dimension, value);
}

static shoal_code add_slot_column(shoal_table *table, shoal_column_id id, double value,
                                  shoal_error *error)
{
    shoal_row_store *rows = &table->stores[SHOAL_STORE_ROWS];
    SHOAL_TRY(shoal_row_store_add_column(rows, id, table->value_bytes, error));
    for (uint32_t row = 0; row < rows->row_count; row++) {
        fill_cell(table, id, row, value);
    }
    return SHOAL_OK;
}

shoal_code shoal_table_add_slots(shoal_table *table, const Shoal__TableState *state,
                                 shoal_error *error)
{
    if (state->has_adagrad && !table->state.has_adagrad) {
        SHOAL_TRY(
            add_slot_column(table, SHOAL_COLUMN_ACCUMULATOR, state->initial_accumulator, error));
        table->state.has_adagrad = true;
        table->state.initial_accumulator = state->initial_accumulator;
    }
    if (state->has_adam && !table->state.has_adam) {
        SHOAL_TRY(add_slot_column(table, SHOAL_COLUMN_FIRST_MOMENT, 0, error));
        SHOAL_TRY(add_slot_column(table, SHOAL_COLUMN_SECOND_MOMENT, 0, error));
        table->state.has_adam = true;
    }
    return SHOAL_OK;
}

static bool owns_key(const shoal_table *table, int64_t key)
{
    return shoal_get_key_shard(key, table->spec.shard_count) == table->spec.shard_index;
}

shoal_code shoal_table_insert(shoal_table *table, shoal_store_id store, int64_t key, uint32_t *row,
                              shoal_error *error)
{
    if (!owns_key(table, key)) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "the key %" PRId64 " does not belong to shard %u of %u: the table was "
                          "restored through another list of servers",
                          key, table->spec.shard_index, table->spec.shard_count);
    }
    shoal_row_store *target = &table->stores[store];
    SHOAL_TRY(shoal_row_store_append(target, key, row, error));
    if (table->spec.expire_after > 0) {
        *shoal_row_store_get_int64(target, SHOAL_COLUMN_STAMP, *row) =
            (int64_t)table->state.update_count;
    }
    if (store == SHOAL_STORE_CANDIDATES) {
        *shoal_row_store_get_int64(target, SHOAL_COLUMN_COUNT, *row) = 0;
        return SHOAL_OK;
    }
    shoal_initialize_row(&table->spec, key, shoal_row_store_get(target, SHOAL_COLUMN_VALUE, *row));
    if (table->state.has_adagrad) {
        fill_cell(table, SHOAL_COLUMN_ACCUMULATOR, *row, table->state.initial_accumulator);
    }
    if (table->state.has_adam) {
        fill_cell(table, SHOAL_COLUMN_FIRST_MOMENT, *row, 0);
        fill_cell(table, SHOAL_COLUMN_SECOND_MOMENT, *row, 0);
    }
    return SHOAL_OK;
}

void shoal_table_remove_key(shoal_table *table, shoal_store_id store, int64_t key)
{
    shoal_row_store *target = &table->stores[store];
    uint32_t row = target->row_count > 0 ? shoal_key_index_find(&target->index, key) : SHOAL_NO_ROW;
    if (row != SHOAL_NO_ROW) {
        shoal_row_store_remove(target, row);
    }
}

void shoal_table_remove_expired(shoal_table *table, const void *keys, size_t key_count)
{
    for (shoal_store_id store = 0; store < SHOAL_STORE_END && table->spec.expire_after > 0;
         store++) {
        shoal_row_store *target = &table->stores[store];
        for (size_t i = 0; i < key_count && target->row_count > 0; i++) {
            uint32_t row = shoal_key_index_find(&target->index, shoal_load_key(keys, i));
            if (shoal_table_is_expired(table, store, row)) {
                shoal_row_store_remove(target, row);
            }
        }
    }
}

void shoal_table_sweep(shoal_table *table, size_t row_count)
{
    for (shoal_store_id store = 0; store < SHOAL_STORE_END && table->spec.expire_after > 0;
         store++) {
        shoal_row_store *target = &table->stores[store];
        uint32_t *cursor = &table->sweep_cursors[store];
        if (row_count >= target->row_count) {
            *cursor = 0;
        }
        /* Descends, so that a removal moves only a row that has been checked. */
        for (size_t remaining = shoal_min(row_count, target->row_count); remaining > 0;
             remaining--) {
            *cursor =
                (*cursor == 0 || *cursor > target->row_count ? target->row_count : *cursor) - 1;
            if (shoal_table_is_expired(table, store, *cursor)) {
                shoal_row_store_remove(target, *cursor);
            }
        }
    }
}

static shoal_code import_row(shoal_table *table, shoal_store_id store, const shoal_row_block *block,
                             size_t index, uint32_t row, shoal_error *error)
{
    shoal_row_store *target = &table->stores[store];
    int64_t key = shoal_load_key(block->columns[SHOAL_COLUMN_KEY], index);
    if (row == SHOAL_NO_ROW) { /* An earlier row of the block may have had the same key. */
        row = shoal_key_index_find(&target->index, key);
    }
    if (row == SHOAL_NO_ROW) {
        if (!owns_key(table, key)) {
            return SHOAL_OK;
        }
        SHOAL_TRY(shoal_row_store_append(target, key, &row, error));
    }
    shoal_row_store_import(target, row, block, index);
    if (store == SHOAL_STORE_ROWS) {
        shoal_table_remove_key(table, SHOAL_STORE_CANDIDATES, key);
    }
    return SHOAL_OK;
}

shoal_code shoal_table_import(shoal_table *table, shoal_store_id store,
                              const shoal_row_block *block, shoal_error *error)
{
    const shoal_row_store *target = &table->stores[store];
    for (size_t start = 0; start < block->row_count; start += IMPORT_GROUP_LENGTH) {
        uint32_t rows[IMPORT_GROUP_LENGTH];
        size_t length = shoal_min(IMPORT_GROUP_LENGTH, block->row_count - start);
        shoal_key_index_find_all(&target->index,
                                 block->columns[SHOAL_COLUMN_KEY] + start * sizeof(int64_t), length,
                                 rows);
        for (size_t i = 0; i < length; i++) {
            if (i + SHOAL_ROW_PREFETCH_DISTANCE < length) {
                shoal_row_store_prefetch(target, rows[i + SHOAL_ROW_PREFETCH_DISTANCE]);
            }
            SHOAL_TRY(import_row(table, store, block, start + i, rows[i], error));
        }
    }
    return SHOAL_OK;
}
