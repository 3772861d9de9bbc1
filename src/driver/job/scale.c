#include "driver/job/scale.h"

#include "base/error.h"

static bool counts_toward_size(const shoal_task *task)
{
    return task->desired && task->state <= SHOAL_TASK_RUNNING;
}

static bool has_active_member(const shoal_task *task)
{
    return task->attempt.member != nullptr && task->attempt.member->state == SHOAL_MEMBER_ACTIVE;
}

static void mark_desired(shoal_task *task)
{
    task->desired = true;
    if (has_active_member(task)) {
        task->attempt.member->removal_requested = false;
    } else if (task->state != SHOAL_TASK_RUNNING) {
        task->state = SHOAL_TASK_PENDING;
        task->restarts_used = task->quick_failures = 0;
    }
}

static void mark_undesired(shoal_job *job, shoal_task *task)
{
    shoal_member_record *member = task->attempt.member;
    task->desired = false;
    if (has_active_member(task)) {
        member->removal_requested = true;
    } else if (member != nullptr && member->state == SHOAL_MEMBER_PENDING) {
        shoal_error status;
        shoal_error_set(&status, SHOAL_CANCELLED, SHOAL_SCALED_DOWN_MESSAGE);
        shoal_membership_cancel_member(&job->state.membership, member, &status);
    }
}

static shoal_code check_scale_request(const shoal_job *job, const shoal_role *role, uint32_t count,
                                      shoal_error *error)
{
    if (!job->config.spec.elastic || role == nullptr || !role->in_group ||
        job->config.spec.slot_supply == SHOAL_SLOTS_NONE) {
        return shoal_fail(
            error, SHOAL_FAILED_PRECONDITION,
            "the job has a fixed size: only a job started with -n MIN:MAX can be scaled");
    }
    if (count < role->spec.min_count || count > role->spec.count) {
        return shoal_fail(error, SHOAL_OUT_OF_RANGE, "the job can have %u to %u workers, not %u",
                          role->spec.min_count, role->spec.count, count);
    }
    if (job->state.membership.join_error.code != SHOAL_OK) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "cannot scale a job that is ending");
    }
    return SHOAL_OK;
}

/* Removes the active members beyond `target_count`, from the highest index. Without this, the
 * spares would be removed in their stead. */
static void remove_excess_members(shoal_job *job, shoal_role *role)
{
    uint32_t member_count = 0;
    for (shoal_task *task = role->tasks; task < role->tasks + role->task_count; task++) {
        if (task->desired && has_active_member(task) && ++member_count > role->target_count) {
            mark_undesired(job, task);
        }
    }
}

/* Makes `count` tasks desired, or as many as can be, and returns their number. */
static uint32_t set_desired_count(shoal_job *job, shoal_role *role, uint32_t count)
{
    uint32_t current = 0;
    uint32_t member_count = 0;
    for (shoal_task *task = role->tasks; task < role->tasks + role->task_count; task++) {
        task->desired = counts_toward_size(task);
        current += task->desired;
        member_count += task->desired && has_active_member(task);
    }
    for (uint32_t i = 0; i < role->task_count && current < count; i++) {
        shoal_task *task = &role->tasks[i];
        bool is_excess_member = has_active_member(task) && member_count >= role->target_count;
        if (!task->desired && task->state != SHOAL_TASK_COMPLETED && !is_excess_member) {
            mark_desired(task);
            current++;
            member_count += has_active_member(task);
        }
    }
    /* Remove tasks that are not running first, and within each pass the highest index first. */
    for (int skip_running = 1; skip_running >= 0; skip_running--) {
        for (uint32_t i = role->task_count; i-- > 0 && current > count;) {
            shoal_task *task = &role->tasks[i];
            if (task->desired && !(skip_running && task->state == SHOAL_TASK_RUNNING)) {
                mark_undesired(job, task);
                current--;
            }
        }
    }
    return current;
}

shoal_code shoal_scale_workers(shoal_job *job, uint32_t count, shoal_error *error)
{
    shoal_role *role = shoal_job_find_role(job, "worker");
    SHOAL_TRY(check_scale_request(job, role, count, error));

    role->target_count = count;
    remove_excess_members(job, role);
    uint32_t task_count = set_desired_count(job, role, count + role->spec.spare_count);
    uint32_t current = shoal_min(task_count, count);
    job->changed = true;
    job->notices.missing_slots_warned = false;
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_SCALED, SHOAL_LOG_INFO, nullptr,
                               "scaling the job to %u %s", current,
                               current == 1 ? "worker" : "workers");
    return SHOAL_OK;
}
