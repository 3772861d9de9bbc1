#include "driver/job/restart.h"

#include <string.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/replication.h"
#include "driver/job/shutdown.h"
#include "driver/job/task.h"

static constexpr uint64_t BACKOFF_MS_MIN = 50;
static constexpr uint64_t BACKOFF_MS_MAX = 5000;
static constexpr uint64_t HEALTHY_RUN_MS = 10000;

/* The delay before SIGTERM in a job with no members. No task is notified of the failure, but
 * others may be about to fail in the same way. */
static constexpr uint64_t CONCURRENT_FAILURE_WINDOW_MS = 200;

static constexpr uint64_t HALT_WARNING_DELAY_MS = 3000;

/* Exponential backoff, reset by an attempt that was admitted or ran for HEALTHY_RUN_MS. */
static uint64_t compute_next_backoff_ms(const shoal_job *job, shoal_task *task)
{
    if (shoal_task_has_been_admitted(task) ||
        job->now_ms - task->attempt.started_at_ms >= HEALTHY_RUN_MS) {
        task->quick_failures = 0;
    }
    uint64_t backoff_ms = BACKOFF_MS_MIN << task->quick_failures;
    task->quick_failures += backoff_ms < BACKOFF_MS_MAX;
    return shoal_min(backoff_ms, BACKOFF_MS_MAX);
}

/* An exempt restart has no backoff, and does not count toward the task's restart limit. */
static void schedule_restart(shoal_job *job, shoal_task *task, bool is_exempt)
{
    task->restarts_used += !is_exempt;
    task->start_at_ms = job->now_ms + (is_exempt ? 0 : compute_next_backoff_ms(job, task));
    task->state = SHOAL_TASK_PENDING;
}

static bool has_restarts_left(const shoal_task *task)
{
    return task->restarts_used < task->role->spec.restarts;
}

/* The wait in a call that timed out is excluded. Otherwise a job that always hangs would restart
 * forever, since the default timeout is as long as SHOAL_RESTART_RESET_MS. */
static void reset_restarts_after_long_run(const shoal_job *job, shoal_task *task)
{
    const shoal_membership *membership = &job->state.membership;
    bool has_timed_out = membership->timed_out_at_ms > task->attempt.started_at_ms;
    uint64_t run_ms = task->attempt.exited_at_ms - task->attempt.started_at_ms;
    uint64_t excluded_ms = has_timed_out ? shoal_min(membership->timed_out_wait_ms, run_ms) : 0;
    if (run_ms - excluded_ms >= SHOAL_RESTART_RESET_MS) {
        task->restarts_used = 0;
    }
}

static void announce_restarts_exhausted(shoal_job *job, const shoal_task *task)
{
    const shoal_role_spec *role = &task->role->spec;
    shoal_actions_record_event(
        &job->actions, SHOAL_EVENT_RESTARTS_EXHAUSTED, SHOAL_LOG_WARNING, task,
        "%s %u has no restarts left (--restarts %u), and will not be restarted", role->name,
        task->index, role->restarts);
}

static void record_first_failure(shoal_job *job)
{
    if (job->state.first_failure.order == 0 && !job->state.latest_failure.is_preemption) {
        job->state.first_failure = job->state.latest_failure;
    }
}

static void restart_task(shoal_job *job, shoal_task *task, bool is_preemption)
{
    schedule_restart(job, task, is_preemption);
    if (!is_preemption) {
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_RESTARTING, SHOAL_LOG_INFO, task,
                                   "%s %u is restarting (restart %u of %u)", task->role->spec.name,
                                   task->index, task->restarts_used, task->role->spec.restarts);
    }
    if ((task->role->spec.serve || strcmp(task->role->spec.name, "ps") == 0) &&
        !shoal_task_is_replicated(task)) {
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_DATA_LOST, SHOAL_LOG_WARNING, task,
                                   "%s %u has lost its variables and optimizer state; Shoal's "
                                   "clients of it get DATA_LOSS until they are reset",
                                   task->role->spec.name, task->index);
    }
}

static void halt_job(shoal_job *job)
{
    shoal_error join_error;
    shoal_error_set(&join_error, SHOAL_UNAVAILABLE, "%s",
                    job->state.latest_failure.failure.summary);
    bool has_members = job->state.membership.formed || job->state.membership.pending_count > 0;
    uint64_t delay_ms = has_members ? SHOAL_FAILURE_REPORT_GRACE_MS : CONCURRENT_FAILURE_WINDOW_MS;
    shoal_membership_reject_joins(&job->state.membership, &join_error);
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (!task->role->spec.serve) {
            task->attempt.stop_at_ms = job->now_ms + delay_ms;
        }
    }
    job->notices.slow_halt_warned = false;
    shoal_job_set_phase(job, SHOAL_PHASE_HALTING);
}

static void handle_failure(shoal_job *job, shoal_task *task)
{
    bool is_preemption = task->attempt.preemption_reason[0] != '\0';
    bool is_server = task->role->spec.serve;
    if (!job->config.spec.elastic && !is_server) {
        if (job->state.phase == SHOAL_PHASE_RUNNING) {
            halt_job(job);
        }
        return;
    }
    record_first_failure(job);
    bool is_replicated = shoal_task_is_replicated(task);
    bool may_restart = is_server && !is_replicated && !task->has_stable_address
                           ? !is_preemption && has_restarts_left(task)
                           : is_preemption || has_restarts_left(task);
    bool has_group_failed =
        task->role->in_group && job->state.membership.group_error.code != SHOAL_OK;
    bool is_needed = task->desired &&
                     !(task->role->in_group && job->state.membership.join_error.code != SHOAL_OK);
    if (is_needed && !has_group_failed && !is_preemption && !may_restart) {
        announce_restarts_exhausted(job, task);
    }
    if (has_group_failed && job->state.membership.group_error.code == SHOAL_DATA_LOSS) {
        shoal_shutdown_fail_with_lost_state(job);
    } else if (has_group_failed || (!may_restart && !task->role->in_group && !is_replicated)) {
        shoal_shutdown_fail_with_latest(job);
    } else if (may_restart && is_needed) {
        restart_task(job, task, is_preemption);
    }
}

