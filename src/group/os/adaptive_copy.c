#include "group/os/adaptive_copy.h"

#include "base/clock.h"
#include "base/macros.h"
#include "simd/copy.h"

/* A smaller copy finishes before the reader arrives, and is too short to time. */
constexpr size_t TIMED_BYTES_MIN = 12 * SHOAL_KIB;

/* One copy in this many uses the method that is estimated to be slower, to measure it again. */
constexpr uint32_t COPIES_PER_PROBE = 128;

/* Except in a probe, limits each increase of `*estimate` to 25%, since preemption inflates a
 * sample. */
static void update_estimate(uint64_t *estimate, uint64_t measured, bool is_probe)
{
    *estimate = is_probe ? measured : shoal_min(measured, *estimate + *estimate / 4 + 1);
}

void shoal_adaptive_copy(shoal_adaptive_copier *copier, void *out, const void *in,
                         size_t size_bytes)
{
    if (size_bytes < TIMED_BYTES_MIN) {
        shoal_copy(out, in, size_bytes);
        return;
    }

    /* Non-temporal stores must be at least 1.5 times as fast, because the reader then has to load
     * the data from memory. */
    bool is_non_temporal = 3 * copier->non_temporal_ns_per_mib < 2 * copier->cached_ns_per_mib;
    bool is_probe = ++copier->copy_count % COPIES_PER_PROBE == 0;
    is_non_temporal ^= is_probe;

    uint64_t start_ns = shoal_now_ns();
    (is_non_temporal ? shoal_copy_streaming : shoal_copy)(out, in, size_bytes);
    uint64_t *estimate =
        is_non_temporal ? &copier->non_temporal_ns_per_mib : &copier->cached_ns_per_mib;
    update_estimate(estimate, (shoal_now_ns() - start_ns) * SHOAL_MIB / size_bytes,
                    is_probe || *estimate == 0);
}
