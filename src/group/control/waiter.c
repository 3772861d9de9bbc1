#include "group/control/waiter.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "group/os/fork_guard.h"

/* Most waits end within this many spins, and never read the clock. */
constexpr uint32_t SPINS_PER_CLOCK_READ = 32;

/* After this time, every spin yields the CPU. */
constexpr uint64_t YIELD_AFTER_NS = 20'000;

/* A sleep and wakeup cost tens of microseconds, which is small relative to a wait this long. */
constexpr uint64_t SLEEP_AFTER_NS = 1'000'000;

/* Under contention a sleep may cost a time slice, so a peer that is running is worth waiting for.
 */
constexpr uint64_t CONTENDED_SPIN_NS = 200'000;

/* Under a CPU quota, spinning uses time that a working member needs. This is about the CPU time of
 * a sleep and wakeup. */
constexpr uint64_t THROTTLED_SPIN_NS = 5'000;

/* The most that a wait's elapsed time grows between two reads of the clock. */
constexpr uint64_t CLOCK_STEP_NS_MAX = UINT64_C(4'000'000) * SHOAL_SLEEP_SLICE_MS;

shoal_code shoal_waiter_init(shoal_waiter *waiter, shoal_call_stats *stats, shoal_error *error)
{
    *waiter = (shoal_waiter){.stats = stats, .lock = PTHREAD_MUTEX_INITIALIZER};
    shoal_waiter_set_local_size(waiter, 2);
    waiter->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (waiter->wakeup_fd < 0) {
        return shoal_fail_errno(error, errno, "cannot create an eventfd");
    }
    shoal_fork_guard_fd(waiter->wakeup_fd);
    return SHOAL_OK;
}

void shoal_waiter_clear(shoal_waiter *waiter)
{
    shoal_fork_close_fd(waiter->wakeup_fd);
}

void shoal_futex_wake(atomic_uint *futex)
{
    *futex = 0;
    syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void shoal_waiter_wake(shoal_waiter *waiter)
{
    eventfd_write(waiter->wakeup_fd, 1);
    pthread_mutex_lock(&waiter->lock);
    if (waiter->futex != nullptr) {
        shoal_futex_wake(waiter->futex);
    }
    pthread_mutex_unlock(&waiter->lock);
}

static void pause_cpu(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static void update_elapsed(shoal_wait_timer *wait)
{
    uint64_t now_ns = shoal_now_ns();
    if (wait->start_ns == 0) {
        wait->start_ns = now_ns;
    }
    /* A suspension of the process moves the start of the wait, and so counts toward no timeout. */
    wait->elapsed_ns = shoal_min(now_ns - wait->start_ns, wait->elapsed_ns + CLOCK_STEP_NS_MAX);
    wait->start_ns = now_ns - wait->elapsed_ns;
}

static uint64_t get_time_ns(const shoal_wait_timer *wait)
{
    return wait->start_ns + wait->elapsed_ns;
}

static void yield_cpu(shoal_waiter *waiter, shoal_wait_timer *wait)
{
    uint64_t start_ns = get_time_ns(wait);
    sched_yield();
    update_elapsed(wait);
    shoal_contention_record_yield(&waiter->contention, start_ns, get_time_ns(wait));
}

bool shoal_waiter_spin(shoal_waiter *waiter, shoal_wait_timer *wait, bool peer_needs_cpu)
{
    if (!peer_needs_cpu && wait->elapsed_ns <= YIELD_AFTER_NS &&
        ++wait->spin_count % SPINS_PER_CLOCK_READ != 0) {
        pause_cpu();
        return true;
    }

    update_elapsed(wait);
    if (waiter->is_throttled ||
        shoal_contention_is_active(&waiter->contention, get_time_ns(wait))) {
        uint64_t spin_ns = waiter->is_throttled ? THROTTLED_SPIN_NS : CONTENDED_SPIN_NS;
        return !peer_needs_cpu && wait->elapsed_ns <= spin_ns;
    }
    if (wait->elapsed_ns > SLEEP_AFTER_NS) {
        return false;
    }
    if (peer_needs_cpu || wait->elapsed_ns > YIELD_AFTER_NS) {
        yield_cpu(waiter, wait);
    }
    return true;
}

static void record_sleep_start(shoal_waiter *waiter, shoal_wait_timer *wait)
{
    update_elapsed(wait);
    if (!waiter->is_background) {
        waiter->stats->waiting_since_ms = wait->start_ns / 1'000'000;
    }
}

void shoal_waiter_poll(shoal_waiter *waiter, shoal_wait_timer *wait, struct pollfd *fds,
                       size_t count)
{
    record_sleep_start(waiter, wait);
    fds[count] = (struct pollfd){.fd = waiter->wakeup_fd, .events = POLLIN};
    if (poll(fds, count + 1, SHOAL_SLEEP_SLICE_MS) > 0 && fds[count].revents != 0) {
        eventfd_t wakeup_count;
        eventfd_read(waiter->wakeup_fd, &wakeup_count);
    }
    update_elapsed(wait);
}

static void set_futex(shoal_waiter *waiter, atomic_uint *futex)
{
    pthread_mutex_lock(&waiter->lock);
    waiter->futex = futex;
    pthread_mutex_unlock(&waiter->lock);
}

void shoal_waiter_wait_futex(shoal_waiter *waiter, shoal_wait_timer *wait, atomic_uint *futex,
                             const atomic_bool *has_events)
{
    record_sleep_start(waiter, wait);
    set_futex(waiter, futex);
    if (!*has_events) {
        struct timespec slice = {.tv_nsec = SHOAL_SLEEP_SLICE_MS * 1'000'000L};
        syscall(SYS_futex, futex, FUTEX_WAIT, 1, &slice, nullptr, 0);
    }
    set_futex(waiter, nullptr);
    update_elapsed(wait);
}

shoal_code shoal_waiter_check_interrupt(shoal_waiter *waiter, shoal_wait_timer *wait,
                                        shoal_error *error)
{
    if (waiter->interrupt == nullptr || waiter->interrupt->check == nullptr ||
        shoal_wait_get_elapsed_ms(wait) < wait->interrupt_checked_ms + SHOAL_SLEEP_SLICE_MS) {
        return SHOAL_OK;
    }
    wait->interrupt_checked_ms = shoal_wait_get_elapsed_ms(wait);
    if (waiter->interrupt->check(waiter->interrupt->context)) {
        return shoal_fail(error, SHOAL_CANCELLED, "the call was interrupted");
    }
    return SHOAL_OK;
}

void shoal_waiter_record_wait(shoal_waiter *waiter, const shoal_wait_timer *wait)
{
    shoal_counter_add(&waiter->stats->waited_ns, waiter->is_background ? 0 : wait->elapsed_ns);
    atomic_store_explicit(&waiter->stats->waiting_since_ms, 0, memory_order_relaxed);
}
