/* A queue of requests, and the choice of the thread that advances them. A group has one queue for
 * collectives, and one for sends and receives.
 *
 * At most one thread owns a queue at a time, and only the owner accesses the state behind it. A
 * caller that waits acquires the queue if it is unowned, so a blocking call involves no other
 * thread. The queue's progress thread, started by the first non-blocking call, runs only while no
 * caller waits. */
#ifndef SHOAL_GROUP_PROGRESS_PROGRESS_QUEUE_H
#define SHOAL_GROUP_PROGRESS_PROGRESS_QUEUE_H

#include "group/control/waiter.h"
#include "group/progress/request.h"

typedef struct shoal_progress_queue shoal_progress_queue;

/* The owner calls `advance` and `run_deferred_work`. No callback is called with the lock held. */
typedef struct shoal_progress_queue_ops {
    const char *thread_name;
    bool interleaves; /* Requests advance concurrently, so a new one must preempt the owner. */

    /* Advances the `active` requests until one finishes or `yield_requested` is set.
     * `awaited_request` is the calling thread's request, or nullptr on the progress thread. */
    void (*advance)(shoal_progress_queue *queue, const shoal_request *awaited_request);

    /* Does work that requires ownership but belongs to no request. Must not block for long. */
    void (*run_deferred_work)(shoal_progress_queue *queue);

    /* Called when the caller's shoal_interrupt fires while another thread owns the queue. */
    void (*on_interrupt)(shoal_progress_queue *queue);
} shoal_progress_queue_ops;

struct shoal_progress_queue {
    const shoal_progress_queue_ops *ops;
    const shoal_interrupt *interrupt;
    pthread_mutex_t *lock; /* The group's lock. */

    /* Accessed by the owner. */
    shoal_waiter waiter;
    shoal_request *active;
    shoal_request *finished;
    atomic_bool yield_requested; /* Set by other threads to make `advance` return. */

    /* Guarded by `lock`. */
    shoal_request *submitted;
    bool is_owned;
    bool has_deferred_work;
    unsigned waiter_count;  /* Callers blocked on `changed`. */
    pthread_cond_t changed; /* Broadcast when ownership is released. */

    bool has_thread;
    bool stopping;
    pthread_t thread;
    pthread_cond_t has_work;
};

/* `ops`, `lock`, `interrupt` and `stats` are borrowed for the lifetime of the queue. */
[[nodiscard]] shoal_code shoal_queue_init(shoal_progress_queue *queue,
                                          const shoal_progress_queue_ops *ops,
                                          pthread_mutex_t *lock, const shoal_interrupt *interrupt,
                                          shoal_call_stats *stats, shoal_error *error);

/* Blocks until all requests have finished, and joins the progress thread. */
void shoal_queue_stop(shoal_progress_queue *queue);

/* Acquires ownership of the queue, and never releases it. */
void shoal_queue_acquire_permanently(shoal_progress_queue *queue);

void shoal_queue_clear(shoal_progress_queue *queue);

/* The next five functions require the lock to be held. */

/* Makes the owner of an interleaving queue return from `advance`, so that it sees new state. */
void shoal_queue_request_yield(shoal_progress_queue *queue);

/* Appends `request`, for which the caller will immediately call shoal_queue_wait. */
void shoal_queue_push(shoal_progress_queue *queue, shoal_request *request);

/* Appends `request` for the progress thread. Fails if that thread cannot be started. */
[[nodiscard]] shoal_code shoal_queue_push_async(shoal_progress_queue *queue, shoal_request *request,
                                                shoal_error *error);

/* Blocks until `request` is done. Releases the lock while advancing or sleeping. */
void shoal_queue_wait(shoal_progress_queue *queue, shoal_request *request);

/* Runs `run_deferred_work` now if the queue is unowned, and otherwise when it is released. */
void shoal_queue_schedule_deferred_work(shoal_progress_queue *queue);

/* Finishes the active `request` with `code`. Called from `advance`. */
void shoal_queue_finish_request(shoal_progress_queue *queue, shoal_request *request,
                                shoal_code code);

#endif
