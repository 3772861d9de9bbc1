#include "group/progress/collective_runner.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"

static bool has_ended(const shoal_collective_runner *runner)
{
    return runner->terminal_error.code != SHOAL_OK;
}

static shoal_code open_transport(shoal_collective_runner *runner, shoal_error *error)
{
    shoal_transport_context *context = &runner->transport_context;
    context->view = runner->view;
    context->epoch = runner->recovery.epoch;
    const shoal_transport_ops *ops = runner->select_transport(context);
    SHOAL_TRY(ops->open(context, &runner->transport_state, error));
    runner->transport_ops = ops;
    return SHOAL_OK;
}

/* Also drops the last result, which the transport owns. No member can need it afterwards: either
 * the final Report has been sent, or a Decision has given it to every lagging member. */
static void close_transport(shoal_collective_runner *runner)
{
    if (runner->transport_ops != nullptr) {
        runner->recovery.result = (ProtobufCBinaryData){};
        runner->transport_ops->close(runner->transport_state);
        runner->transport_ops = nullptr;
    }
}

/* ---- Reports and decisions ---- */

/* Returns false if this member has already reported in the current recovery round. */
static bool freeze_and_fill_report(shoal_collective_runner *runner, Shoal__Report__Cause cause,
                                   Shoal__Report *report)
{
    bool is_first_report = shoal_recovery_freeze(&runner->recovery, cause, report);
    if (runner->recovery.group != 0) {
        report->members = runner->view->members;
        report->n_members = runner->view->size;
    }
    return is_first_report;
}

/* Freezes and sends a Report, unless one was sent in this round. A p2p timeout overrides the cause
 * in `stall`, and a failed p2p link overrides any cause other than a link failure or timeout. */
static void report_stall(shoal_collective_runner *runner, shoal_stall stall)
{
    shoal_control_state *control = runner->control;
    shoal_call_kind kind = control->stats.collectives.kind;
    const shoal_peer *suspect =
        runner->recovery.frozen ? nullptr : atomic_exchange(&control->p2p_failure.suspect, nullptr);
    bool has_own_cause = stall.cause == SHOAL__REPORT__CAUSE__LINK_FAILED ||
                         stall.cause == SHOAL__REPORT__CAUSE__TIMED_OUT;
    if (suspect != nullptr && !has_own_cause) {
        stall.cause = SHOAL__REPORT__CAUSE__LINK_FAILED;
        stall.suspect = suspect->member;
    }
    if (control->p2p_failure.timed_out_ms != 0) {
        stall.cause = SHOAL__REPORT__CAUSE__TIMED_OUT;
        stall.waited_ms = control->p2p_failure.timed_out_ms;
        kind = control->stats.p2p.kind;
    }

    Shoal__Report report;
    if (freeze_and_fill_report(runner, stall.cause, &report)) {
        report.suspect = stall.suspect;
        report.call = (char *)shoal_call_name(kind);
        report.waited_ms = stall.waited_ms;
        shoal_driver_client_send_report(runner->driver_client, &report);
    }
}

void shoal_runner_leave(shoal_collective_runner *runner, const shoal_error *failure)
{
    if (failure != nullptr) {
        shoal_control_state_halt(runner->control, failure);
    }
    if (runner->has_left || runner->driver_client == nullptr) {
        return;
    }
    runner->has_left = true;
    Shoal__Report report;
    freeze_and_fill_report(runner,
                           runner->recovery.group != 0 ? SHOAL__REPORT__CAUSE__CLOSED
                                                       : SHOAL__REPORT__CAUSE__FREEZE_REPLY,
                           &report);
    shoal_driver_client_leave(runner->driver_client, &report, failure);
    close_transport(runner);
}

shoal_code shoal_runner_fail(shoal_collective_runner *runner, const shoal_error *failure,
                             shoal_error *error)
{
    shoal_runner_leave(runner, failure);
    return shoal_error_copy(error, failure);
}

static shoal_view *build_next_view(const shoal_collective_runner *runner,
                                   const Shoal__Decision *decision)
{
    const shoal_view *view = runner->view;
    uint32_t *members = malloc((view->size + decision->n_joined) * sizeof *members);
    if (members == nullptr) {
        return nullptr;
    }
    uint32_t size = shoal_recovery_compute_members(decision, view->members, view->size, members);
    shoal_view *next = shoal_view_new(decision->epoch, members, size, view->members[view->rank],
                                      runner->outcome_view);
    free(members);
    return next;
}

