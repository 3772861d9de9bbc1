#include "base/clock.h"

#include <time.h>

static uint64_t read_clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t shoal_now_ns(void)
{
    return read_clock_ns(CLOCK_MONOTONIC);
}

uint64_t shoal_now_ms(void)
{
    return shoal_now_ns() / 1000000;
}

uint64_t shoal_measure_suspension_ms(uint64_t *checked_ms, uint64_t now_ms)
{
    uint64_t gap_ms = now_ms - *checked_ms;
    *checked_ms = now_ms;
    return gap_ms > SHOAL_SUSPENSION_MS_MIN ? gap_ms - SHOAL_SUSPENSION_MS_MIN : 0;
}

uint64_t shoal_wall_ms(void)
{
    return read_clock_ns(CLOCK_REALTIME) / 1000000;
}
