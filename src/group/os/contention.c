#include "group/os/contention.h"

#include "base/macros.h"

/* Shorter than a time slice, and longer than the members on one CPU need for a round. */
constexpr uint64_t SLOW_YIELD_NS = 1'000'000;

/* After this many fast yields, a slow one counts as an isolated event. */
constexpr uint32_t FAST_YIELDS_TO_RESET = 64;

constexpr uint32_t BACKOFF_GROWTH = 8;
constexpr uint32_t BACKOFF_FACTOR_MAX = 64;
constexpr uint64_t PERIOD_NS_MAX = 2'000'000'000;

void shoal_contention_record_yield(shoal_contention *contention, uint64_t start_ns, uint64_t end_ns)
{
    uint64_t yield_ns = end_ns - start_ns;
    if (yield_ns < SLOW_YIELD_NS) {
        if (++contention->fast_yield_count == FAST_YIELDS_TO_RESET) {
            contention->backoff_factor = 0;
        }
        return;
    }
    uint32_t factor = contention->backoff_factor * BACKOFF_GROWTH;
    factor = (uint32_t)shoal_min(shoal_max(factor, 1), BACKOFF_FACTOR_MAX);
    *contention = (shoal_contention){
        .end_ns = end_ns + shoal_min(factor * yield_ns, PERIOD_NS_MAX),
        .backoff_factor = factor,
    };
}