static void adopt_view(shoal_collective_runner *runner, const Shoal__Decision *decision)
{
    shoal_view *next = build_next_view(runner, decision);
    if (next == nullptr) {
        shoal_runner_leave(runner,
                           &(shoal_error){SHOAL_RESOURCE_EXHAUSTED, "no memory for a view"});
    } else if (next->rank == SHOAL_NO_RANK) {
        shoal_error removal;
        shoal_error_set(&removal, SHOAL_CANCELLED,
                        "member %" PRIu32 " was removed from the group in view %" PRIu64,
                        runner->view->members[runner->view->rank], decision->epoch);
        shoal_runner_leave(runner, &removal);
        shoal_view_free(next);
    } else {
        next->previous = runner->view;
        runner->view = next;
    }
}

static void apply_decision(shoal_collective_runner *runner, const Shoal__Decision *decision)
{
    shoal_control_state *control = runner->control;
    close_transport(runner);
    shoal_recovery_unfreeze(&runner->recovery);
    shoal_connector_purge(runner->transport_context.connector, control->group,
                          runner->recovery.epoch);
    runner->was_sync_decision = decision->at_sync;
    runner->joined_count = (uint32_t)decision->n_joined;

    if (decision->code != SHOAL_OK && !has_ended(runner)) {
        shoal_error_set(&runner->terminal_error, (shoal_code)decision->code, "%s",
                        decision->message);
    } else if (!has_ended(runner) && control->group == 0) {
        adopt_view(runner, decision);
    }
    shoal_control_state_clear_decision(control);
    if (runner->terminal_error.code == SHOAL_DEADLINE_EXCEEDED) {
        shoal_control_state_halt(control, &runner->terminal_error);
    }
}

/* Blocks until a Decision is pending, and sets `*decision`. Fails if the group halts first. */
static shoal_code wait_for_decision(shoal_collective_runner *runner, bool at_sync,
                                    const Shoal__Decision **decision, shoal_error *error)
{
    shoal_transport_context *context = &runner->transport_context;
    /* The driver decides once it has evicted unresponsive members. At a sync it may also wait for
     * new members, so there is no limit. The wait for another driver is limited by the client. */
    bool has_limit = !at_sync && !shoal_driver_client_outlives_driver(runner->driver_client);
    uint64_t timeout_ms =
        has_limit ? runner->control->timeout_ms + 3 * context->heartbeat_timeout_ms : UINT64_MAX;
    shoal_wait_timer wait = {};
    shoal_pending_events events;
    while (events = shoal_control_state_poll(runner->control, runner->view),
           events.decision == nullptr && !events.halted) {
        shoal_error failure;
        shoal_waiter_poll(context->waiter, &wait, &(struct pollfd){}, 0);
        if (shoal_wait_get_elapsed_ms(&wait) > timeout_ms) {
            shoal_error_set(&failure, SHOAL_UNAVAILABLE,
                            "the driver sent no recovery decision within %" PRIu64 " ms",
                            timeout_ms);
            shoal_runner_leave(runner, &failure);
        } else if (shoal_waiter_check_interrupt(context->waiter, &wait, &failure) != SHOAL_OK) {
            shoal_runner_leave(runner, &failure);
        }
    }
    shoal_waiter_end_wait(context->waiter, &wait);
    *decision = events.decision;
    return events.decision != nullptr
               ? SHOAL_OK
               : shoal_error_copy(error, &runner->control->events.halt_error);
}

void shoal_runner_process_events(shoal_collective_runner *runner)
{
    shoal_control_state *control = runner->control;
    if (runner->has_left) {
        return;
    }
    shoal_pending_events events = shoal_control_state_poll(control, runner->view);
    if (events.decision != nullptr) {
        apply_decision(runner, events.decision);
        events = shoal_control_state_poll(control, runner->view);
    }
    if (events.freeze_requested && events.decision == nullptr && !runner->has_left) {
        report_stall(runner, (shoal_stall){.cause = SHOAL__REPORT__CAUSE__FREEZE_REPLY});
    }
}

/* Processes events, and runs recovery rounds, until the member is not frozen and all members of the
 * view are alive. */
