/* Fork-join parallelism for large loops.
 *
 * There is no thread pool, because only work that takes much longer than starting a thread is
 * split. No thread outlives the call, and each inherits the caller's floating-point mode. */
#ifndef SHOAL_BASE_PARALLEL_H
#define SHOAL_BASE_PARALLEL_H

#include <stddef.h>

constexpr size_t SHOAL_FORK_JOIN_TASKS_MAX = 32;

typedef void shoal_fork_join_task(void *context, size_t task_index);

/* Calls `task` concurrently for each index in [0, task_count), and returns when all calls have
 * returned. `task_count` is at most SHOAL_FORK_JOIN_TASKS_MAX. Task 0 runs on the calling thread,
 * as does any task whose thread cannot be started, so tasks must not wait for each other. */
void shoal_fork_join(size_t task_count, shoal_fork_join_task *task, void *context);

typedef void shoal_range_body(void *context, size_t begin, size_t end);

/* Calls `body` on disjoint ranges that cover [0, count), and returns when all calls have returned.
 * `cost_bytes` is the amount of memory that the whole loop accesses, or the amount that would take
 * equally long. The number of threads depends on `cost_bytes` and on the number of cores that
 * concurrent calls are not using. */
void shoal_parallel_for(size_t count, size_t cost_bytes, shoal_range_body *body, void *context);

#endif
