/* Keyed rows, stored by column. The rows are numbered without gaps: removing one moves the last row
 * to its number. A value shares the cell of its key, so that a lookup reaches both with one TLB
 * miss. Not thread-safe, except for concurrent reads. */
#ifndef SHOAL_SERVER_TABLES_ROW_STORE_H
#define SHOAL_SERVER_TABLES_ROW_STORE_H

#include "server/tables/key_index.h"
#include "server/tables/row_block.h"

/* How many rows ahead a loop over scattered rows prefetches. */
constexpr size_t SHOAL_ROW_PREFETCH_DISTANCE = 12;

typedef struct shoal_row_store {
    uint32_t row_count;
    shoal_column columns[SHOAL_COLUMN_END]; /* An absent one is zeroed, as is that of the values. */
    struct shoal_row_snapshot *snapshots;   /* A list of those in progress. */
    shoal_key_index index;
} shoal_row_store;

/* `store` must be zeroed, and must not move afterwards. It has only keys and values. */
void shoal_row_store_init(shoal_row_store *store, size_t value_bytes);
void shoal_row_store_clear(shoal_row_store *store);

/* Adds a column with uninitialized cells, unless it exists. */
[[nodiscard]] shoal_code shoal_row_store_add_column(shoal_row_store *store, shoal_column_id id,
                                                    size_t cell_bytes, shoal_error *error);

static inline void *shoal_row_store_get(const shoal_row_store *store, shoal_column_id id,
                                        uint32_t row)
{
    return id == SHOAL_COLUMN_VALUE
               ? shoal_column_get_int64(&store->columns[SHOAL_COLUMN_KEY], row) + 1
               : shoal_column_get(&store->columns[id], row);
}

static inline int64_t *shoal_row_store_get_int64(const shoal_row_store *store, shoal_column_id id,
                                                 uint32_t row)
{
    return shoal_column_get_int64(&store->columns[id], row);
}

/* Prefetches the cells of `row`. `row` may be SHOAL_NO_ROW. */
static inline void shoal_row_store_prefetch(const shoal_row_store *store, uint32_t row)
{
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END && row != SHOAL_NO_ROW; id++) {
        if (store->columns[id].cell_bytes > 0) {
            shoal_column_prefetch(&store->columns[id], row);
        }
    }
}

/* Adds a row for `key`, which must be absent. Its other cells are uninitialized. */
[[nodiscard]] shoal_code shoal_row_store_append(shoal_row_store *store, int64_t key, uint32_t *row,
                                                shoal_error *error);

/* Must precede each change to the cells of an existing row. */
void shoal_row_store_prepare_write(shoal_row_store *store, uint32_t row);

void shoal_row_store_remove(shoal_row_store *store, uint32_t row);

/* Removes the rows from `row_count` on. */
void shoal_row_store_truncate(shoal_row_store *store, uint32_t row_count);

/* Appends a copy of `row` to `block`, which must have room, and only columns that `store` has. */
void shoal_row_store_export(const shoal_row_store *store, uint32_t row, shoal_row_block *block);

/* Overwrites the cells of `row` with those at `index` in `block`. */
void shoal_row_store_import(shoal_row_store *store, uint32_t row, const shoal_row_block *block,
                            size_t index);

/* A snapshot yields the rows that a store had at one moment, in any order, while the store changes.
 * It copies a row when the row is first written, and otherwise when it is its turn. So it needs
 * memory only for rows that are written faster than they are consumed.
 *
 * Its functions count as writes to the store. */
typedef struct shoal_row_snapshot shoal_row_snapshot;

/* Its blocks have the columns in `format`, and `block_length` rows except for the last. */
[[nodiscard]] shoal_code shoal_row_snapshot_begin(shoal_row_store *store,
                                                  const shoal_row_format *format,
                                                  size_t block_length, shoal_row_snapshot **out,
                                                  shoal_error *error);

/* Copies `row` into `snapshot` and those after it in the list, unless they have it already. */
void shoal_row_snapshot_preserve(shoal_row_snapshot *snapshot, uint32_t row);

/* Copies up to `row_count_max` rows. Returns whether the next block is complete. */
bool shoal_row_snapshot_advance(shoal_row_snapshot *snapshot, size_t row_count_max);

/* Returns the next block once it is complete. It is valid until the next call, and is empty after
 * the last. Fails if a row could not be copied. */
[[nodiscard]] shoal_code shoal_row_snapshot_take(shoal_row_snapshot *snapshot, shoal_row_block *out,
                                                 shoal_error *error);

/* `snapshot` may be nullptr. */
void shoal_row_snapshot_end(shoal_row_snapshot *snapshot);

#endif
