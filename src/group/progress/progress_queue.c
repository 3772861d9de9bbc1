#include "group/progress/progress_queue.h"

#include <utlist.h>

#include "base/error.h"
#include "base/thread.h"

shoal_code shoal_queue_init(shoal_progress_queue *queue, const shoal_progress_queue_ops *ops,
                            pthread_mutex_t *lock, const shoal_interrupt *interrupt,
                            shoal_call_stats *stats, shoal_error *error)
{
    *queue = (shoal_progress_queue){.ops = ops,
                                    .interrupt = interrupt,
                                    .lock = lock,
                                    .changed = PTHREAD_COND_INITIALIZER,
                                    .has_work = PTHREAD_COND_INITIALIZER};
    return shoal_waiter_init(&queue->waiter, stats, error);
}

static bool is_ready_for_work(const shoal_progress_queue *queue)
{
    return !queue->is_owned && (queue->active != nullptr || queue->submitted != nullptr);
}

/* Runs any deferred work, and releases the queue. Requires the lock. */
static void release_ownership(shoal_progress_queue *queue)
{
    while (SHOAL_UNLIKELY(queue->has_deferred_work)) {
        queue->has_deferred_work = false;
        pthread_mutex_unlock(queue->lock);
        queue->ops->run_deferred_work(queue);
        pthread_mutex_lock(queue->lock);
    }
    queue->is_owned = false;
    if (queue->waiter_count > 0) {
        pthread_cond_broadcast(&queue->changed);
    }
}

/* Acquires the unowned queue, calls `advance` without the lock, and releases the queue. */
static void acquire_and_advance(shoal_progress_queue *queue, const shoal_request *awaited_request)
{
    queue->is_owned = true;
    atomic_store_explicit(&queue->yield_requested, false, memory_order_relaxed);
    DL_CONCAT(queue->active, queue->submitted);
    queue->submitted = nullptr;
    queue->waiter.interrupt = awaited_request != nullptr ? queue->interrupt : nullptr;

    pthread_mutex_unlock(queue->lock);
    queue->ops->advance(queue, awaited_request);
    pthread_mutex_lock(queue->lock);

    while (queue->finished != nullptr) {
        shoal_request *request = queue->finished;
        queue->finished = request->next;
        atomic_store_explicit(&request->done, true, memory_order_release);
    }
    release_ownership(queue);
}

static void wake_progress_thread(shoal_progress_queue *queue)
{
    if (queue->has_thread && is_ready_for_work(queue)) {
        pthread_cond_signal(&queue->has_work);
    }
}

static void *run_progress_thread(void *argument)
{
    shoal_progress_queue *queue = argument;
    pthread_mutex_lock(queue->lock);
    for (;;) {
        if (is_ready_for_work(queue) && queue->waiter_count == 0) {
            acquire_and_advance(queue, nullptr);
        } else if (queue->stopping && !queue->is_owned) {
            break;
        } else {
            pthread_cond_wait(&queue->has_work, queue->lock);
        }
    }
    pthread_mutex_unlock(queue->lock);
    return nullptr;
}

void shoal_queue_request_yield(shoal_progress_queue *queue)
{
    if (queue->is_owned && queue->ops->interleaves) {
        queue->yield_requested = true;
        shoal_waiter_wake(&queue->waiter);
    }
}

void shoal_queue_push(shoal_progress_queue *queue, shoal_request *request)
{
    DL_APPEND(queue->submitted, request);
}

shoal_code shoal_queue_push_async(shoal_progress_queue *queue, shoal_request *request,
                                  shoal_error *error)
{
    if (!queue->has_thread) {
        SHOAL_TRY(shoal_thread_start(&queue->thread, queue->ops->thread_name, run_progress_thread,
                                     queue, error));
        queue->has_thread = true;
    }
    shoal_queue_push(queue, request);
    shoal_queue_request_yield(queue);
    wake_progress_thread(queue);
    return SHOAL_OK;
}

/* Sleeps for at most one slice, and polls the interrupt callback if the sleep timed out. */
static void wait_for_release(shoal_progress_queue *queue)
{
    const shoal_interrupt *interrupt = queue->interrupt;
    queue->waiter_count++;
    bool changed = shoal_condition_wait_ms(&queue->changed, queue->lock, SHOAL_SLEEP_SLICE_MS);
    if (!changed && interrupt->check != nullptr) {
        pthread_mutex_unlock(queue->lock);
        if (interrupt->check(interrupt->context)) {
            queue->ops->on_interrupt(queue);
        }
        pthread_mutex_lock(queue->lock);
    }
    queue->waiter_count--;
}

void shoal_queue_wait(shoal_progress_queue *queue, shoal_request *request)
{
    if (!request->done) {
        shoal_queue_request_yield(queue);
    }
    while (!request->done) {
        if (queue->is_owned) {
            wait_for_release(queue);
        } else {
            acquire_and_advance(queue, request);
        }
    }
    wake_progress_thread(queue);
}

void shoal_queue_schedule_deferred_work(shoal_progress_queue *queue)
{
    queue->has_deferred_work = true;
    if (!queue->is_owned) {
        queue->is_owned = true;
        release_ownership(queue);
        if (queue->stopping) {
            pthread_cond_signal(&queue->has_work);
        }
        wake_progress_thread(queue);
    }
}

void shoal_queue_finish_request(shoal_progress_queue *queue, shoal_request *request,
                                shoal_code code)
{
    request->code = code;
    DL_DELETE(queue->active, request);
    LL_PREPEND(queue->finished, request);
}

void shoal_queue_stop(shoal_progress_queue *queue)
{
    pthread_mutex_lock(queue->lock);
    queue->stopping = true;
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(queue->lock);
    if (queue->has_thread) {
        pthread_join(queue->thread, nullptr);
    }
}

void shoal_queue_acquire_permanently(shoal_progress_queue *queue)
{
    pthread_mutex_lock(queue->lock);
    queue->waiter_count++;
    while (queue->is_owned) {
        pthread_cond_wait(&queue->changed, queue->lock);
    }
    queue->is_owned = true;
    pthread_mutex_unlock(queue->lock);
}

void shoal_queue_clear(shoal_progress_queue *queue)
{
    shoal_waiter_clear(&queue->waiter);
}
