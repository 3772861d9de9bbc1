/* Reads and updates of a table's rows. Each takes the table's lock, and is atomic. Keys and rows
 * may be unaligned. */
#ifndef SHOAL_SERVER_TABLES_ACCESS_H
#define SHOAL_SERVER_TABLES_ACCESS_H

#include <shoal/client.h>

#include "server/tables/table.h"

/* Copies the values of `keys` to `out`, or their initial values if they have no row. If `inserts`,
 * also gives them rows. */
[[nodiscard]] shoal_code shoal_table_gather(shoal_table *table, const void *keys, size_t key_count,
                                            bool inserts, void *out,
                                            const shoal_commit_origin *origin, shoal_error *error);

typedef enum shoal_table_update_kind {
    SHOAL_TABLE_ASSIGN,
    SHOAL_TABLE_ADD,
    SHOAL_TABLE_STEP,
} shoal_table_update_kind;

typedef struct shoal_table_update {
    shoal_table_update_kind kind;
    const void *keys;
    size_t key_count; /* Less than 2^31. */
    const char *rows; /* One for each key. */
    shoal_optimizer optimizer;
    const shoal_commit_origin *origin;
} shoal_table_update;

/* A failure changes no row. */
[[nodiscard]] shoal_code
shoal_table_apply_update(shoal_table *table, const shoal_table_update *update, shoal_error *error);

#endif
