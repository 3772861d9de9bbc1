#include "driver/job/admission.h"

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/shutdown.h"
#include "driver/job/task.h"
#include "driver/members/straggler.h"

shoal_code shoal_admission_check_join(shoal_job *job, const Shoal__Join *join, shoal_task **out,
                                      shoal_error *error)
{
    shoal_role *role = shoal_job_find_role(job, join->role);
    if (role == nullptr || join->task_index >= role->task_count) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "the job has no task %s %u", join->role,
                          join->task_index);
    }
    shoal_task *task = &role->tasks[join->task_index];
    const shoal_attempt *attempt = &task->attempt;
    const shoal_member_record *previous = attempt->member;
    if (!role->in_group) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "%s %u cannot join the group: only the chief and the workers can",
                          join->role, join->task_index);
    }
    if (task->state != SHOAL_TASK_RUNNING || attempt->number != join->attempt || attempt->exited ||
        (previous != nullptr && previous->state == SHOAL_MEMBER_EVICTED)) {
        return shoal_fail(error, SHOAL_UNAVAILABLE,
                          "attempt %u of %s %u is not a running attempt of the job", join->attempt,
                          join->role, join->task_index);
    }
    if (previous != nullptr && !shoal_member_has_departed(previous)) {
        return shoal_fail(error, SHOAL_ALREADY_EXISTS, "%s already has the group open",
                          previous->description);
    }
    if (!task->desired ||
        (attempt->cancelled && job->state.membership.join_error.code == SHOAL_OK)) {
        return shoal_fail(error, SHOAL_CANCELLED, SHOAL_SCALED_DOWN_MESSAGE);
    }
    if (job->config.spec.elastic && shoal_task_has_been_admitted(task)) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "%s has left the group, and a task of an elastic job can join only once",
                          previous->description);
    }
    *out = task;
    return SHOAL_OK;
}

static void list_unjoined_tasks(shoal_job *job, shoal_name_list *names)
{
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (shoal_task_blocks_first_view(task)) {
            char name[384];
            shoal_text_format(name, sizeof name, "%s %u (pid %u on %s)", task->role->spec.name,
                              task->index, task->attempt.pid, task->host_name);
            shoal_name_list_add(names, name);
        }
    }
}

/* This can form a view more than once: all tasks of a fixed-size job may close and reopen the
 * group. */
void shoal_admission_advance(shoal_job *job)
{
    shoal_membership *membership = &job->state.membership;
    if ((membership->formed && job->config.spec.elastic) ||
        shoal_membership_count_joining(membership) == 0) {
        return;
    }
    bool is_complete = true;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        is_complete &= !shoal_task_blocks_first_view(task);
    }
    if (is_complete) {
        shoal_membership_reset(membership);
        shoal_membership_form_first_view(membership);
        return;
    }
    uint64_t join_timeout_ms =
        shoal_min(job->config.spec.timeout_ms, job->config.spec.start_timeout_ms);
    shoal_name_list unjoined = {};
    if (shoal_job_is_due(job, membership->last_join_ms + join_timeout_ms)) {
        list_unjoined_tasks(job, &unjoined);
        shoal_shutdown_fail(
            job, SHOAL_DEADLINE_EXCEEDED, "open timed out after %g s: it waited for %s",
            shoal_to_display_seconds(join_timeout_ms), shoal_name_list_format(&unjoined));
    } else if (!job->notices.slow_join_warned &&
               shoal_job_is_due(job, membership->last_join_ms + SHOAL_STRAGGLER_WARNING_MS)) {
        job->notices.slow_join_warned = true;
        list_unjoined_tasks(job, &unjoined);
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING, nullptr,
                                   "open has waited %g s for %s",
                                   shoal_to_display_seconds(SHOAL_STRAGGLER_WARNING_MS),
                                   shoal_name_list_format(&unjoined));
    }
}