static shoal_code wait_for_stable_view(shoal_collective_runner *runner, shoal_error *error)
{
    shoal_control_state *control = runner->control;
    for (;;) {
        shoal_runner_process_events(runner);
        if (has_ended(runner) || control->events.halted) {
            return shoal_error_copy(error, has_ended(runner) ? &runner->terminal_error
                                                             : &control->events.halt_error);
        }
        shoal_pending_events events = shoal_control_state_poll(control, runner->view);
        if (events.decision != nullptr) {
            continue;
        }
        if (!runner->recovery.frozen && events.worst_peer_state == SHOAL_PEER_ALIVE) {
            return SHOAL_OK;
        }
        report_stall(runner, (shoal_stall){.cause = SHOAL__REPORT__CAUSE__BLOCKED});
        SHOAL_TRY(wait_for_decision(runner, false, &events.decision, error));
    }
}

shoal_code shoal_runner_change_view(shoal_collective_runner *runner, uint64_t *state_sizes,
                                    size_t state_count, shoal_error *error)
{
    do {
        SHOAL_TRY(wait_for_stable_view(runner, error));
        Shoal__Report report;
        freeze_and_fill_report(runner, SHOAL__REPORT__CAUSE__AT_SYNC, &report);
        report.state_sizes = state_sizes;
        report.n_state_sizes = state_count;
        shoal_driver_client_send_report(runner->driver_client, &report);

        const Shoal__Decision *decision;
        SHOAL_TRY(wait_for_decision(runner, true, &decision, error));
        apply_decision(runner, decision);
    } while (!runner->was_sync_decision);
    runner->sync_due = false;
    return SHOAL_OK;
}

/* ---- Collectives ---- */

static inline void finish_call(shoal_collective_runner *runner)
{
    const shoal_transport_ops *ops = runner->transport_ops;
    ProtobufCBinaryData result = {};
    if (ops->get_result != nullptr) {
        result = ops->get_result(runner->transport_state);
    }
    shoal_recovery_finish_call(&runner->recovery, result);
}

/* Returns the codes of shoal_transport_ops.run. */
static shoal_code run_on_transport(shoal_collective_runner *runner, shoal_collective *collective,
                                   shoal_error *error)
{
    if (SHOAL_UNLIKELY(runner->transport_ops == nullptr)) {
        SHOAL_TRY(open_transport(runner, error));
    }
    SHOAL_TRY(runner->transport_ops->run(runner->transport_state, collective, error));
    finish_call(runner);
    return SHOAL_OK;
}

static shoal_code adopt_result(shoal_collective_runner *runner, shoal_collective *collective,
                               ProtobufCBinaryData result, shoal_error *error)
{
    const shoal_transport_ops *ops = runner->transport_ops;
    if (ops == nullptr || ops->adopt_result == nullptr) {
        return shoal_fail(error, SHOAL_INTERNAL,
                          "protocol error: the driver committed call %" PRIu64
                          ", for which this member has no result",
                          runner->recovery.finished + 1);
    }
    SHOAL_TRY(ops->adopt_result(runner->transport_state, collective, result, error));
    finish_call(runner);
    return SHOAL_OK;
}

/* Reports a stall and waits for the Decision. Returns SHOAL_OK if the collective is committed, and
 * SHOAL_ABORTED if it must be rolled back. The Decision stays pending, because its view applies
 * only from the next attempt or collective. */
static shoal_code recover_from_stall(shoal_collective_runner *runner, shoal_collective *collective,
                                     shoal_error *error)
{
    if (runner->control->events.halted) {
        return SHOAL_ABORTED;
    }
    runner->recovery.has_result = runner->transport_context.stall.has_result;
    report_stall(runner, runner->transport_context.stall);
    const Shoal__Decision *decision;
    if (wait_for_decision(runner, false, &decision, nullptr) != SHOAL_OK) {
        return SHOAL_ABORTED;
    }

    switch (shoal_recovery_resolve_call(&runner->recovery, decision)) {
    case SHOAL_RESOLUTION_COMMIT:
        shoal_recovery_finish_call(&runner->recovery, (ProtobufCBinaryData){});
        return SHOAL_OK;
    case SHOAL_RESOLUTION_ADOPT_RESULT:
        return adopt_result(runner, collective, decision->result, error);
    case SHOAL_RESOLUTION_ROLL_BACK:
        break;
    }
    if (!runner->elastic && decision->code == SHOAL_OK) {
        return shoal_fail(error, SHOAL_INTERNAL,
                          "protocol error: retry of call %" PRIu64
                          " requested in a non-elastic job",
                          runner->recovery.finished + 1);
    }
    return SHOAL_ABORTED;
}