static void handle_completion(shoal_job *job, shoal_task *task)
{
    const shoal_member_record *member = task->attempt.member;
    task->attempt.saw_failure = job->state.phase == SHOAL_PHASE_HALTING ||
                                (member != nullptr && (member->state == SHOAL_MEMBER_ABORTED ||
                                                       member->departed_after_failure));
    if (shoal_task_has_been_admitted(task) && !task->attempt.saw_failure) {
        job->state.has_completed_member = true;
    }
}

void shoal_restart_handle_exit(shoal_job *job, shoal_task *task)
{
    if (job->state.phase >= SHOAL_PHASE_STOPPING) {
        return;
    }
    reset_restarts_after_long_run(job, task);
    if (task->state == SHOAL_TASK_FAILED) {
        handle_failure(job, task);
    } else if (task->state == SHOAL_TASK_COMPLETED) {
        handle_completion(job, task);
    } else if (task->desired && job->config.spec.elastic && task->role->in_group) {
        /* A scale-down stopped the task, and a scale-up has since made it desired again. */
        schedule_restart(job, task, true);
    }
}

void shoal_restart_resume_group(shoal_job *job)
{
    shoal_membership *membership = &job->state.membership;
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_RESTARTING, SHOAL_LOG_WARNING, nullptr,
                               "all members are lost; restarting them to resume from a checkpoint");
    shoal_membership_reset(membership);
    membership->must_resume = true;
    membership->sync_requested = false;
    /* The timeouts for joins and for slots start now. */
    membership->last_join_ms = job->state.slots_changed_at_ms = job->now_ms;
    job->notices.slow_join_warned = false;
    job->changed = true;
}

/* ---- Halting a fixed-size job. ---- */

static bool restarts_with_job(const shoal_task *task)
{
    return !task->role->spec.serve &&
           (task->state != SHOAL_TASK_COMPLETED || task->attempt.saw_failure);
}

/* Returns a task that would have to restart but has no restarts left, or null. One that failed is
 * preferred. */
static const shoal_task *find_exhausted_task(const shoal_job *job)
{
    const shoal_task *found = nullptr;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        const shoal_task *task = &job->state.tasks[i];
        if (restarts_with_job(task) && !has_restarts_left(task)) {
            if (task->state == SHOAL_TASK_FAILED) {
                return task;
            }
            found = task;
        }
    }
    return found;
}

static bool can_restart_all(const shoal_job *job)
{
    bool allows_restarts = true;
    uint32_t slot_count = 0;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (!task->role->spec.serve) {
            allows_restarts &= task->role->spec.restarts > 0;
        }
    }
    for (const shoal_agent_record *agent = job->state.agents; agent != nullptr;
         agent = agent->next) {
        slot_count += agent->withdraw_reason[0] == '\0' ? agent->slot_count : 0;
    }
    if (job->state.has_completed_member || (job->config.spec.slot_supply == SHOAL_SLOTS_STATIC &&
                                            slot_count < job->state.task_count)) {
        return false;
    }
    return job->state.latest_failure.is_preemption
               ? allows_restarts || job->config.spec.slot_supply == SHOAL_SLOTS_MANAGED
               : find_exhausted_task(job) == nullptr;
}

static void restart_all_tasks(shoal_job *job)
{
    record_first_failure(job);
    uint64_t start_at_ms = 0;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (restarts_with_job(task)) {
            schedule_restart(job, task, job->state.latest_failure.is_preemption);
            start_at_ms = shoal_max(start_at_ms, task->start_at_ms);
        }
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        task->start_at_ms = task->role->spec.serve ? task->start_at_ms : start_at_ms;
    }
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_RESTARTING, SHOAL_LOG_WARNING, nullptr,
                               "%s; restarting all tasks",
                               job->state.latest_failure.failure.summary);
    shoal_membership_reset(&job->state.membership);
    job->notices.slow_join_warned = false;
    job->state.evaluator_deadline_ms = SHOAL_NEVER;
    shoal_job_set_phase(job, SHOAL_PHASE_ALLOCATING);
}

/* A failure is normally reported together with the resulting restart or job failure. This
 * reports it earlier if the other tasks are slow to stop. */
static void warn_if_halt_is_slow(shoal_job *job)
{
    if (!job->notices.slow_halt_warned &&
        shoal_job_is_due(job, job->state.phase_at_ms + HALT_WARNING_DELAY_MS)) {
        job->notices.slow_halt_warned = true;
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING, nullptr,
                                   "%s; the other tasks have %g s to stop (--grace)",
                                   job->state.latest_failure.failure.summary,
                                   shoal_to_display_seconds(job->config.spec.grace_ms));
    }
}

void shoal_restart_advance_halting(shoal_job *job)
{
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (!task->role->spec.serve && task->state == SHOAL_TASK_RUNNING) {
            warn_if_halt_is_slow(job);
            return;
        }
    }
    if (can_restart_all(job)) {
        restart_all_tasks(job);
        return;
    }
    const shoal_task *exhausted = find_exhausted_task(job);
    if (exhausted != nullptr && exhausted->restarts_used > 0 &&
        !job->state.latest_failure.is_preemption) {
        announce_restarts_exhausted(job, exhausted);
    }
    shoal_shutdown_fail_with_latest(job);
}
