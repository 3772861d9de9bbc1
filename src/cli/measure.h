/* Times a workload on Shoal, or on another library that implements the same calls. */
#ifndef SHOAL_CLI_MEASURE_H
#define SHOAL_CLI_MEASURE_H

#include "cli/workload.h"

/* The library under measurement, as seen by the member at `rank` of `size`. */
typedef struct shoal_benchmark_target {
    uint32_t rank;
    uint32_t size;
    shoal_code (*run)(const struct shoal_benchmark_target *target, const shoal_group_call *call,
                      shoal_error *error);
    void *context;
} shoal_benchmark_target;

/* Identical on every member. */
typedef struct shoal_measurement {
    size_t size_bytes;       /* Of the larger buffer. */
    double time_us;          /* Per call: the median over batches of the slowest member's mean. */
    double mean_us;          /* Per call: the mean over the same batches. */
    uint64_t mismatch_count; /* Incorrect result elements, summed over all members. */
} shoal_measurement;

/* Borrows `group`. The target's calls fail after a member is lost, since the timings would not be
 * comparable. */
shoal_benchmark_target shoal_benchmark_target_from_group(shoal_group *group);

/* Collective: all members must call it. Verifies the result of the first call, and then times
 * batches of calls that each last at least `batch_ms`. */
[[nodiscard]] shoal_code shoal_measure_workload(const shoal_benchmark_target *target,
                                                const shoal_workload_spec *spec, uint64_t batch_ms,
                                                shoal_measurement *out, shoal_error *error);

#endif
