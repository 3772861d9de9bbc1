/* Measures the overhead of monitoring on a group that only runs the shortest collective:
 *
 *     launch_counters LAUNCHER_PID
 *
 * The difference from a build without monitoring is below the noise, so each part is timed
 * separately. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <shoal/shoal.h>

#include "group/control/control_state.h"

static constexpr int DURATION_SECONDS = 3;
static constexpr uint64_t CALLS_PER_CLOCK_READ = 1024;
static constexpr uint64_t UPDATE_COUNT = 10'000'000;

static double read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

/* Times the counter updates of a call that blocked, which heartbeats later read. */
static double time_update_ns(void)
{
    static shoal_call_stats stats;
    double start_ns = read_ns(CLOCK_THREAD_CPUTIME_ID);
    for (uint64_t i = 0; i < UPDATE_COUNT; i++) {
        shoal_counter_add(&stats.entered, 1);
        atomic_store_explicit(&stats.kind, 0, memory_order_relaxed);
        shoal_counter_add(&stats.waited_ns, i);
        atomic_store_explicit(&stats.waiting_since_ms, 0, memory_order_relaxed);
        shoal_counter_add(&stats.calls, 1);
        shoal_counter_add(&stats.bytes, i);
    }
    return (read_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns) / UPDATE_COUNT;
}

static double read_other_threads_ns(void)
{
    return read_ns(CLOCK_PROCESS_CPUTIME_ID) - read_ns(CLOCK_THREAD_CPUTIME_ID);
}

static shoal_code measure_overhead(shoal_group *group, clockid_t launcher, shoal_error *error)
{
    double heartbeats_ns = -read_other_threads_ns();
    double driver_ns = -read_ns(launcher);
    double start_ns = read_ns(CLOCK_MONOTONIC);
    uint64_t calls = 0;
    for (double elapsed_ns = 0; elapsed_ns < DURATION_SECONDS * 1e9; calls++) {
        if (calls % CALLS_PER_CLOCK_READ == 0) {
            elapsed_ns = read_ns(CLOCK_MONOTONIC) - start_ns;
        }
        shoal_code code = shoal_allreduce(group, &elapsed_ns, &elapsed_ns, 1, SHOAL_FLOAT64,
                                          SHOAL_MAX, nullptr, error);
        if (code != SHOAL_OK) {
            return code;
        }
    }
    double total_ns = read_ns(CLOCK_MONOTONIC) - start_ns;
    heartbeats_ns += read_other_threads_ns();
    driver_ns += read_ns(launcher);
    double count = (double)calls;
    printf(" call %f\n heartbeats %f\n driver %f\n counting %f\n", total_ns / count,
           heartbeats_ns / count, driver_ns / count, time_update_ns());
    return SHOAL_OK;
}

int main(int argc, char **argv)
{
    clockid_t launcher;
    if (argc != 2 || clock_getcpuclockid((pid_t)strtol(argv[1], nullptr, 10), &launcher) != 0) {
        fputs("usage: launch_counters LAUNCHER_PID\n", stderr);
        return 2;
    }
    shoal_group *group = nullptr;
    shoal_error error;
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    if (code == SHOAL_OK) {
        code = measure_overhead(group, launcher, &error);
    }
    shoal_group_close(group);
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return code != SHOAL_OK;
}
