/* The replication of embedding tables. Each change holds the table's state, and the new contents of
 * some rows and candidates. */
#ifndef SHOAL_SERVER_TABLES_REPLICA_H
#define SHOAL_SERVER_TABLES_REPLICA_H

#include "server/tables/table.h"

extern const shoal_replicable_ops shoal_embedding_table_ops;

/* Creates an empty table, here and on the backups. `spec` must be valid. */
[[nodiscard]] shoal_code shoal_table_new_replicated(const shoal_kernel_env *env,
                                                    const Shoal__TableSpec *spec, shoal_table **out,
                                                    shoal_error *error);

/* Row numbers of one store: those in `rows` other than SHOAL_NO_ROW or, if `rows` is nullptr, those
 * from `first_row` on. */
typedef struct shoal_row_list {
    const uint32_t *rows;
    uint32_t first_row;
    size_t length;
} shoal_row_list;

/* Commits the state of `table`, and the rows and candidates in `changed`. The caller holds the
 * write lock. `origin` may be nullptr. */
void shoal_table_commit(shoal_table *table, const shoal_row_list changed[SHOAL_STORE_END],
                        const shoal_commit_origin *origin);

/* Adopts the counters of `state`, and the optimizer state that the table lacks. The caller holds
 * the write lock. */
[[nodiscard]] shoal_code shoal_table_set_state(shoal_table *table, const Shoal__TableState *state,
                                               shoal_error *error);

#endif
