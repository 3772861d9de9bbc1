/* A client's tensors on this task, keyed by op id and output number. Thread-safe. */
#ifndef SHOAL_SERVER_NATIVE_HANDLE_TABLE_H
#define SHOAL_SERVER_NATIVE_HANDLE_TABLE_H

#include <pthread.h>

#include "server/commit/commit.h"

typedef struct shoal_handle_table {
    shoal_replicable *context;
    bool replicates_values;
    pthread_mutex_t mutex;
    struct shoal_handle_entry *by_key;
} shoal_handle_table;

/* Resource handles are replicated as part of `context`, and other tensors if `replicates_values`.
 */
void shoal_handle_table_init(shoal_handle_table *table, shoal_replicable *context,
                             bool replicates_values);
void shoal_handle_table_clear(shoal_handle_table *table);

/* Stores `tensor`, replacing any tensor with the same key. Takes ownership, on failure too. */
[[nodiscard]] shoal_code shoal_handle_table_put(shoal_handle_table *table, int64_t op_id,
                                                int32_t output, shoal_tensor *tensor,
                                                shoal_error *error);

/* `*out` is a new reference. */
[[nodiscard]] shoal_code shoal_handle_table_get(shoal_handle_table *table, int64_t op_id,
                                                int32_t output, shoal_tensor **out,
                                                shoal_error *error);

[[nodiscard]] shoal_code shoal_handle_table_remove(shoal_handle_table *table, int64_t op_id,
                                                   int32_t output, shoal_error *error);

/* See commit/context_changes.h. */
void shoal_handle_table_copy(shoal_handle_table *table);
[[nodiscard]] shoal_code shoal_handle_table_apply(shoal_handle_table *table,
                                                  const shoal_change *change, shoal_error *error);

#endif
