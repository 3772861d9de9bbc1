#include "driver/job/external_tasks.h"

#include <string.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/shutdown.h"
#include "driver/job/task.h"

static void advance_task(shoal_job *job, shoal_task *task)
{
    const shoal_member_record *member = task->attempt.member;
    if (task->state != SHOAL_TASK_RUNNING || !shoal_member_has_departed(member)) {
        return;
    }
    shoal_task_record_exit(job, task,
                           &(Shoal__Exited){.status = member->state != SHOAL_MEMBER_LEFT});
    shoal_task_advance(job, task);
    if (task->state == SHOAL_TASK_FAILED && job->state.first_failure.order == 0) {
        job->state.first_failure = job->state.latest_failure;
    }
    if (task->state == SHOAL_TASK_COMPLETED && member->admitted && job->config.spec.elastic) {
        job->state.has_completed_member = true;
        shoal_shutdown_reject_joins(job);
    }
}

shoal_code shoal_external_tasks_check_join(shoal_job *job, const Shoal__Join *join,
                                           shoal_task **out, shoal_error *error)
{
    shoal_role *role = &job->state.roles[0];
    uint32_t limit = job->config.spec.elastic ? SHOAL_TASKS_MAX : role->spec.count;
    if (strcmp(join->role, role->spec.name) != 0 || join->task_index >= limit) {
        return shoal_fail(error, SHOAL_NOT_FOUND,
                          "the job has no task %s %u: its tasks are %s 0 to %u", join->role,
                          join->task_index, role->spec.name, limit - 1);
    }
    for (; role->task_count <= join->task_index; role->task_count++) {
        job->state.tasks[job->state.task_count++] =
            (shoal_task){.role = role, .index = role->task_count};
    }
    shoal_task *task = &role->tasks[join->task_index];
    shoal_member_record *previous = task->attempt.member;
    if (task->state == SHOAL_TASK_RUNNING) {
        if (join->attempt <= task->attempt.number) {
            return shoal_fail(error, SHOAL_ALREADY_EXISTS, "%s already has the group open",
                              previous->description);
        }
        shoal_membership_evict(&job->state.membership, previous, "attempt %u has replaced it",
                               join->attempt);
        advance_task(job, task);
    }
    job->state.may_finish_drain = true;
    *out = task;
    return SHOAL_OK;
}

/* The launcher may restart the tasks of a fixed-size group, as torchrun does; they then form a
 * new first view. */
static void advance_first_view(shoal_job *job)
{
    shoal_membership *membership = &job->state.membership;
    const shoal_membership_options *options = &membership->options;
    if (membership->pending_count == 0 || (membership->formed && options->elastic)) {
        return;
    }
    if (membership->pending_count >= options->max_size ||
        (membership->pending_count >= options->min_size &&
         shoal_job_is_due(job, membership->last_join_ms + job->config.spec.gather_ms))) {
        shoal_membership_reset(membership);
        shoal_membership_form_first_view(membership);
        shoal_job_set_phase(job, SHOAL_PHASE_RUNNING);
    } else if (shoal_job_is_due(job,
                                membership->last_join_ms + job->config.spec.start_timeout_ms)) {
        shoal_shutdown_fail(job, SHOAL_DEADLINE_EXCEEDED,
                            "open timed out after %g s: only %u of %u members joined",
                            shoal_to_display_seconds(job->config.spec.start_timeout_ms),
                            membership->pending_count, options->min_size);
    }
}

static void advance_group(shoal_job *job)
{
    const shoal_membership *membership = &job->state.membership;
    const shoal_member_record *failed = membership->active_count == 0
                                            ? shoal_membership_find_uncovered_failure(membership)
                                            : nullptr;
    if (membership->group_error.code == SHOAL_DATA_LOSS ||
        (failed != nullptr && job->config.spec.elastic && !job->state.has_completed_member &&
         membership->group_error.code == SHOAL_OK)) {
        shoal_shutdown_fail_with_lost_state(job);
    } else if (membership->below_min_size &&
               shoal_job_is_due(job, membership->below_min_size_since_ms +
                                         job->config.spec.start_timeout_ms)) {
        shoal_shutdown_fail(job, SHOAL_DEADLINE_EXCEEDED,
                            "the job needs %u members, and has had only %u for %g s",
                            membership->options.min_size, membership->active_count,
                            shoal_to_display_seconds(job->config.spec.start_timeout_ms));
    } else if (job->config.spec.elastic && membership->group_error.code != SHOAL_OK) {
        shoal_membership_reject_joins(&job->state.membership, &membership->group_error);
    }
    if (job->state.draining && !job->state.may_finish_drain &&
        shoal_job_is_due(job, job->state.phase_at_ms + job->config.spec.start_timeout_ms)) {
        shoal_shutdown_fail(job, SHOAL_DEADLINE_EXCEEDED, "no member joined within %g s",
                            shoal_to_display_seconds(job->config.spec.start_timeout_ms));
    }
    if (job->state.draining && job->state.may_finish_drain &&
        membership->active_count + membership->pending_count == 0) {
        if (membership->group_error.code != SHOAL_OK) {
            shoal_shutdown_fail(job, membership->group_error.code, "%s",
                                membership->group_error.message);
        } else if (failed != nullptr) {
            shoal_shutdown_fail_with_uncovered(job, SHOAL_UNAVAILABLE, failed);
        }
        shoal_shutdown_succeed(job);
    }
}

void shoal_external_tasks_advance(shoal_job *job)
{
    if (job->state.phase == SHOAL_PHASE_STOPPING) {
        shoal_membership_cancel_all(&job->state.membership, &job->state.membership.join_error);
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        advance_task(job, &job->state.tasks[i]);
    }
    if (job->state.phase == SHOAL_PHASE_STOPPING) {
        shoal_shutdown_advance(job);
    } else {
        advance_first_view(job);
        advance_group(job);
    }
}
