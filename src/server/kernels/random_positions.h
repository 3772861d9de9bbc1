/* The positions of one client's seeded random ops in their sequences.
 *
 * In TensorFlow, one kernel serves all runs of an eager op in a context, and all runs of a node in
 * a session, whatever else they fetch. Shoal creates a kernel for each eager run and for each
 * registered graph, so those kernels share their position through this table. An entry is never
 * evicted, since that would restart its sequence. */
#ifndef SHOAL_SERVER_KERNELS_RANDOM_POSITIONS_H
#define SHOAL_SERVER_KERNELS_RANDOM_POSITIONS_H

#include <pthread.h>

#include "server/kernels/kernel.h"

/* Thread-safe. */
typedef struct shoal_random_positions {
    pthread_mutex_t mutex;
    struct shoal_random_position *entries;
} shoal_random_positions;

void shoal_random_positions_init(shoal_random_positions *positions);
void shoal_random_positions_clear(shoal_random_positions *positions);

/* Sets `*out` to the count of consumed Philox blocks for the op, seeds and dtype of `kernel` and
 * for `node_name`, which may be nullptr. It starts at 0, and is valid until `positions` is cleared.
 * Fails with SHOAL_RESOURCE_EXHAUSTED at the pool's limit. */
[[nodiscard]] shoal_code
shoal_random_positions_find(shoal_random_positions *positions, const shoal_kernel *kernel,
                            const char *node_name, atomic_uint_fast64_t **out, shoal_error *error);

#endif
