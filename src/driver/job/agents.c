#include "driver/job/agents.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/slots.h"
#include "driver/job/task.h"

/* Returns the number of GPUs that the slots of `offer` share. A managed slot is a container that
 * the scheduler has sized for its task, so it sets no limit. */
static uint32_t get_gpu_count(const shoal_job_spec *spec, const Shoal__Offer *offer)
{
    if (spec->slot_supply == SHOAL_SLOTS_MANAGED) {
        return UINT32_MAX;
    }
    return spec->gpus_per_agent > 0 ? spec->gpus_per_agent : offer->gpu_count;
}

/* Refuses an agent that has too few GPUs to fill its slots, whichever tasks it gets. */
static shoal_code check_gpus(const shoal_job_spec *spec, const Shoal__Offer *offer,
                             shoal_error *error)
{
    uint32_t gpus_per_slot = UINT32_MAX;
    for (const shoal_role_spec *role = spec->roles; role < spec->roles + spec->role_count; role++) {
        if (offer->role[0] == '\0' || strcmp(offer->role, role->name) == 0) {
            gpus_per_slot = (uint32_t)shoal_min(gpus_per_slot, role->gpus);
        }
    }
    uint32_t gpu_count = get_gpu_count(spec, offer);
    if (gpu_count / offer->n_ports < gpus_per_slot) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "the agent's slots need %zu GPUs (--gpus), but it has %u; offer fewer "
                          "slots or check its CUDA_VISIBLE_DEVICES",
                          offer->n_ports * gpus_per_slot, gpu_count);
    }
    return SHOAL_OK;
}

static shoal_code check_port(uint32_t port, shoal_error *error)
{
    if (port == 0 || port > UINT16_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "an agent must offer ports from 1 to %u, not %u", UINT16_MAX, port);
    }
    return SHOAL_OK;
}

static shoal_code check_offer(shoal_job *job, const Shoal__Offer *offer, bool is_remote,
                              shoal_error *error)
{
    if (offer->n_ports == 0 || offer->n_ports > SHOAL_TASKS_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "an agent must offer 1 to %u slots, not %zu", SHOAL_TASKS_MAX,
                          offer->n_ports);
    }
    for (size_t i = 0; i < offer->n_ports; i++) {
        SHOAL_TRY(check_port(offer->ports[i], error));
    }
    SHOAL_TRY(check_port(offer->master_port, error));
    if (job->state.agent_count >= SHOAL_TASKS_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "the job has reached its limit of %u agents", SHOAL_TASKS_MAX);
    }
    if (offer->role[0] != '\0' && shoal_job_find_role(job, offer->role) == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the job has no role %s", offer->role);
    }
    shoal_address address;
    if (!shoal_address_from_host(offer->address, 0, &address) ||
        shoal_address_is_wildcard(&address)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "an agent must offer a numeric address, not \"%s\"", offer->address);
    }
    if (is_remote && shoal_address_is_loopback(&address)) {
        return shoal_fail(
            error, SHOAL_FAILED_PRECONDITION,
            "the agent offers the loopback address %s, which other hosts cannot reach",
            offer->address);
    }
    return check_gpus(&job->config.spec, offer, error);
}

/* Until the first start, slots are reassigned from scratch, so that the task indexes of each
 * role have no gaps. */
static void handle_agents_changed(shoal_job *job)
{
    for (uint32_t i = 0; i < job->state.task_count && !job->state.has_started; i++) {
        shoal_slots_release(job, &job->state.tasks[i]);
        job->state.tasks[i].address[0] = job->state.tasks[i].host_name[0] = '\0';
    }
    job->state.slots_changed_at_ms = job->now_ms;
    job->notices.missing_slots_warned = false;
    job->changed = true;
}

shoal_code shoal_agents_add(shoal_job *job, const Shoal__Offer *offer, bool is_remote,
                            shoal_agent_record **out, shoal_error *error)
{
    SHOAL_TRY(check_offer(job, offer, is_remote, error));
    shoal_agent_record *agent = calloc(1, sizeof *agent + offer->n_ports * sizeof *agent->slots);
    if (agent == nullptr) {
        return shoal_fail_memory(error, "an agent record");
    }
    shoal_text_copy(agent->name, sizeof agent->name, offer->name);
    shoal_text_copy(agent->host_name, sizeof agent->host_name, offer->host_name);
    shoal_text_copy(agent->address, sizeof agent->address, offer->address);
    shoal_text_copy(agent->stable_host, sizeof agent->stable_host, offer->stable_host);
    agent->stable_task_index = offer->stable_task_index;
    agent->role = shoal_job_find_role(job, offer->role);
    agent->instance_id = offer->instance_id;
    agent->announcement_port = (uint16_t)offer->announcement_port;
    agent->master_port = (uint16_t)offer->master_port;
    agent->last_message_ms = job->now_ms;
    agent->gpu_count = get_gpu_count(&job->config.spec, offer);
    agent->slot_count = (uint32_t)offer->n_ports;
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        agent->slots[i] = (shoal_agent_slot){.agent = agent, .port = (uint16_t)offer->ports[i]};
    }
    DL_APPEND(job->state.agents, agent);
    job->state.agent_count++;
    handle_agents_changed(job);
    shoal_actions_record_event(
        &job->actions, SHOAL_EVENT_AGENT_JOINED,
        job->config.spec.slot_supply == SHOAL_SLOTS_DYNAMIC ? SHOAL_LOG_INFO : SHOAL_LOG_DEBUG,
        nullptr, "an agent on %s offers %u %s", agent->host_name, agent->slot_count,
        agent->slot_count == 1 ? "slot" : "slots");
    *out = agent;
    return SHOAL_OK;
}

