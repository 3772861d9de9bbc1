/* The tensors in which an embedding table is saved: one for each column, and a SavedTable. */
#ifndef SHOAL_SERVER_CHECKPOINT_TABLE_TENSORS_H
#define SHOAL_SERVER_CHECKPOINT_TABLE_TENSORS_H

#include "base/sharding.h"
#include "server/checkpoint/reader.h"
#include "server/tables/table.h"

/* Follows a table's name in that of its SavedTable. */
#define SHOAL_SAVED_TABLE_SUFFIX "-embedding-table"

/* Returns `name` followed by `suffix`, allocated in `arena`, or nullptr. */
char *shoal_append_suffix(shoal_proto_arena *arena, const char *name, const char *suffix);

/* Returns what follows a table's name in that of a column. The stamps are saved as ages. */
const char *shoal_get_column_suffix(shoal_store_id store, shoal_column_id column);

/* Returns a tensor that describes `row_count` cells of `column` at `data`. It owns nothing, and
 * must not be retained. */
shoal_tensor shoal_describe_column(const Shoal__TableSpec *spec, shoal_column_id column,
                                   size_t row_count, void *data);

/* Reads the keys of `position` from the table whose SavedTable is `saved`, and returns a handle to
 * a new table with them. */
[[nodiscard]] shoal_code shoal_restore_table(const shoal_kernel_env *env,
                                             shoal_checkpoint_reader *reader,
                                             const Shoal__SavedTable *saved,
                                             shoal_shard_position position, shoal_tensor **handle,
                                             shoal_error *error);

#endif
