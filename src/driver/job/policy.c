#include "driver/job/policy.h"

#include <string.h>

#include "driver/common/text.h"
#include "driver/job/admission.h"
#include "driver/job/agents.h"
#include "driver/job/replication.h"
#include "driver/job/restart.h"
#include "driver/job/shutdown.h"
#include "driver/job/slots.h"
#include "driver/job/spares.h"
#include "driver/job/task.h"
#include "driver/job/task_start.h"

/* How long a cancelled task has to call `open` and receive SHOAL_CANCELLED, before SIGTERM. A
 * spare has no time, so that it does not delay the end of the job. */
static constexpr uint64_t CANCELLED_JOIN_TIMEOUT_MS = 5000;

/* Missing slots are reported once the agents have not changed for this long. */
static constexpr uint64_t MISSING_SLOTS_WARNING_DELAY_MS = 1000;

static constexpr uint64_t PS_WARNING_DELAY_MS = 10000;

/* ---- Slots. ---- */

static void warn_of_missing_slots(shoal_job *job)
{
    char missing[512];
    if (!job->notices.missing_slots_warned &&
        shoal_job_is_due(job, job->state.slots_changed_at_ms + MISSING_SLOTS_WARNING_DELAY_MS) &&
        shoal_slots_describe_missing(job, missing, sizeof missing)) {
        job->notices.missing_slots_warned = true;
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_LACKING, SHOAL_LOG_INFO, nullptr,
                                   "waiting for slots: %s", missing);
    }
}

static void check_slot_timeout(shoal_job *job, uint64_t since_ms)
{
    char missing[512];
    if (shoal_job_is_due(job, since_ms + job->config.spec.start_timeout_ms) &&
        shoal_slots_describe_missing(job, missing, sizeof missing)) {
        shoal_shutdown_fail(job, SHOAL_DEADLINE_EXCEEDED,
                            "too few slots after %g s (--start-timeout): %s",
                            shoal_to_display_seconds(job->config.spec.start_timeout_ms), missing);
    }
}

/* Clients identify a server by its address, so a server cannot restart in a different slot, unless
 * it is replicated or its address is a stable name. */
static void check_server_addresses(shoal_job *job)
{
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (task->role->spec.serve && !shoal_task_is_replicated(task) &&
            !task->has_stable_address && task->start_count > 0 &&
            task->state == SHOAL_TASK_PENDING &&
            (task->slot == nullptr || task->slot->agent->withdraw_reason[0] != '\0')) {
            shoal_shutdown_fail(job, SHOAL_UNAVAILABLE,
                                "%s %u cannot restart at its address: its agent has departed",
                                task->role->spec.name, task->index);
        }
    }
}

static void advance_allocating(shoal_job *job)
{
    bool has_all = true;
    bool has_minimum = true;
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        const shoal_role *role = &job->state.roles[i];
        has_all &= role->missing_count == role->missing_spare_count;
        has_minimum &= role->missing_count == 0 || role->assigned_count >= role->spec.min_count;
    }
    if (has_all || (has_minimum && shoal_job_is_due(job, job->state.slots_changed_at_ms +
                                                             job->config.spec.gather_ms))) {
        shoal_job_set_phase(job, SHOAL_PHASE_RUNNING);
    } else if (!has_minimum) {
        check_slot_timeout(job, job->state.phase_at_ms);
    }
}

/* ---- The running phase. ---- */

/* Counts of program tasks. An active task is running, or is pending and has a slot. */
typedef struct task_counts {
    uint32_t potential_members;    /* Desired group tasks that are active or may yet get a slot. */
    uint32_t completed_nonmembers; /* Group tasks that completed without being admitted. */
    uint32_t in_last_view; /* Running tasks whose members are in the last view or uncovered. */
    uint32_t active;       /* Active tasks other than evaluators. */
    uint32_t active_ps;    /* Active tasks of the role `ps`. */
    uint32_t active_evaluators;
    uint32_t unassigned;          /* Pending tasks without a slot. */
    uint32_t unassigned_required; /* Unassigned tasks outside the group. */
    uint32_t program_count;       /* All tasks other than evaluators. */
} task_counts;

