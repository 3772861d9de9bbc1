/* Which ops of one Shoal client a shard has applied. The client numbers its ops, and sends the
 * unanswered ones again after a failover. An op's number is in the record of its commit, so every
 * copy that has the update knows that it must not repeat it. Thread-safe. */
#ifndef SHOAL_SERVER_COMMIT_OP_HISTORY_H
#define SHOAL_SERVER_COMMIT_OP_HISTORY_H

#include <pthread.h>

#include "server/commit/commit.h"

/* A client awaits one result for each of its threads. */
constexpr size_t SHOAL_SAVED_RESULTS_MAX = 64;
constexpr size_t SHOAL_SAVED_OUTPUTS_MAX = 4;

typedef struct shoal_saved_result {
    uint64_t op_number; /* 0 if the slot is unused. */
    size_t output_count;
    shoal_tensor *outputs[SHOAL_SAVED_OUTPUTS_MAX];
} shoal_saved_result;

typedef struct shoal_op_history {
    shoal_replicable *context;
    pthread_mutex_t mutex;
    atomic_uint_fast64_t last_op_number; /* Of the last op that made a commit. */
    size_t result_count;                 /* Ever saved. */
    shoal_saved_result results[SHOAL_SAVED_RESULTS_MAX];
} shoal_op_history;

void shoal_op_history_init(shoal_op_history *history, shoal_replicable *context);
void shoal_op_history_clear(shoal_op_history *history);

/* Notes the op of `commit` in its origin's history, and appends the commit to the log. The two are
 * atomic with respect to shoal_op_history_copy. */
void shoal_op_history_end_commit(shoal_commit *commit);

/* Sets `outputs` to new references to the results of `op_number`. Returns false if none are saved.
 */
bool shoal_op_history_find_results(shoal_op_history *history, uint64_t op_number,
                                   shoal_tensor **outputs, size_t output_count);

/* See context_changes.h. */
void shoal_op_history_copy(shoal_op_history *history);
[[nodiscard]] shoal_code shoal_op_history_apply(shoal_op_history *history,
                                                const shoal_change *change, shoal_error *error);

#endif
