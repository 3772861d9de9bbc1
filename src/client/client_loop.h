/* A libuv loop that is run by whichever thread is waiting on it, so that a round trip needs no
 * thread handoff. A progress thread runs it while no caller is waiting.
 *
 * One mutex guards the loop and all of its handles. uv_run() is never allowed to block. Instead,
 * one waiter polls the loop's descriptor with the mutex released and then runs an iteration, while
 * other waiters sleep on `iteration_done`. All functions but start, stop and lock require the
 * mutex. */
#ifndef SHOAL_CLIENT_CLIENT_LOOP_H
#define SHOAL_CLIENT_CLIENT_LOOP_H

#include <pthread.h>

#include <uv.h>

#include <shoal/types.h>

typedef struct shoal_client_loop {
    uv_loop_t uv_loop;
    uv_async_t wakeup;
    pthread_mutex_t mutex;
    pthread_cond_t iteration_done;
    bool polling; /* A thread is in poll(), and only that thread may run the loop. */

    pthread_t progress_thread;
    pthread_cond_t progress_wakeup;
    bool recently_used; /* A caller unlocked since the progress thread last checked. */
    bool work_pending;  /* A caller unlocked while the loop had work ready. */
    bool progress_idle; /* The progress thread must be signalled to see `work_pending`. */
    bool stopping;
} shoal_client_loop;

[[nodiscard]] shoal_code shoal_client_loop_start(shoal_client_loop *loop, shoal_error *error);

/* Joins the progress thread, and runs the loop until all handles have closed. The caller must have
 * called uv_close() on its own handles. */
void shoal_client_loop_stop(shoal_client_loop *loop);

/* After unlock, ready work runs within about 1 ms, and network input is read within a few tens of
 * milliseconds. */
void shoal_client_loop_lock(shoal_client_loop *loop);
void shoal_client_loop_unlock(shoal_client_loop *loop);

/* Runs one nonblocking iteration. If another thread is polling, wakes it instead when work is
 * ready. */
void shoal_client_loop_run_once(shoal_client_loop *loop);

typedef bool shoal_client_predicate(void *context);

/* Runs the loop until `predicate` is true, releasing the mutex while it sleeps. Returns
 * SHOAL_DEADLINE_EXCEEDED after `timeout_ms`, or SHOAL_CANCELLED if `interrupt` (which may be
 * nullptr) fires. */
[[nodiscard]] shoal_code shoal_client_loop_wait(shoal_client_loop *loop,
                                                shoal_client_predicate *predicate, void *context,
                                                uint64_t timeout_ms,
                                                const shoal_interrupt *interrupt);

#endif