static void count_task(const shoal_job *job, const shoal_task *task, task_counts *counts)
{
    bool is_running = task->state == SHOAL_TASK_RUNNING;
    bool is_pending = task->state == SHOAL_TASK_PENDING;
    bool is_active = is_running || (is_pending && task->slot != nullptr);
    if (task->role->is_evaluator) {
        counts->active_evaluators += is_active;
    } else {
        counts->active += is_active;
        counts->active_ps += is_active && strcmp(task->role->spec.name, "ps") == 0;
        counts->program_count++;
    }
    counts->unassigned += is_pending && !is_active;
    counts->unassigned_required += is_pending && !is_active && !task->role->in_group;
    if (task->role->in_group) {
        bool may_get_slot = is_pending && job->config.spec.slot_supply != SHOAL_SLOTS_STATIC;
        counts->potential_members += task->desired && (is_active || may_get_slot);
        counts->completed_nonmembers +=
            task->state == SHOAL_TASK_COMPLETED && !shoal_task_has_been_admitted(task);
        counts->in_last_view +=
            is_running && shoal_task_has_been_admitted(task) && task->attempt.member->in_membership;
    }
}

static task_counts count_tasks(const shoal_job *job)
{
    task_counts counts = {};
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (!task->role->spec.serve) {
            count_task(job, task, &counts);
        }
    }
    return counts;
}

static void cancel_task(shoal_job *job, shoal_task *task)
{
    shoal_attempt *attempt = &task->attempt;
    if (task->state == SHOAL_TASK_PENDING) {
        task->state = task->start_count > 0 && attempt->member != nullptr && attempt->member->failed
                          ? SHOAL_TASK_FAILED
                          : SHOAL_TASK_STOPPED;
        job->changed = true;
    }
    bool was_notified =
        attempt->member != nullptr && attempt->member->state == SHOAL_MEMBER_CANCELLED;
    if (task->state == SHOAL_TASK_RUNNING && !attempt->cancelled &&
        (was_notified || !shoal_task_has_been_admitted(task))) {
        attempt->cancelled = job->changed = true;
        uint64_t grace_ms = job->config.spec.grace_ms;
        uint64_t join_timeout_ms = task->is_spare ? 0 : CANCELLED_JOIN_TIMEOUT_MS;
        attempt->stop_at_ms =
            job->now_ms + (was_notified ? grace_ms : shoal_min(grace_ms, join_timeout_ms));
    }
}

static void cancel_undesired_tasks(shoal_job *job)
{
    if (job->state.has_completed_member) {
        shoal_shutdown_reject_joins(job);
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (task->role->in_group &&
            (!task->desired || job->state.membership.join_error.code != SHOAL_OK)) {
            cancel_task(job, task);
        }
    }
}

/* The minimum size is required only for the first view and at a sync, so only then can too few
 * members fail the job. */
static void check_min_size(shoal_job *job, const task_counts *counts)
{
    const shoal_membership *membership = &job->state.membership;
    uint32_t min_size = membership->options.min_size;
    uint32_t potential_size =
        counts->potential_members + (membership->formed ? 0 : counts->completed_nonmembers);
    if ((membership->below_min_size || !membership->formed) && potential_size < min_size) {
        shoal_shutdown_fail(job, SHOAL_UNAVAILABLE,
                            "too few members remain or can still join: %u, and the minimum is %u",
                            potential_size, min_size);
    } else if (membership->below_min_size &&
               shoal_job_is_due(job, membership->below_min_size_since_ms +
                                         job->config.spec.start_timeout_ms)) {
        shoal_shutdown_fail(
            job, SHOAL_DEADLINE_EXCEEDED,
            "the job needs %u members, and has had only %u for %g s (--start-timeout)", min_size,
            membership->active_count, shoal_to_display_seconds(job->config.spec.start_timeout_ms));
    }
}

/* Once no member is active, the job's result depends on the exits of the last view's tasks, and of
 * those whose work nobody took over. */
static void check_last_view(shoal_job *job, const task_counts *counts)
{
    if (counts->in_last_view > 0) {
        return;
    }
    const shoal_member_record *failed =
        shoal_membership_find_uncovered_failure(&job->state.membership);
    if (failed == nullptr) {
        shoal_shutdown_reject_joins(job);
    } else if (job->state.has_completed_member) {
        shoal_shutdown_fail_with_uncovered(job, SHOAL_ABORTED, failed);
    } else if (job->state.membership.is_resumable &&
               counts->potential_members >= job->state.membership.options.min_size) {
        shoal_restart_resume_group(job);
    } else {
        shoal_shutdown_fail_with_lost_state(job);
    }
}