/* Records `reason` as the preemption of the task running in `slot`, and returns that task.
 * Returns null if none is running there. */
static shoal_task *mark_preempted(const shoal_agent_slot *slot, const char *reason)
{
    shoal_task *task = slot->task;
    if (task == nullptr || task->state != SHOAL_TASK_RUNNING || task->attempt.exited) {
        return nullptr;
    }
    shoal_attempt *attempt = &task->attempt;
    if (attempt->preemption_reason[0] == '\0') {
        shoal_text_format(attempt->preemption_reason, sizeof attempt->preemption_reason,
                          "lost its slot: its agent %s", reason);
    }
    return task;
}

void shoal_agents_remove(shoal_job *job, shoal_agent_record *agent, shoal_code code,
                         const char *reason)
{
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        shoal_task *task = agent->slots[i].task;
        if (mark_preempted(&agent->slots[i], reason) != nullptr) {
            shoal_task_record_exit(job, task, &(Shoal__Exited){.status = 1});
        }
        if (task != nullptr) {
            shoal_slots_release(job, task);
        }
    }
    shoal_error status;
    shoal_error_set(&status, code, "the agent on %s %s", agent->host_name, reason);
    job->actions.end_stream(job->actions.context, agent->stream, &status);
    job->actions.record_event(
        job->actions.context,
        &(shoal_event){.kind = SHOAL_EVENT_AGENT_GONE,
                       .level = code == SHOAL_OK ? SHOAL_LOG_DEBUG : SHOAL_LOG_WARNING,
                       .text = status.message,
                       .agent_name = agent->name});
    DL_DELETE(job->state.agents, agent);
    job->state.agent_count--;
    free(agent);
    handle_agents_changed(job);
}

void shoal_agents_withdraw(shoal_job *job, shoal_agent_record *agent, const char *reason)
{
    shoal_text_copy(agent->withdraw_reason, sizeof agent->withdraw_reason,
                    reason[0] != '\0' ? reason : "has withdrawn");
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        shoal_task *task = mark_preempted(&agent->slots[i], agent->withdraw_reason);
        if (task != nullptr) {
            shoal_task_stop(job, task, SIGTERM);
        }
    }
    handle_agents_changed(job);
}

void shoal_agents_check_timeouts(shoal_job *job)
{
    uint64_t timeout_ms = job->config.spec.heartbeat_timeout_ms;
    for (shoal_agent_record *agent = job->state.agents, *next; agent != nullptr; agent = next) {
        next = agent->next;
        if (job->now_ms - agent->last_message_ms >= timeout_ms ||
            (agent->reconnect_by_ms != 0 && job->now_ms >= agent->reconnect_by_ms)) {
            char reason[64];
            shoal_text_format(reason, sizeof reason, "sent no heartbeat for %g s",
                              shoal_to_display_seconds(timeout_ms));
            shoal_agents_remove(job, agent, SHOAL_UNAVAILABLE,
                                agent->stream != nullptr ? reason
                                                         : "did not reconnect to the driver");
        }
    }
}

void shoal_agents_remove_idle(shoal_job *job)
{
    bool releases_surplus =
        job->config.spec.slot_supply == SHOAL_SLOTS_MANAGED && job->state.has_started;
    for (shoal_agent_record *agent = job->state.agents, *next; agent != nullptr; agent = next) {
        next = agent->next;
        bool is_idle = agent->used_count == 0 && !agent->has_unsent_output;
        if (is_idle && agent->withdraw_reason[0] != '\0') {
            shoal_agents_remove(job, agent, SHOAL_OK, agent->withdraw_reason);
        } else if (is_idle && releases_surplus) {
            shoal_agents_remove(job, agent, SHOAL_OK, "is not needed");
        }
    }
}
