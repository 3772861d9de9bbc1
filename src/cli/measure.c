#include "cli/measure.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

constexpr size_t BATCH_COUNT = 7;

static shoal_code run_in_group(const shoal_benchmark_target *target, const shoal_group_call *call,
                               shoal_error *error)
{
    SHOAL_TRY(shoal_group_run(target->context, call, nullptr, error));
    if (shoal_group_size(target->context) != target->size) {
        return shoal_fail(error, SHOAL_ABORTED, "a member was lost during the measurement");
    }
    return SHOAL_OK;
}

shoal_benchmark_target shoal_benchmark_target_from_group(shoal_group *group)
{
    return (shoal_benchmark_target){
        .rank = shoal_group_rank(group),
        .size = shoal_group_size(group),
        .run = run_in_group,
        .context = group,
    };
}

static shoal_code run_round_trip(const shoal_benchmark_target *target, const shoal_group_call *call,
                                 shoal_error *error)
{
    shoal_group_call transfer = *call;
    transfer.root = target->rank ^ 1;
    if (transfer.root >= target->size) {
        return SHOAL_OK;
    }
    bool sends_first = target->rank < transfer.root;
    transfer.kind = sends_first ? SHOAL_SEND : SHOAL_RECEIVE;
    SHOAL_TRY(target->run(target, &transfer, error));
    transfer.kind = sends_first ? SHOAL_RECEIVE : SHOAL_SEND;
    return target->run(target, &transfer, error);
}

static shoal_code run_calls(const shoal_benchmark_target *target, const shoal_group_call *call,
                            uint64_t count, shoal_error *error)
{
    for (uint64_t i = 0; i < count; i++) {
        SHOAL_TRY(call->kind == SHOAL_SEND ? run_round_trip(target, call, error)
                                           : target->run(target, call, error));
    }
    return SHOAL_OK;
}

static shoal_code allreduce_value(const shoal_benchmark_target *target, shoal_op op,
                                  uint64_t *value, shoal_error *error)
{
    shoal_group_call call = {
        .kind = SHOAL_ALLREDUCE,
        .dtype = SHOAL_UINT64,
        .op = op,
        .in = value,
        .out = value,
        .count = 1,
    };
    return target->run(target, &call, error);
}

/* Times `count` calls and returns the maximum over all members. The allreduce also synchronizes the
 * start of the next batch. */
static shoal_code time_batch(const shoal_benchmark_target *target, const shoal_group_call *call,
                             uint64_t count, uint64_t *slowest_ns, shoal_error *error)
{
    uint64_t start_ns = shoal_now_ns();
    SHOAL_TRY(run_calls(target, call, count, error));
    *slowest_ns = shoal_now_ns() - start_ns;
    return allreduce_value(target, SHOAL_MAX, slowest_ns, error);
}

static int compare_times(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static shoal_code measure_workload(const shoal_benchmark_target *target,
                                   const shoal_workload *workload, uint64_t batch_ms,
                                   shoal_measurement *out, shoal_error *error)
{
    const shoal_group_call *call = &workload->call;
    uint64_t mismatch_count = 0;
    SHOAL_TRY(run_calls(target, call, 1, error));
    SHOAL_TRY(shoal_workload_check(workload, &mismatch_count, error));
    SHOAL_TRY(allreduce_value(target, SHOAL_SUM, &mismatch_count, error));

    /* A batch shorter than `batch_ms` counts as warm-up, and doubles the number of calls. */
    uint64_t calls = 1;
    uint64_t call_ps[BATCH_COUNT];
    uint64_t total_ns = 0;
    uint64_t total_calls = 0;
    for (size_t batch = 0; batch < BATCH_COUNT;) {
        uint64_t batch_ns = 0;
        SHOAL_TRY(time_batch(target, call, calls, &batch_ns, error));
        if (batch_ns < batch_ms * 1000000) {
            calls *= 2;
        } else {
            call_ps[batch++] = batch_ns * 1000 / calls;
            total_ns += batch_ns;
            total_calls += calls;
        }
    }
    qsort(call_ps, BATCH_COUNT, sizeof call_ps[0], compare_times);
    uint64_t median_ps = call_ps[BATCH_COUNT / 2];
    *out = (shoal_measurement){.size_bytes = workload->size_bytes,
                               .time_us = (double)median_ps / 1e6,
                               .mean_us = (double)total_ns / (double)total_calls / 1e3,
                               .mismatch_count = mismatch_count};
    return SHOAL_OK;
}

shoal_code shoal_measure_workload(const shoal_benchmark_target *target,
                                  const shoal_workload_spec *spec, uint64_t batch_ms,
                                  shoal_measurement *out, shoal_error *error)
{
    shoal_workload workload;
    SHOAL_TRY(shoal_workload_init(&workload, spec, target->rank, target->size, error));
    shoal_code code = measure_workload(target, &workload, batch_ms, out, error);
    shoal_workload_destroy(&workload);
    return code;
}
