/* The seeded random ops that one client has used on a replicated server. The position of such an op
 * in its sequence is not replicated. After a failover the op fails, since it would otherwise repeat
 * its numbers. Thread-safe. */
#ifndef SHOAL_SERVER_KERNELS_SEEDED_OPS_H
#define SHOAL_SERVER_KERNELS_SEEDED_OPS_H

#include <pthread.h>

#include "server/commit/commit.h"
#include "server/kernels/kernel.h"

typedef struct shoal_seeded_ops {
    shoal_replicable *context;
    pthread_mutex_t mutex;
    struct shoal_seeded_op *entries;
} shoal_seeded_ops;

void shoal_seeded_ops_init(shoal_seeded_ops *ops, shoal_replicable *context);
void shoal_seeded_ops_clear(shoal_seeded_ops *ops);

/* Notes that `node`, which has a seed, is in use. Fails with SHOAL_DATA_LOSS if an earlier primary
 * had noted it. `ops` may be nullptr. */
[[nodiscard]] shoal_code shoal_seeded_ops_claim(shoal_seeded_ops *ops,
                                                const shoal_kernel_node *node, shoal_error *error);

/* See context_changes.h. */
void shoal_seeded_ops_copy(shoal_seeded_ops *ops);
[[nodiscard]] shoal_code shoal_seeded_ops_apply(shoal_seeded_ops *ops, const shoal_change *change,
                                                shoal_error *error);

#endif
