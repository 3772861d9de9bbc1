#include "server/tables/access.h"
#include "server/tables/initializer.h"
#include "server/tables/replica.h"

/* The keys that are looked up before their rows are copied. */
constexpr size_t GROUP_LENGTH = 512;

typedef enum missing_key_action {
    USE_INITIAL_VALUE,
    STOP,
    INSERT,
} missing_key_action;

typedef struct gather_state {
    shoal_table *table;
    const char *keys;
    size_t key_count;
    char *out;
    shoal_error *error;
} gather_state;

/* Returns SHOAL_NOT_FOUND if it stops at a missing key. */
static shoal_code copy_group(const gather_state *gather, size_t start, missing_key_action action)
{
    shoal_table *table = gather->table;
    const shoal_row_store *store = &table->stores[SHOAL_STORE_ROWS];
    size_t length = shoal_min(GROUP_LENGTH, gather->key_count - start);
    uint32_t rows[GROUP_LENGTH];
    shoal_key_index_find_all(&store->index, gather->keys + start * sizeof(int64_t), length, rows);
    for (size_t i = 0; i < length; i++) {
        char *out = gather->out + (start + i) * table->value_bytes;
        if (rows[i] == SHOAL_NO_ROW || shoal_table_is_expired(table, SHOAL_STORE_ROWS, rows[i])) {
            int64_t key = shoal_load_key(gather->keys, start + i);
            if (action == STOP) {
                return SHOAL_NOT_FOUND;
            }
            if (action == USE_INITIAL_VALUE) {
                shoal_initialize_row(&table->spec, key, out);
                continue;
            }
            rows[i] = shoal_key_index_find(&store->index, key); /* The key may be repeated. */
            if (rows[i] == SHOAL_NO_ROW) {
                SHOAL_TRY(
                    shoal_table_insert(table, SHOAL_STORE_ROWS, key, &rows[i], gather->error));
            }
        }
        memcpy(out, shoal_row_store_get(store, SHOAL_COLUMN_VALUE, rows[i]), table->value_bytes);
    }
    return SHOAL_OK;
}

static shoal_code copy_rows(const gather_state *gather, missing_key_action action)
{
    for (size_t start = 0; start < gather->key_count; start += GROUP_LENGTH) {
        SHOAL_TRY(copy_group(gather, start, action));
    }
    return SHOAL_OK;
}

static shoal_code insert_and_copy_rows(const gather_state *gather,
                                       const shoal_commit_origin *origin)
{
    shoal_table *table = gather->table;
    shoal_row_store *store = &table->stores[SHOAL_STORE_ROWS];
    shoal_table_remove_expired(table, gather->keys, gather->key_count);
    uint32_t first_new_row = store->row_count;
    shoal_code code = copy_rows(gather, INSERT);
    if (code != SHOAL_OK) {
        shoal_row_store_truncate(store, first_new_row);
        return code;
    }
    const shoal_row_list changed[SHOAL_STORE_END] = {
        [SHOAL_STORE_ROWS] = {.first_row = first_new_row,
                              .length = store->row_count - first_new_row}};
    shoal_table_commit(table, changed, origin);
    return SHOAL_OK;
}

shoal_code shoal_table_gather(shoal_table *table, const void *keys, size_t key_count, bool inserts,
                              void *out, const shoal_commit_origin *origin, shoal_error *error)
{
    const gather_state gather = {table, keys, key_count, out, error};
    pthread_rwlock_rdlock(&table->lock);
    shoal_code code = copy_rows(&gather, inserts ? STOP : USE_INITIAL_VALUE);
    pthread_rwlock_unlock(&table->lock);
    if (code == SHOAL_NOT_FOUND) {
        pthread_rwlock_wrlock(&table->lock);
        code = insert_and_copy_rows(&gather, origin);
        pthread_rwlock_unlock(&table->lock);
    }
    return code;
}
