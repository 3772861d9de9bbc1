/* Waiting within a call: spin, then yield, then sleep, while measuring the elapsed time and polling
 * the caller's shoal_interrupt. Each progress queue has one waiter, which only the queue's owner
 * uses. */
#ifndef SHOAL_GROUP_CONTROL_WAITER_H
#define SHOAL_GROUP_CONTROL_WAITER_H

#include <poll.h>
#include <pthread.h>

#include "base/cpu_limit.h"
#include "group/control/call_stats.h"
#include "group/os/contention.h"

/* The maximum duration of one sleep. */
constexpr int SHOAL_SLEEP_SLICE_MS = 50;

/* How long to wait for more data on an open link after its peer has departed. */
constexpr uint64_t SHOAL_LINGER_MS = 1000;

typedef struct shoal_waiter {
    shoal_call_stats *stats;
    const shoal_interrupt *interrupt; /* nullptr on a progress thread. */
    bool is_background; /* No caller is blocked, so the wait is excluded from `stats`. */
    bool is_throttled;  /* The CPU quota is too small for all local members to spin. */
    shoal_contention contention;
    int wakeup_fd;        /* An eventfd. */
    pthread_mutex_t lock; /* Keeps `futex` mapped during shoal_waiter_wake. */
    atomic_uint *futex;   /* The word being slept on, or nullptr. */
} shoal_waiter;

/* Measures one interval without progress. Zero-initialize before use. */
typedef struct shoal_wait_timer {
    uint32_t spin_count;
    uint64_t start_ns; /* 0 until the clock is first read. */
    uint64_t elapsed_ns;
    uint64_t interrupt_checked_ms;
} shoal_wait_timer;

[[nodiscard]] shoal_code shoal_waiter_init(shoal_waiter *waiter, shoal_call_stats *stats,
                                           shoal_error *error);
void shoal_waiter_clear(shoal_waiter *waiter);

/* Ends the current sleep, or the next one. Thread-safe. */
void shoal_waiter_wake(shoal_waiter *waiter);

/* Sets the number of members on this host, initially 2. If the process's CPU quota is less, waits
 * sleep almost immediately. */
static inline void shoal_waiter_set_local_size(shoal_waiter *waiter, uint32_t member_count)
{
    waiter->is_throttled = shoal_get_cpu_quota() < member_count;
}

/* Runs one spin iteration: a CPU pause, or sched_yield() if `peer_needs_cpu` or after a short time.
 * Returns false once the caller should sleep instead. Never yields under contention or a quota. */
bool shoal_waiter_spin(shoal_waiter *waiter, shoal_wait_timer *wait, bool peer_needs_cpu);

/* Sleeps until one of the `count` entries of `fds` is ready, a wakeup arrives, or
 * SHOAL_SLEEP_SLICE_MS elapses. `fds` must have capacity for `count` + 1 entries. */
void shoal_waiter_poll(shoal_waiter *waiter, shoal_wait_timer *wait, struct pollfd *fds,
                       size_t count);

/* Sleeps while `*futex`, a word in shared memory, is 1, for at most SHOAL_SLEEP_SLICE_MS. Does not
 * sleep if `*has_events` is set. shoal_waiter_wake sets the word to 0. */
void shoal_waiter_wait_futex(shoal_waiter *waiter, shoal_wait_timer *wait, atomic_uint *futex,
                             const atomic_bool *has_events);

/* Sets `*futex` to 0, and wakes all threads that sleep on it. */
void shoal_futex_wake(atomic_uint *futex);

/* Polls the interrupt callback, at most once per SHOAL_SLEEP_SLICE_MS. Returns SHOAL_CANCELLED if
 * it reports an interrupt. */
[[nodiscard]] shoal_code shoal_waiter_check_interrupt(shoal_waiter *waiter, shoal_wait_timer *wait,
                                                      shoal_error *error);

static inline uint64_t shoal_wait_get_elapsed_ms(const shoal_wait_timer *wait)
{
    return wait->elapsed_ns / 1'000'000;
}

/* Adds the duration of `wait` to the statistics. */
void shoal_waiter_record_wait(shoal_waiter *waiter, const shoal_wait_timer *wait);

/* Records `wait` in the statistics, and resets it. */
static inline void shoal_waiter_end_wait(shoal_waiter *waiter, shoal_wait_timer *wait)
{
    if (wait->start_ns != 0) {
        shoal_waiter_record_wait(waiter, wait);
    }
    *wait = (shoal_wait_timer){};
}

/* The result of one readiness check in shoal_waiter_run. */
typedef enum shoal_readiness {
    SHOAL_READINESS_DONE,     /* The operation is complete. */
    SHOAL_READINESS_PROGRESS, /* It advanced: restart the timer and check again. */
    SHOAL_READINESS_SPIN,     /* It is blocked, and spinning may help. */
    SHOAL_READINESS_YIELD,    /* It is blocked, and a peer may need this CPU. */
    SHOAL_READINESS_SLEEP,    /* It is blocked, and latency does not matter. */
} shoal_readiness;

/* Advances an operation without blocking, and sets `*readiness` on success. */
typedef shoal_code shoal_wait_check_function(void *state, shoal_readiness *readiness,
                                             shoal_error *error);

/* Checks for timeouts and failures, and then sleeps at most once. */
typedef shoal_code shoal_wait_sleep_function(void *state, shoal_error *error);

/* The wait loop of all transports and of p2p. Calls `check` until it reports completion, spinning
 * between calls at first and calling `sleep_once` between them later. Returns the first error of
 * either callback. `wait` must be zero on entry, and is zero again on return.
 *
 * Always inlined, so that the callbacks become direct calls: a small shared-memory collective takes
 * only about 0.3 us. */
[[nodiscard, gnu::always_inline]] static inline shoal_code
shoal_waiter_run(shoal_waiter *waiter, shoal_wait_timer *wait, shoal_wait_check_function *check,
                 shoal_wait_sleep_function *sleep_once, void *state, shoal_error *error)
{
    shoal_code code;
    do {
        shoal_readiness readiness = SHOAL_READINESS_DONE;
        code = check(state, &readiness, error);
        if (code != SHOAL_OK || readiness == SHOAL_READINESS_DONE) {
            break;
        }
        if (readiness == SHOAL_READINESS_PROGRESS) {
            shoal_waiter_end_wait(waiter, wait);
        } else if (readiness == SHOAL_READINESS_SLEEP ||
                   !shoal_waiter_spin(waiter, wait, readiness == SHOAL_READINESS_YIELD)) {
            code = sleep_once(state, error);
        }
    } while (code == SHOAL_OK);
    shoal_waiter_end_wait(waiter, wait);
    return code;
}

#endif
