/* Restores one shard of an embedding table, a saved slice at a time. A slice that holds none of the
 * shard's keys is skipped after its keys have been read. */
#include "server/checkpoint/table_tensors.h"
#include "server/tables/catalog.h"
#include "server/tables/replica.h"

/* No table has so many rows, so that sums and products of row counts cannot overflow. */
constexpr uint64_t SAVED_ROWS_MAX = (uint64_t)1 << 42;

typedef struct store_restore {
    shoal_checkpoint_reader *reader;
    const char *name;
    shoal_table *table;
    shoal_store_id store;
    shoal_row_format format;
    uint64_t total_row_count;
    uint64_t first_row; /* Of the current slice. */
    uint64_t row_count;
    shoal_tensor *columns[SHOAL_COLUMN_END];
} store_restore;

static shoal_code read_column(store_restore *self, shoal_column_id id, shoal_error *error)
{
    shoal_proto_arena arena = {};
    const char *name =
        shoal_append_suffix(&arena, self->name, shoal_get_column_suffix(self->store, id));
    if (name == nullptr) {
        return shoal_fail_memory(error, "a tensor's name");
    }
    shoal_tensor whole =
        shoal_describe_column(&self->table->spec, id, self->total_row_count, nullptr);
    shoal_tensor_slice slice = shoal_tensor_slice_from_rows(&whole.shape, (int64_t)self->first_row,
                                                            (int64_t)self->row_count);
    shoal_code code =
        shoal_checkpoint_reader_read(self->reader, (shoal_string){name, strlen(name)}, whole.dtype,
                                     &whole.shape, &slice, &self->columns[id], error);
    shoal_proto_arena_clear(&arena);
    return code;
}

static bool has_own_key(const store_restore *self)
{
    const Shoal__TableSpec *spec = &self->table->spec;
    for (size_t i = 0; i < self->row_count; i++) {
        if (shoal_get_key_shard(shoal_load_key(self->columns[SHOAL_COLUMN_KEY]->data, i),
                                spec->shard_count) == spec->shard_index) {
            return true;
        }
    }
    return false;
}

static shoal_code restore_slice(store_restore *self, shoal_error *error)
{
    SHOAL_TRY(read_column(self, SHOAL_COLUMN_KEY, error));
    if (!has_own_key(self)) {
        return SHOAL_OK;
    }
    shoal_row_block block = {.format = self->format,
                             .row_count = self->row_count,
                             .columns = {self->columns[SHOAL_COLUMN_KEY]->data}};
    for (shoal_column_id id = SHOAL_COLUMN_KEY + 1; id < SHOAL_COLUMN_END; id++) {
        if (self->format.cell_bytes[id] > 0) {
            SHOAL_TRY(read_column(self, id, error));
            block.columns[id] = self->columns[id]->data;
        }
    }
    shoal_row_block_convert_stamps(&block, 0);

    shoal_table *table = self->table;
    shoal_row_list added[SHOAL_STORE_END] = {};
    pthread_rwlock_wrlock(&table->lock);
    uint32_t first_row = table->stores[self->store].row_count;
    shoal_code code = shoal_table_import(table, self->store, &block, error);
    added[self->store] = (shoal_row_list){
        .first_row = first_row, .length = table->stores[self->store].row_count - first_row};
    shoal_table_commit(table, added, nullptr);
    pthread_rwlock_unlock(&table->lock);
    return code;
}

static shoal_code restore_store(store_restore *self, const uint64_t *lengths, size_t slice_count,
                                shoal_error *error)
{
    self->format = shoal_table_get_format(&self->table->spec, &self->table->state, self->store);
    for (size_t i = 0; i < slice_count; i++) {
        if (lengths[i] > SAVED_ROWS_MAX - self->total_row_count) {
            return shoal_fail(error, SHOAL_DATA_LOSS,
                              "corrupt checkpoint: the table %s has too many rows", self->name);
        }
        self->total_row_count += lengths[i];
    }
    for (size_t i = 0; i < slice_count; self->first_row += lengths[i++]) {
        self->row_count = lengths[i];
        shoal_code code = restore_slice(self, error);
        for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
            shoal_tensor_release(self->columns[id]);
            self->columns[id] = nullptr;
        }
        SHOAL_TRY(code);
    }
    return SHOAL_OK;
}

static shoal_code fill_table(shoal_table *table, shoal_checkpoint_reader *reader,
                             const Shoal__SavedTable *saved, shoal_error *error)
{
    Shoal__TableState state = *saved->state;
    state.update_count = 0;
    pthread_rwlock_wrlock(&table->lock);
    shoal_code code = shoal_table_set_state(table, &state, error);
    shoal_table_commit(table, (shoal_row_list[SHOAL_STORE_END]){}, nullptr);
    pthread_rwlock_unlock(&table->lock);
    SHOAL_TRY(code);

    store_restore rows = {
        .reader = reader, .name = saved->name, .table = table, .store = SHOAL_STORE_ROWS};
    store_restore candidates = rows;
    candidates.store = SHOAL_STORE_CANDIDATES;
    SHOAL_TRY(restore_store(&rows, saved->row_counts, saved->n_row_counts, error));
    return restore_store(&candidates, saved->candidate_counts, saved->n_candidate_counts, error);
}

shoal_code shoal_restore_table(const shoal_kernel_env *env, shoal_checkpoint_reader *reader,
                               const Shoal__SavedTable *saved, shoal_shard_position position,
                               shoal_tensor **handle, shoal_error *error)
{
    Shoal__TableSpec spec = *saved->spec;
    spec.shard_index = position.index;
    spec.shard_count = position.count;
    SHOAL_TRY(shoal_table_spec_check(&spec, error));
    shoal_tensor *created;
    SHOAL_TRY(shoal_catalog_new_table(env, &spec, &created, error));
    shoal_code code = fill_table(shoal_table_from_handle(created), reader, saved, error);
    if (code != SHOAL_OK) {
        shoal_tensor_release(created);
        return code;
    }
    *handle = created;
    return SHOAL_OK;
}