/* Returns SHOAL_OK if the collective finished. Otherwise restores its input and returns
 * SHOAL_ABORTED; a fatal error also halts the group. */
static shoal_code attempt_collective(shoal_collective_runner *runner, shoal_collective *collective)
{
    shoal_error failure;
    shoal_code code = run_on_transport(runner, collective, &failure);
    if (SHOAL_UNLIKELY(code == SHOAL_ABORTED)) {
        code = recover_from_stall(runner, collective, &failure);
    }
    if (SHOAL_LIKELY(code == SHOAL_OK)) {
        return SHOAL_OK;
    }
    shoal_input_backup_restore(&runner->backup);
    if (code != SHOAL_ABORTED && !runner->control->events.halted) {
        shoal_runner_leave(runner, &failure);
    }
    return SHOAL_ABORTED;
}

/* Converts the summary of a finished collective to a code, and counts a successful call. */
static shoal_code check_summary(shoal_collective_runner *runner, const shoal_collective *collective,
                                shoal_error *error)
{
    const shoal_call_summary *summary = &collective->summary;
    runner->sync_due |= (summary->first.flags & SHOAL_FLAG_SYNC_REQUESTED) != 0;
    if (SHOAL_UNLIKELY(!shoal_call_summary_is_valid(summary))) {
        runner->has_count_mismatch = shoal_call_summary_has_count_mismatch(summary);
        return runner->has_count_mismatch
                   ? SHOAL_INVALID_ARGUMENT
                   : shoal_call_summary_format_error(summary, collective->signature.flags, error);
    }
    size_t block_count = shoal_kind_has_blocks(collective->kind) ? collective->size : 1;
    shoal_call_stats *stats = &runner->control->stats.collectives;
    shoal_counter_add(&stats->calls, 1);
    shoal_counter_add(&stats->bytes,
                      block_count * summary->first.count * collective->element_bytes);
    return SHOAL_OK;
}

shoal_code shoal_runner_run(shoal_collective_runner *runner, const shoal_group_call *call,
                            const shoal_call_context *call_context, shoal_error *error)
{
    shoal_control_state *control = runner->control;
    shoal_recovery_enter_call(&runner->recovery);
    atomic_store_explicit(&control->stats.collectives.entered, runner->recovery.finished + 1,
                          memory_order_relaxed);
    atomic_store_explicit(&control->stats.collectives.kind, call_context->kind,
                          memory_order_relaxed);
    runner->has_count_mismatch = false;

    for (;;) {
        if (SHOAL_UNLIKELY(control->events.has_pending || runner->recovery.frozen ||
                           has_ended(runner))) {
            SHOAL_TRY(wait_for_stable_view(runner, error));
        }
        shoal_collective collective;
        shoal_collective_init(&collective, call, call_context, runner->view, &runner->backup,
                              runner->elastic, error);
        if (runner->sync_requested != nullptr && *runner->sync_requested) {
            collective.signature.flags |= SHOAL_FLAG_SYNC_REQUESTED;
        }
        shoal_code code = attempt_collective(runner, &collective);
        shoal_collective_clear(&collective);
        if (SHOAL_LIKELY(code == SHOAL_OK)) {
            return check_summary(runner, &collective, error);
        }
    }
}

void shoal_runner_record_outcome(shoal_collective_runner *runner, const shoal_group_call *call,
                                 shoal_code code)
{
    /* The epoch of a subgroup or a standalone group stays 0, so neither sends anything. */
    if (shoal_coverage_record_call(&runner->coverage, call, code, runner->outcome_view->epoch) &&
        shoal_runner_is_usable(runner)) {
        Shoal__Coverage message = SHOAL__COVERAGE__INIT;
        message.any_failure_epoch = runner->coverage.any_failure_epoch;
        message.kill_epoch = runner->coverage.kill_epoch;
        shoal_driver_client_send_coverage(runner->driver_client, &message);
    }
}

void shoal_runner_clear(shoal_collective_runner *runner)
{
    close_transport(runner);
    shoal_input_backup_free(&runner->backup);
    shoal_view_free(runner->view);
}
