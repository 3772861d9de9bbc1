#include "server/tables/row_store.h"

void shoal_row_store_init(shoal_row_store *store, size_t value_bytes)
{
    store->columns[SHOAL_COLUMN_KEY] =
        shoal_column_create(sizeof(int64_t) + shoal_round_up(value_bytes, sizeof(int64_t)));
    store->index.keys = &store->columns[SHOAL_COLUMN_KEY];
}

void shoal_row_store_clear(shoal_row_store *store)
{
    shoal_key_index_clear(&store->index);
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        shoal_column_clear(&store->columns[id]);
    }
}

shoal_code shoal_row_store_add_column(shoal_row_store *store, shoal_column_id id, size_t cell_bytes,
                                      shoal_error *error)
{
    shoal_column *column = &store->columns[id];
    if (column->cell_bytes > 0) {
        return SHOAL_OK;
    }
    *column = shoal_column_create(cell_bytes);
    shoal_code code = shoal_column_reserve(column, store->row_count, error);
    if (code != SHOAL_OK) {
        shoal_column_clear(column);
    }
    return code;
}

shoal_code shoal_row_store_append(shoal_row_store *store, int64_t key, uint32_t *row,
                                  shoal_error *error)
{
    if (store->row_count == SHOAL_NO_ROW) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "a shard of a table exceeds the limit of %u rows", SHOAL_NO_ROW);
    }
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        shoal_column *column = &store->columns[id];
        if (column->cell_bytes > 0 && column->capacity == store->row_count) {
            SHOAL_TRY(shoal_column_reserve(column, (size_t)store->row_count + 1, error));
        }
    }
    SHOAL_TRY(shoal_key_index_insert(&store->index, key, store->row_count, error));
    *row = store->row_count++;
    *shoal_row_store_get_int64(store, SHOAL_COLUMN_KEY, *row) = key;
    return SHOAL_OK;
}

void shoal_row_store_prepare_write(shoal_row_store *store, uint32_t row)
{
    if (store->snapshots != nullptr) {
        shoal_row_snapshot_preserve(store->snapshots, row);
    }
}

void shoal_row_store_remove(shoal_row_store *store, uint32_t row)
{
    uint32_t last = store->row_count - 1;
    shoal_row_store_prepare_write(store, row);
    shoal_row_store_prepare_write(store, last);
    shoal_key_index_remove(&store->index, *shoal_row_store_get_int64(store, SHOAL_COLUMN_KEY, row));
    if (row != last) {
        shoal_key_index_move(&store->index,
                             *shoal_row_store_get_int64(store, SHOAL_COLUMN_KEY, last), row);
    }
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        shoal_column *column = &store->columns[id];
        if (column->cell_bytes > 0) {
            memmove(shoal_column_get(column, row), shoal_column_get(column, last),
                    column->cell_bytes);
            shoal_column_shrink(column, last);
        }
    }
    store->row_count = last;
}

void shoal_row_store_truncate(shoal_row_store *store, uint32_t row_count)
{
    while (store->row_count > row_count) {
        shoal_row_store_remove(store, store->row_count - 1);
    }
}

void shoal_row_store_export(const shoal_row_store *store, uint32_t row, shoal_row_block *block)
{
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        size_t cell_bytes = block->format.cell_bytes[id];
        if (cell_bytes > 0) {
            memcpy(block->columns[id] + block->row_count * cell_bytes,
                   shoal_row_store_get(store, id, row), cell_bytes);
        }
    }
    block->row_count++;
}

void shoal_row_store_import(shoal_row_store *store, uint32_t row, const shoal_row_block *block,
                            size_t index)
{
    shoal_row_store_prepare_write(store, row);
    for (shoal_column_id id = SHOAL_COLUMN_KEY + 1; id < SHOAL_COLUMN_END; id++) {
        size_t cell_bytes = block->format.cell_bytes[id];
        if (cell_bytes > 0) {
            memcpy(shoal_row_store_get(store, id, row), block->columns[id] + index * cell_bytes,
                   cell_bytes);
        }
    }
}