/* TensorFlow's ps tasks never exit, so a job that runs them as program tasks would appear to
 * hang. */
static void warn_if_only_ps_remains(shoal_job *job, const task_counts *counts)
{
    if (counts->active_ps < counts->active || counts->active == counts->program_count) {
        job->notices.ps_warning_at_ms = job->now_ms + PS_WARNING_DELAY_MS;
    } else if (shoal_job_is_due(job, job->notices.ps_warning_at_ms)) {
        job->notices.ps_warning_at_ms = SHOAL_NEVER;
        shoal_actions_record_event(
            &job->actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING, nullptr,
            "only ps tasks are still running, and the job is waiting for them to exit; "
            "tasks started with --serve ps=N are stopped automatically");
    }
}

static void check_work_done(shoal_job *job, const task_counts *counts)
{
    bool lacks_min_size = !job->state.membership.formed &&
                          counts->completed_nonmembers < job->state.membership.options.min_size;
    if (counts->active > 0) {
        warn_if_only_ps_remains(job, counts);
        return;
    }
    if (counts->unassigned_required > 0 || (counts->unassigned > 0 && lacks_min_size)) {
        check_slot_timeout(job, job->state.slots_changed_at_ms);
    } else if (counts->active_evaluators == 0) {
        if (shoal_job_has_program_tasks(job)) {
            shoal_shutdown_succeed(job);
        }
    } else if (counts->program_count > 0) {
        job->state.evaluator_deadline_ms =
            shoal_min(job->state.evaluator_deadline_ms, job->now_ms + job->config.spec.timeout_ms);
        if (shoal_job_is_due(job, job->state.evaluator_deadline_ms)) {
            shoal_actions_record_event(
                &job->actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING, nullptr,
                "the evaluator is still running %g s after the other tasks ended (--timeout)",
                shoal_to_display_seconds(job->config.spec.timeout_ms));
            shoal_shutdown_succeed(job);
        }
    }
}

static void advance_running(shoal_job *job)
{
    const shoal_membership *membership = &job->state.membership;
    task_counts counts = count_tasks(job);
    bool is_group_empty =
        job->config.spec.elastic && membership->formed && membership->active_count == 0;
    if (membership->group_error.code == SHOAL_DATA_LOSS) {
        shoal_shutdown_fail_with_lost_state(job);
    } else if (is_group_empty) {
        check_last_view(job, &counts);
    } else if (job->config.spec.elastic && !job->state.has_completed_member) {
        check_min_size(job, &counts);
    }
    if (job->state.phase == SHOAL_PHASE_RUNNING) {
        shoal_tasks_start(job, !is_group_empty);
        shoal_admission_advance(job);
    }
    if (job->state.phase == SHOAL_PHASE_RUNNING && !job->changed && !membership->changed) {
        check_work_done(job, &counts);
    }
}

void shoal_policy_advance(shoal_job *job)
{
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (shoal_task_advance(job, task)) {
            shoal_restart_handle_exit(job, task);
        }
    }
    if (job->config.spec.elastic && job->state.phase < SHOAL_PHASE_STOPPING) {
        cancel_undesired_tasks(job);
    }
    check_server_addresses(job);
    shoal_replication_advance(job);
    shoal_slots_assign(job);
    shoal_spares_update(job);
    /* A halting job keeps idle agents: it needs their slots when its tasks restart. */
    if (job->state.phase != SHOAL_PHASE_HALTING) {
        shoal_agents_remove_idle(job);
    }
    shoal_slots_update_counts(job);
    warn_of_missing_slots(job);
    switch (job->state.phase) {
    case SHOAL_PHASE_ALLOCATING:
        advance_allocating(job);
        break;
    case SHOAL_PHASE_RUNNING:
        advance_running(job);
        break;
    case SHOAL_PHASE_HALTING:
        shoal_restart_advance_halting(job);
        break;
    default:
        shoal_shutdown_advance(job);
    }
}
