#include "driver/job/takeover.h"

#include "base/error.h"
#include "driver/job/task.h"
#include "driver/job/task_start.h"
#include "driver/members/resumption.h"

void shoal_takeover_begin(shoal_job *job)
{
    job->state.membership.now_ms = job->now_ms;
    for (shoal_agent_record *agent = job->state.agents; agent != nullptr; agent = agent->next) {
        agent->last_message_ms = job->now_ms;
        agent->reconnect_by_ms = job->now_ms + job->config.spec.heartbeat_timeout_ms;
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_member_record *member = job->state.tasks[i].attempt.member;
        if (member != nullptr) {
            member->last_message_ms = job->now_ms;
            member->activity.window_start = member->activity.totals;
        }
    }
    job->may_be_cut_off = true; /* Until a peer reaches this driver. */
    job->changed = true;
}

void shoal_takeover_detach(const shoal_job *job, void **stream)
{
    if (*stream != nullptr) {
        job->actions.detach_stream(job->actions.context, *stream);
        *stream = nullptr;
    }
}

/* ---- Agents ---- */

shoal_agent_record *shoal_takeover_find_agent(const shoal_job *job, uint64_t instance_id)
{
    shoal_agent_record *agent = instance_id != 0 ? job->state.agents : nullptr;
    while (agent != nullptr && agent->instance_id != instance_id) {
        agent = agent->next;
    }
    return agent;
}

/* Returns the task whose exit the driver awaits in `slot`, or null. */
static shoal_task *get_running_task(const shoal_agent_slot *slot)
{
    shoal_task *task = slot->task;
    return task != nullptr && task->state == SHOAL_TASK_RUNNING && !task->attempt.exited ? task
                                                                                         : nullptr;
}

static void repeat_commands(shoal_job *job, shoal_agent_record *agent, const Shoal__Offer *offer)
{
    agent->cluster_version = 0;
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        shoal_task *task = get_running_task(&agent->slots[i]);
        if (task == nullptr) {
            continue;
        }
        if (offer->start_counts[i] != agent->slots[i].start_count) {
            shoal_task_repeat_start(job, task);
        }
        shoal_task_repeat_stop(job, task);
    }
}

shoal_code shoal_takeover_attach_agent(shoal_job *job, shoal_agent_record *agent,
                                       const Shoal__Offer *offer, Shoal__Accept *accept,
                                       void *stream, shoal_error *error)
{
    if (offer->n_start_counts != agent->slot_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "Offer.start_counts has %zu elements, but the agent has %u slots",
                          offer->n_start_counts, agent->slot_count);
    }
    shoal_takeover_detach(job, &agent->stream);
    agent->stream = stream;
    agent->last_message_ms = job->now_ms;
    agent->may_reconnect = true;
    agent->reconnect_by_ms = 0;
    agent->has_refused = false;

    uint32_t adopted_slots[SHOAL_TASKS_MAX];
    accept->adopted_slots = adopted_slots;
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        if (get_running_task(&agent->slots[i]) != nullptr &&
            offer->start_counts[i] == agent->slots[i].start_count) {
            adopted_slots[accept->n_adopted_slots++] = i;
        }
    }
    shoal_job_send_to_agent(job, agent, &SHOAL_TO_AGENT(ACCEPT, accept, accept));
    accept->adopted_slots = nullptr;
    repeat_commands(job, agent, offer);
    return SHOAL_OK;
}

/* ---- Members ---- */

shoal_member_record *shoal_takeover_find_member(shoal_job *job, const Shoal__Join *join)
{
    const shoal_role *role = shoal_job_find_role(job, join->role);
    shoal_member_record *member = role != nullptr && join->task_index < role->task_count
                                      ? role->tasks[join->task_index].attempt.member
                                      : nullptr;
    return member != nullptr && join->instance_id != 0 && member->instance_id == join->instance_id
               ? member
               : nullptr;
}

bool shoal_takeover_attach_member(shoal_job *job, shoal_member_record *member,
                                  const Shoal__Join *join, void *stream)
{
    if (shoal_member_has_departed(member)) {
        shoal_error status;
        shoal_member_record_get_final_status(member, &status);
        job->actions.end_stream(job->actions.context, stream, &status);
        return false;
    }
    shoal_takeover_detach(job, &member->stream);
    shoal_resumption_attach(&job->state.membership, member, join, stream);
    return true;
}
