/* The accounting of backends that obtain one container for each slot: how many containers to
 * request, and how many may fail. No I/O.
 *
 * The driver treats every lost agent as a lost slot, which does not count as a restart. Only the
 * cluster manager knows whether the container itself failed, so the backend enforces the limits. */
#ifndef SHOAL_LAUNCH_BACKENDS_CONTAINER_POOL_H
#define SHOAL_LAUNCH_BACKENDS_CONTAINER_POOL_H

#include "launch/job/job_config.h"

/* A count of failures that is reset by SHOAL_RESTART_RESET_MS without one. Initialize to zero. */
typedef struct shoal_failure_counter {
    uint32_t count;
    uint64_t last_failure_ms;
} shoal_failure_counter;

/* Records a failure at `now_ms`, and returns the count including it. */
[[nodiscard]] uint32_t shoal_failure_counter_add(shoal_failure_counter *counter, uint64_t now_ms);

/* The containers of one role. A job's pools are an array in the order of its roles. */
typedef struct shoal_container_pool {
    const shoal_role_config *role;
    uint32_t missing_count;  /* The driver's latest count of missing slots. */
    uint32_t starting_count; /* Containers whose agents have not joined yet. */
    uint32_t joined_count;
    shoal_failure_counter failures;
    shoal_failure_counter memory_kills;
} shoal_container_pool;

/* Sets the missing slots of the role called `role`. */
void shoal_container_pools_set_missing(shoal_container_pool *pools, size_t pool_count,
                                       const char *role, uint32_t missing_count);

/* Returns how many more containers to request for `pool`. While another role is below its minimum,
 * this one requests only its own minimum, since its optional containers could fill the queue or the
 * quota and starve the other indefinitely. */
uint32_t shoal_container_pools_count_to_request(const shoal_container_pool *pools,
                                                size_t pool_count,
                                                const shoal_container_pool *pool);

/* Each records a container's failure at `now_ms`, and returns whether that fails the job. */
[[nodiscard]] bool shoal_container_pool_record_failure(shoal_container_pool *pool, uint64_t now_ms);
[[nodiscard]] bool shoal_container_pool_record_memory_kill(shoal_container_pool *pool,
                                                           uint64_t now_ms);

#endif
