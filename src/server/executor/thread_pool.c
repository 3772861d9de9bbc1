#include "server/executor/thread_pool.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"

struct shoal_thread_pool {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    shoal_loop_task *first;
    shoal_loop_task **end;
    size_t queued_count;
    size_t idle_count;
    bool is_stopping;

    size_t threads_max;
    size_t thread_count;
    pthread_t threads[];
};

shoal_code shoal_thread_pool_new(size_t threads_max, shoal_thread_pool **out, shoal_error *error)
{
    shoal_thread_pool *pool = calloc(1, sizeof *pool + threads_max * sizeof pool->threads[0]);
    if (pool == nullptr) {
        return shoal_fail_memory(error, "worker threads");
    }
    pthread_mutex_init(&pool->mutex, nullptr);
    pthread_cond_init(&pool->changed, nullptr);
    pool->end = &pool->first;
    pool->threads_max = threads_max;
    *out = pool;
    return SHOAL_OK;
}

void shoal_thread_pool_free(shoal_thread_pool *pool)
{
    if (pool == nullptr) {
        return;
    }
    pthread_mutex_lock(&pool->mutex);
    pool->is_stopping = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->mutex);
    for (size_t i = 0; i < pool->thread_count; i++) {
        pthread_join(pool->threads[i], nullptr);
    }
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

/* Blocks until a task is queued. Returns nullptr if the pool is stopping and the queue is empty. */
static shoal_loop_task *wait_for_task(shoal_thread_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    pool->idle_count++;
    while (pool->first == nullptr && !pool->is_stopping) {
        pthread_cond_wait(&pool->changed, &pool->mutex);
    }
    pool->idle_count--;
    shoal_loop_task *task = pool->first;
    if (task != nullptr) {
        pool->first = task->next;
        if (--pool->queued_count == 0) {
            pool->end = &pool->first;
        }
    }
    pthread_mutex_unlock(&pool->mutex);
    return task;
}

static void *run_worker(void *pool)
{
    for (shoal_loop_task *task = wait_for_task(pool); task != nullptr; task = wait_for_task(pool)) {
        task->run(task);
    }
    return nullptr;
}

static shoal_code add_thread(shoal_thread_pool *pool, shoal_error *error)
{
    SHOAL_TRY(shoal_thread_start(&pool->threads[pool->thread_count], "shoal-worker", run_worker,
                                 pool, error));
    pool->thread_count++;
    return SHOAL_OK;
}

void shoal_thread_pool_start_all(shoal_thread_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    while (!pool->is_stopping && pool->thread_count < pool->threads_max &&
           add_thread(pool, nullptr) == SHOAL_OK) {
    }
    pthread_mutex_unlock(&pool->mutex);
}

shoal_code shoal_thread_pool_post(shoal_thread_pool *pool, shoal_loop_task *task,
                                  shoal_error *error)
{
    shoal_code code = SHOAL_OK;
    pthread_mutex_lock(&pool->mutex);
    if (pool->queued_count >= pool->idle_count && pool->thread_count < pool->threads_max) {
        code = add_thread(pool, error);
    }
    if (pool->thread_count > 0) {
        code = SHOAL_OK;
        task->next = nullptr;
        *pool->end = task;
        pool->end = &task->next;
        pool->queued_count++;
    }
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_signal(&pool->changed);
    return code;
}
