/* One shard of an embedding table.
 *
 * An admitted key has a row, with its value and optimizer state. A key that is still being counted
 * has a candidate. Either expires once `expire_after` updates have passed since its stamp. From
 * then on it is treated as absent, and it is removed at some later time. So expiry is exact,
 * although removals are gradual and are not replicated. */
#ifndef SHOAL_SERVER_TABLES_TABLE_H
#define SHOAL_SERVER_TABLES_TABLE_H

#include <pthread.h>

#include "rpc/codec/table_spec.h"
#include "server/commit/commit.h"
#include "server/kernels/kernel.h"
#include "server/tables/row_store.h"

#define SHOAL_TABLES_CONTAINER "shoal-tables"

typedef enum shoal_store_id {
    SHOAL_STORE_ROWS,
    SHOAL_STORE_CANDIDATES,
    SHOAL_STORE_END,
} shoal_store_id;

typedef struct shoal_table {
    shoal_resource resource;
    shoal_replicable replicable;
    Shoal__TableSpec spec;
    size_t value_bytes; /* The size of one row's value. */

    pthread_rwlock_t lock; /* Guards the remaining fields. */
    Shoal__TableState state;
    shoal_row_store stores[SHOAL_STORE_END];
    uint32_t sweep_cursors[SHOAL_STORE_END];
} shoal_table;

/* Creates an empty table with one reference. `spec` must be valid. The table is replicated once it
 * has been registered. */
[[nodiscard]] shoal_code shoal_table_new(const Shoal__TableSpec *spec,
                                         const shoal_replicable_ops *ops, shoal_commit_log *log,
                                         shoal_table **out, shoal_error *error);

/* `table` may be nullptr. */
static inline void shoal_table_release(shoal_table *table)
{
    shoal_object_release(table != nullptr ? &table->resource.object : nullptr);
}

/* Returns the table of `handle`, borrowed from it, or nullptr for any other tensor. */
shoal_table *shoal_table_from_handle(const shoal_tensor *handle);

/* Returns the columns that a store has in a table with `spec` and `state`. */
shoal_row_format shoal_table_get_format(const Shoal__TableSpec *spec,
                                        const Shoal__TableState *state, shoal_store_id store);

/* The caller of the remaining functions must hold `table->lock`. */

/* `row` may be SHOAL_NO_ROW. */
static inline bool shoal_table_is_expired(const shoal_table *table, shoal_store_id store,
                                          uint32_t row)
{
    return table->spec.expire_after > 0 && row != SHOAL_NO_ROW &&
           table->state.update_count - (uint64_t)*shoal_row_store_get_int64(
                                           &table->stores[store], SHOAL_COLUMN_STAMP, row) >=
               table->spec.expire_after;
}

/* Adds the optimizer state that `state` has and the table lacks, with its initial values. */
[[nodiscard]] shoal_code shoal_table_add_slots(shoal_table *table, const Shoal__TableState *state,
                                               shoal_error *error);

/* Adds a row or candidate for `key`, which must be absent, with its initial values. Fails if `key`
 * belongs to another shard. */
[[nodiscard]] shoal_code shoal_table_insert(shoal_table *table, shoal_store_id store, int64_t key,
                                            uint32_t *row, shoal_error *error);

/* Removes the row or candidate of `key`, if there is one. */
void shoal_table_remove_key(shoal_table *table, shoal_store_id store, int64_t key);

/* Removes the rows and candidates of `keys` that have expired. `keys` may be unaligned. */
void shoal_table_remove_expired(shoal_table *table, const void *keys, size_t key_count);

/* Checks the next `row_count` rows and candidates, or all if there are fewer, and removes those
 * that have expired. */
void shoal_table_sweep(shoal_table *table, size_t row_count);

/* How many rows to sweep after an update of `key_count` keys, so that removals outpace insertions,
 * including those of gathers. */
static inline size_t shoal_table_get_sweep_length(size_t key_count)
{
    return 4 * key_count + 64;
}

/* Inserts or overwrites the rows or candidates in `block`, which must have the table's format.
 * Skips the keys of other shards. */
[[nodiscard]] shoal_code shoal_table_import(shoal_table *table, shoal_store_id store,
                                            const shoal_row_block *block, shoal_error *error);

#endif
