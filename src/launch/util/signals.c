#include "launch/util/signals.h"

#include <signal.h>

#include "base/clock.h"

/* timeout(1) and similar tools send a signal twice: to the process and to its group. A stop signal
 * within this interval of the previous one is ignored, since a second one would skip the grace
 * period. */
constexpr uint64_t DUPLICATE_INTERVAL_MS = 100;

static const int signal_numbers[SHOAL_SIGNAL_COUNT] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                                       SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};

static bool is_job_control(int signal_number)
{
    return signal_number == SIGTSTP || signal_number == SIGCONT;
}

static void on_signal(uv_signal_t *handle, int signal_number)
{
    shoal_signal_watcher *watcher = handle->data;
    if (is_job_control(signal_number)) {
        watcher->on_job_control(watcher->context, signal_number);
    } else if (signal_number == SIGUSR1 || signal_number == SIGUSR2) {
        if (watcher->on_user_signal != nullptr) {
            watcher->on_user_signal(watcher->context, signal_number);
        }
    } else if (watcher->last_stop_ms == 0 ||
               shoal_now_ms() - watcher->last_stop_ms > DUPLICATE_INTERVAL_MS) {
        watcher->last_stop_ms = shoal_now_ms();
        watcher->on_stop(watcher->context, signal_number);
    }
}

static bool is_under_nohup(void)
{
    struct sigaction action;
    return sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void shoal_signal_watcher_open(shoal_signal_watcher *watcher, uv_loop_t *loop)
{
    /* Writes then fail with EPIPE or EFBIG instead of terminating the process. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    for (size_t i = 0; i < SHOAL_SIGNAL_COUNT; i++) {
        uv_signal_t *handle = &watcher->handles[i];
        uv_signal_init(loop, handle);
        handle->data = watcher;
        uv_unref((uv_handle_t *)handle);
        if (is_job_control(signal_numbers[i]) ? watcher->on_job_control != nullptr
                                              : signal_numbers[i] != SIGHUP || !is_under_nohup()) {
            uv_signal_start(handle, on_signal, signal_numbers[i]);
        }
    }
}

void shoal_signal_watcher_close(shoal_signal_watcher *watcher)
{
    for (size_t i = 0; i < SHOAL_SIGNAL_COUNT; i++) {
        uv_close((uv_handle_t *)&watcher->handles[i], nullptr);
    }
}
