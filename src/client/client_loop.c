#include "client/client_loop.h"

#include <poll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "rpc/net/loop.h"

constexpr int INTERRUPT_CHECK_MS = 50;

constexpr int TICK_MS = 1;
constexpr int IDLE_WAIT_MS = 20;
constexpr int SLEEP_MS_MAX = 60000;

static bool has_work(shoal_client_loop *loop)
{
    return uv_backend_timeout(&loop->uv_loop) == 0;
}

void shoal_client_loop_run_once(shoal_client_loop *loop)
{
    if (!loop->polling) {
        uv_run(&loop->uv_loop, UV_RUN_NOWAIT);
        pthread_cond_broadcast(&loop->iteration_done);
    } else if (has_work(loop)) {
        uv_async_send(&loop->wakeup);
    }
}

static void poll_and_run_once(shoal_client_loop *loop, int sleep_ms_max)
{
    int sleep_ms = uv_backend_timeout(&loop->uv_loop);
    if (sleep_ms != 0) {
        struct pollfd events = {.fd = uv_backend_fd(&loop->uv_loop), .events = POLLIN};
        loop->polling = true;
        pthread_mutex_unlock(&loop->mutex);
        poll(&events, 1, sleep_ms < 0 || sleep_ms > sleep_ms_max ? sleep_ms_max : sleep_ms);
        pthread_mutex_lock(&loop->mutex);
        loop->polling = false;
    }
    shoal_client_loop_run_once(loop);
}

/* The progress thread has three modes:
 * - While callers leave work ready, it runs the loop every TICK_MS. Their updates coalesce into few
 * writes, and no caller pays for a wakeup.
 * - While callers use the loop but leave no work, it runs it every IDLE_WAIT_MS, because 1 ms ticks
 * in many clients would cost more CPU time than their calls.
 * - While no caller uses the loop, it polls the loop's descriptor. */
static void *run_progress_thread(void *argument)
{
    shoal_client_loop *loop = argument;
    pthread_mutex_lock(&loop->mutex);
    while (!loop->stopping) {
        if (loop->work_pending) {
            loop->work_pending = false;
            shoal_condition_wait_ms(&loop->progress_wakeup, &loop->mutex, TICK_MS);
            shoal_client_loop_run_once(loop);
        } else if (loop->recently_used || loop->polling) {
            loop->recently_used = false;
            loop->progress_idle = true;
            if (!shoal_condition_wait_ms(&loop->progress_wakeup, &loop->mutex, IDLE_WAIT_MS)) {
                shoal_client_loop_run_once(loop);
            }
            loop->progress_idle = false;
        } else {
            poll_and_run_once(loop, SLEEP_MS_MAX);
        }
    }
    pthread_mutex_unlock(&loop->mutex);
    return nullptr;
}

static void close_loop(shoal_client_loop *loop)
{
    uv_close((uv_handle_t *)&loop->wakeup, nullptr);
    uv_run(&loop->uv_loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop->uv_loop);
    pthread_cond_destroy(&loop->progress_wakeup);
    pthread_cond_destroy(&loop->iteration_done);
    pthread_mutex_destroy(&loop->mutex);
}

shoal_code shoal_client_loop_start(shoal_client_loop *loop, shoal_error *error)
{
    *loop = (shoal_client_loop){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                .iteration_done = PTHREAD_COND_INITIALIZER,
                                .progress_wakeup = PTHREAD_COND_INITIALIZER,
                                .recently_used = true};
    SHOAL_TRY(shoal_uv_loop_init(&loop->uv_loop, error));
    /* Cannot fail: it uses the eventfd that the loop already has. */
    uv_async_init(&loop->uv_loop, &loop->wakeup, nullptr);

    shoal_code code = shoal_thread_start(&loop->progress_thread, "shoal-client",
                                         run_progress_thread, loop, error);
    if (code != SHOAL_OK) {
        close_loop(loop);
    }
    return code;
}

void shoal_client_loop_stop(shoal_client_loop *loop)
{
    pthread_mutex_lock(&loop->mutex);
    loop->stopping = true;
    uv_async_send(&loop->wakeup);
    pthread_cond_signal(&loop->progress_wakeup);
    pthread_mutex_unlock(&loop->mutex);
    pthread_join(loop->progress_thread, nullptr);
    close_loop(loop);
}

void shoal_client_loop_lock(shoal_client_loop *loop)
{
    pthread_mutex_lock(&loop->mutex);
}

void shoal_client_loop_unlock(shoal_client_loop *loop)
{
    loop->recently_used = true;
    if (loop->polling) {
        shoal_client_loop_run_once(loop);
    } else if (has_work(loop)) {
        loop->work_pending = true;
        if (loop->progress_idle) {
            loop->progress_idle = false;
            pthread_cond_signal(&loop->progress_wakeup);
        }
    }
    pthread_mutex_unlock(&loop->mutex);
}

/* Releases the mutex during the check, which may run arbitrary code such as signal handlers. */
static bool is_interrupted(shoal_client_loop *loop, const shoal_interrupt *interrupt)
{
    if (interrupt == nullptr || interrupt->check == nullptr) {
        return false;
    }
    shoal_client_loop_unlock(loop);
    bool interrupted = interrupt->check(interrupt->context);
    shoal_client_loop_lock(loop);
    return interrupted;
}

shoal_code shoal_client_loop_wait(shoal_client_loop *loop, shoal_client_predicate *predicate,
                                  void *context, uint64_t timeout_ms,
                                  const shoal_interrupt *interrupt)
{
    if (predicate(context)) {
        return SHOAL_OK;
    }

    uint64_t start_ms = shoal_now_ms();
    uint64_t checked_ms = start_ms;
    uint64_t iteration_ms = start_ms;
    do {
        uint64_t now_ms = shoal_now_ms();
        start_ms += shoal_measure_suspension_ms(&iteration_ms, now_ms);
        if (now_ms - start_ms >= timeout_ms) {
            return SHOAL_DEADLINE_EXCEEDED;
        }
        if (now_ms - checked_ms >= INTERRUPT_CHECK_MS) {
            if (is_interrupted(loop, interrupt)) {
                return SHOAL_CANCELLED;
            }
            checked_ms = shoal_now_ms();
        } else if (loop->polling) {
            shoal_client_loop_run_once(loop);
            shoal_condition_wait_ms(&loop->iteration_done, &loop->mutex, INTERRUPT_CHECK_MS);
        } else {
            poll_and_run_once(loop, INTERRUPT_CHECK_MS);
        }
    } while (!predicate(context));
    return SHOAL_OK;
}
