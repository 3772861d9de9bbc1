/* Detects that other processes compete for this thread's CPU.
 *
 * sched_yield() is the cheapest way to switch between members that share a CPU, since they yield
 * back within microseconds. An unrelated busy process keeps the CPU for its whole time slice
 * instead, and a collective would lose milliseconds in every round. So each yield is timed, and a
 * slow one starts a period in which waits sleep and do not yield. The period grows exponentially
 * while slow yields recur, which bounds the cost of probing for the end of the contention. */
#ifndef SHOAL_GROUP_OS_CONTENTION_H
#define SHOAL_GROUP_OS_CONTENTION_H

#include <stdint.h>

/* Zero-initialize before use. */
typedef struct shoal_contention {
    uint64_t end_ns;           /* The end of the current or last period. */
    uint32_t backoff_factor;   /* That period's length, as a multiple of its slow yield. */
    uint32_t fast_yield_count; /* Since that slow yield. */
} shoal_contention;

static inline bool shoal_contention_is_active(const shoal_contention *contention, uint64_t now_ns)
{
    return now_ns < contention->end_ns;
}

/* Records a yield that was called at `start_ns` and returned at `end_ns`. */
void shoal_contention_record_yield(shoal_contention *contention, uint64_t start_ns,
                                   uint64_t end_ns);

#endif
