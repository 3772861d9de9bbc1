#include "base/thread.h"

#include <signal.h>
#include <time.h>

#include "base/clock.h"
#include "base/error.h"

shoal_code shoal_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument, shoal_error *error)
{
    sigset_t all_signals;
    sigset_t previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    int status = pthread_create(thread, nullptr, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    if (status != 0) {
        return shoal_fail_errno(error, status, "cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return SHOAL_OK;
}

bool shoal_condition_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t timeout_ms)
{
    uint64_t end_ns = shoal_now_ns() + timeout_ms * 1000000;
    struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &end) == 0;
}
