/* A pool of threads for work that would block an event loop. Threads start on demand. */
#ifndef SHOAL_SERVER_EXECUTOR_THREAD_POOL_H
#define SHOAL_SERVER_EXECUTOR_THREAD_POOL_H

#include "rpc/net/loop.h"

typedef struct shoal_thread_pool shoal_thread_pool;

[[nodiscard]] shoal_code shoal_thread_pool_new(size_t threads_max, shoal_thread_pool **out,
                                               shoal_error *error);

/* Runs the queued tasks, then joins the threads. `pool` may be nullptr. */
void shoal_thread_pool_free(shoal_thread_pool *pool);

/* Starts all remaining threads. pthread_create() blocks while dlopen() is in progress, so a pool
 * thread calls this before loading a library, to keep the event loops from blocking. */
void shoal_thread_pool_start_all(shoal_thread_pool *pool);

/* Queues `task`. Thread-safe. Fails only if the pool has no thread and cannot start one. */
[[nodiscard]] shoal_code shoal_thread_pool_post(shoal_thread_pool *pool, shoal_loop_task *task,
                                                shoal_error *error);

#endif
