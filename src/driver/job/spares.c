#include "driver/job/spares.h"

#include "driver/job/task.h"

/* How soon a task can join, from the soonest. */
typedef enum readiness {
    READINESS_WAITING,  /* It is blocked in `open`. */
    READINESS_STARTING, /* Its program is running. */
    READINESS_ASSIGNED, /* It has a slot. */
    READINESS_UNASSIGNED,
    READINESS_NONE, /* It has been admitted, has ended, or is not desired. */
} readiness;

static bool is_waiting(const shoal_task *task)
{
    return task->attempt.member != nullptr && task->attempt.member->state == SHOAL_MEMBER_PENDING;
}

/* A member that has left keeps its position until its task exits, because it may have finished the
 * work, and then nobody may be admitted. */
static bool holds_position(const shoal_task *task)
{
    if (!task->desired || task->state != SHOAL_TASK_RUNNING ||
        !shoal_task_has_been_admitted(task)) {
        return false;
    }
    shoal_member_state state = task->attempt.member->state;
    return state == SHOAL_MEMBER_ACTIVE ||
           (state == SHOAL_MEMBER_LEFT && task->attempt.preemption_reason[0] == '\0');
}

/* The first view takes the lowest indexes and not the first to call `open`, so that its ranks equal
 * RANK as they do without spares. */
static readiness get_readiness(const shoal_job *job, const shoal_task *task)
{
    if (!task->desired || task->state > SHOAL_TASK_RUNNING) {
        return READINESS_NONE;
    }
    if (task->state == SHOAL_TASK_PENDING) {
        return task->slot != nullptr ? READINESS_ASSIGNED : READINESS_UNASSIGNED;
    }
    if (shoal_task_has_been_admitted(task)) {
        return READINESS_NONE;
    }
    if (task->attempt.cancelled || task->attempt.preemption_reason[0] != '\0') {
        return READINESS_UNASSIGNED; /* It must restart first. */
    }
    return is_waiting(task) && job->state.membership.formed ? READINESS_WAITING
                                                            : READINESS_STARTING;
}

static void set_spare(shoal_job *job, shoal_task *task, bool is_spare)
{
    bool was_spare = task->is_spare;
    task->is_spare = is_spare;
    job->changed |= is_spare != was_spare;
    if (!is_waiting(task) || task->attempt.member->is_spare == is_spare) {
        return;
    }
    task->attempt.member->is_spare = is_spare;
    if (is_spare) {
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_SPARE_READY, SHOAL_LOG_DEBUG, task,
                                   "%s %u is ready as a spare", task->role->spec.name, task->index);
    } else {
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_SPARE_PROMOTED, SHOAL_LOG_INFO, task,
                                   "%s %u, a spare, will join the group", task->role->spec.name,
                                   task->index);
    }
}

static void update_role(shoal_job *job, shoal_role *role)
{
    shoal_task *end = role->tasks + role->task_count;
    uint32_t position_count = 0;
    for (const shoal_task *task = role->tasks; task < end; task++) {
        position_count += holds_position(task);
    }
    for (readiness level = READINESS_WAITING; level < READINESS_NONE; level++) {
        for (shoal_task *task = role->tasks; task < end; task++) {
            if (get_readiness(job, task) == level) {
                set_spare(job, task, position_count++ >= role->target_count);
            }
        }
    }
}

void shoal_spares_update(shoal_job *job)
{
    /* The members that depart from an ending job leave no position to fill. */
    if (job->state.membership.join_error.code != SHOAL_OK) {
        return;
    }
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        if (job->state.roles[i].spec.spare_count > 0) {
            update_role(job, &job->state.roles[i]);
        }
    }
}

uint32_t shoal_spares_count_ready(const shoal_role *role)
{
    uint32_t count = 0;
    for (const shoal_task *task = role->tasks; task < role->tasks + role->task_count; task++) {
        count += task->is_spare && is_waiting(task);
    }
    return count;
}
