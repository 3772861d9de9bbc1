#include "group/core/coverage.h"

static shoal_call_shape get_shape(const shoal_group_call *call)
{
    bool has_shared_count = call->kind == SHOAL_ALLREDUCE || call->kind == SHOAL_REDUCE ||
                            call->kind == SHOAL_BROADCAST;
    return (shoal_call_shape){call->kind, call->dtype, call->op,
                              has_shared_count ? call->count : 0};
}

static bool are_shapes_equal(shoal_call_shape a, shoal_call_shape b)
{
    return a.kind == b.kind && a.dtype == b.dtype && a.op == b.op && a.count == b.count;
}

static void begin_step(shoal_coverage *coverage)
{
    if (coverage->has_synced && coverage->step_call_count > 0) {
        coverage->previous_step_call_count = coverage->step_call_count;
    }
    coverage->has_synced = true;
    coverage->step_call_count = 0;
}

/* Appends a call to the current step. Returns whether the previous step had it at that index. */
static bool append_to_step(shoal_coverage *coverage, shoal_call_shape shape)
{
    size_t index = coverage->step_call_count++;
    bool is_match = index < coverage->previous_step_call_count;
    if (index < SHOAL_STEP_SHAPES_MAX) {
        is_match &= are_shapes_equal(coverage->step_calls[index], shape);
        coverage->step_calls[index] = shape;
    }
    return is_match;
}

/* Returns whether a successful call of `shape` covers the losses that earlier calls reported. */
static bool covers_earlier_losses(const shoal_coverage *coverage, shoal_call_shape shape)
{
    return shape.kind == SHOAL_SYNC || coverage->reporting_call.kind == SHOAL_SYNC ||
           are_shapes_equal(shape, coverage->reporting_call);
}

bool shoal_coverage_record_call(shoal_coverage *coverage, const shoal_group_call *call,
                                shoal_code code, uint64_t epoch)
{
    shoal_call_shape shape = get_shape(call);
    bool is_within_step = false;
    if (shape.kind == SHOAL_SYNC) {
        begin_step(coverage);
    } else {
        bool matches_previous_step = append_to_step(coverage, shape);
        is_within_step =
            shape.kind != SHOAL_BARRIER && (matches_previous_step || !coverage->has_begun);
    }
    coverage->has_begun |= shape.kind != SHOAL_BARRIER;
    if (coverage->any_failure_epoch == epoch) {
        return false;
    }

    uint64_t previous_any_failure_epoch = coverage->any_failure_epoch;
    uint64_t previous_kill_epoch = coverage->kill_epoch;
    if (code == SHOAL_OK && covers_earlier_losses(coverage, shape)) {
        coverage->any_failure_epoch = coverage->epoch;
    }
    if (coverage->any_failure_epoch == coverage->epoch) {
        coverage->reporting_call = shape;
        if (code == SHOAL_OK && is_within_step) {
            coverage->any_failure_epoch = epoch;
        }
    }
    if (shape.kind == SHOAL_SYNC ||
        (shape.kind != SHOAL_BARRIER && coverage->previous_step_call_count == 0)) {
        coverage->kill_epoch = epoch;
    }
    coverage->epoch = epoch;
    return coverage->any_failure_epoch > previous_any_failure_epoch ||
           coverage->kill_epoch > previous_kill_epoch;
}
