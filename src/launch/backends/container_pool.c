#include "launch/backends/container_pool.h"

#include <string.h>

#include "driver/job/restart.h"

/* Container failures tolerated per role in addition to those that its restart limit allows. */
constexpr uint32_t EXTRA_FAILURES_MAX = 2;

uint32_t shoal_failure_counter_add(shoal_failure_counter *counter, uint64_t now_ms)
{
    if (now_ms - counter->last_failure_ms >= SHOAL_RESTART_RESET_MS) {
        counter->count = 0;
    }
    counter->last_failure_ms = now_ms;
    return ++counter->count;
}

void shoal_container_pools_set_missing(shoal_container_pool *pools, size_t pool_count,
                                       const char *role, uint32_t missing_count)
{
    for (size_t i = 0; i < pool_count; i++) {
        if (strcmp(pools[i].role->name, role) == 0) {
            pools[i].missing_count = missing_count;
        }
    }
}

/* Returns the number of missing slots for which no container is starting. */
static uint32_t count_unallocated(const shoal_container_pool *pool)
{
    return (uint32_t)shoal_saturating_subtract(pool->missing_count, pool->starting_count);
}

/* Returns how many of the unallocated containers the role needs to reach its minimum size. */
static uint32_t count_required(const shoal_container_pool *pool)
{
    uint32_t allocated_count = pool->starting_count + pool->joined_count;
    return (uint32_t)shoal_min(shoal_saturating_subtract(pool->role->min_count, allocated_count),
                               count_unallocated(pool));
}

uint32_t shoal_container_pools_count_to_request(const shoal_container_pool *pools,
                                                size_t pool_count, const shoal_container_pool *pool)
{
    for (size_t i = 0; i < pool_count; i++) {
        if (&pools[i] != pool && count_required(&pools[i]) > 0) {
            return count_required(pool);
        }
    }
    return count_unallocated(pool);
}

bool shoal_container_pool_record_failure(shoal_container_pool *pool, uint64_t now_ms)
{
    uint64_t attempt_count =
        shoal_role_config_count_tasks(pool->role) * ((uint64_t)pool->role->restarts + 1);
    return shoal_failure_counter_add(&pool->failures, now_ms) > attempt_count + EXTRA_FAILURES_MAX;
}

bool shoal_container_pool_record_memory_kill(shoal_container_pool *pool, uint64_t now_ms)
{
    return shoal_failure_counter_add(&pool->memory_kills, now_ms) > pool->role->restarts;
}
