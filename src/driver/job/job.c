/* The entry points of the job's state machine.
 *
 * Each event only records a fact. reconcile_job() then compares the recorded state with the desired
 * state and acts on the difference. The result therefore does not depend on whether a task's
 * failure is reported first by its member's stream or by its agent. */
#include "driver/job/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/admission.h"
#include "driver/job/agents.h"
#include "driver/job/clock.h"
#include "driver/job/external_tasks.h"
#include "driver/job/job_state.h"
#include "driver/job/policy.h"
#include "driver/job/replication.h"
#include "driver/job/scale.h"
#include "driver/job/shutdown.h"
#include "driver/job/spares.h"
#include "driver/job/takeover.h"
#include "driver/job/task.h"

static constexpr uint64_t INTERVAL_MS_MAX = 500;
static constexpr uint64_t INTERVALS_PER_TIMEOUT = 5;

/* Several reconnection attempts, in case it was only a firewall that refused the driver. */
static constexpr uint64_t REFUSED_AGENT_TIMEOUT_MS = 2000;

static bool has_external_tasks(const shoal_job *job)
{
    return job->config.spec.slot_supply == SHOAL_SLOTS_NONE;
}

/* Orders roles as RANK requires: the chief, the workers, then the roles outside the group. */
static int get_role_precedence(const shoal_role_spec *role)
{
    return !shoal_role_is_in_group(role) ? 2 : strcmp(role->name, "chief") != 0;
}

static void init_roles_and_tasks(shoal_job *job)
{
    shoal_role *role = job->state.roles;
    for (int precedence = 0; precedence <= 2; precedence++) {
        for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
            const shoal_role_spec *spec = &job->config.spec.roles[i];
            if (get_role_precedence(spec) == precedence) {
                *role++ = (shoal_role){.spec = *spec,
                                       .in_group = shoal_role_is_in_group(spec),
                                       .is_evaluator =
                                           !spec->serve && strcmp(spec->name, "evaluator") == 0,
                                       .tasks = job->state.tasks + job->state.task_count,
                                       .task_count = spec->count + spec->spare_count,
                                       .target_count = spec->count};
                job->state.task_count += spec->count + spec->spare_count;
            }
        }
    }
    role = job->state.roles;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        role += task == role->tasks + role->task_count;
        task->role = role;
        task->index = (uint32_t)(task - role->tasks);
        task->desired = true;
    }
}

static shoal_code init_job(shoal_job *job, shoal_error *error)
{
    const shoal_job_spec *spec = &job->config.spec;
    shoal_membership_options options = {.actions = &job->actions,
                                        .elastic = spec->elastic,
                                        .heartbeat_interval_ms = job->config.heartbeat_interval_ms,
                                        .heartbeat_timeout_ms = spec->heartbeat_timeout_ms,
                                        .timeout_ms = spec->timeout_ms,
                                        .driver_timeout_ms = spec->driver_timeout_ms};
    size_t capacity = 0;
    for (uint32_t i = 0; i < spec->role_count; i++) {
        capacity += spec->roles[i].count + spec->roles[i].spare_count;
        if (shoal_role_is_in_group(&spec->roles[i])) {
            options.min_size += spec->roles[i].min_count;
            options.max_size += spec->roles[i].count;
        }
    }
    SHOAL_TRY(shoal_membership_init(&job->state.membership, &options, error));

    /* An external launcher may give replacement tasks new indexes. */
    capacity = has_external_tasks(job) && spec->elastic ? SHOAL_TASKS_MAX : shoal_max(capacity, 1);
    job->state.tasks = calloc(capacity, sizeof *job->state.tasks);
    job->cluster_addresses = calloc(capacity, sizeof *job->cluster_addresses);
    if (job->state.tasks == nullptr || job->cluster_addresses == nullptr) {
        return shoal_fail_memory(error, "the job's tasks");
    }
    init_roles_and_tasks(job);
    return shoal_replication_init(job, error);
}

shoal_code shoal_job_new(const shoal_job_spec *spec, const shoal_actions *actions, uint64_t now_ms,
                         shoal_job **out, shoal_error *error)
{
    SHOAL_TRY(shoal_job_spec_check(spec, error));
    shoal_job *job = calloc(1, sizeof *job);
    if (job == nullptr) {
        return shoal_fail_memory(error, "a job");
    }
    job->config.spec = *spec;
    shoal_text_copy(job->config.id, sizeof job->config.id, spec->id != nullptr ? spec->id : "");
    shoal_text_copy(job->config.name, sizeof job->config.name,
                    spec->name != nullptr ? spec->name : "");
    shoal_text_copy(job->config.backend, sizeof job->config.backend,
                    spec->backend != nullptr ? spec->backend : "");
    job->config.spec.id = job->config.id;
    job->config.spec.name = job->config.name;
    job->config.spec.backend = job->config.backend;
    job->actions = *actions;
    job->monotonic_ms = now_ms;
    job->config.heartbeat_interval_ms = shoal_min(
        INTERVAL_MS_MAX, shoal_divide_up(spec->heartbeat_timeout_ms, INTERVALS_PER_TIMEOUT));
    job->state.evaluator_deadline_ms = SHOAL_NEVER;

    shoal_code code = init_job(job, error);
    if (code != SHOAL_OK) {
        shoal_job_free(job);
        return code;
    }
    *out = job;
    return SHOAL_OK;
}

void shoal_job_free(shoal_job *job)
{
    if (job == nullptr) {
        return;
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_member_record_release_from_task(job->state.tasks[i].attempt.member);
        free(job->state.tasks[i].attempt.stderr_tail);
    }
    shoal_membership_destroy(&job->state.membership);
    for (shoal_agent_record *agent = job->state.agents, *next; agent != nullptr; agent = next) {
        next = agent->next;
        free(agent);
    }
    shoal_replication_clear(job);
    free(job->state.tasks);
    free(job->cluster_addresses);
    free(job);
}

const shoal_job_result *shoal_job_get_result(const shoal_job *job)
{
    return job->state.phase == SHOAL_PHASE_ENDED ? &job->state.result : nullptr;
}

/* ---- Reconciliation. ---- */

uint64_t shoal_job_get_deadline_ms(const shoal_job *job)
{
    return shoal_job_clock_to_monotonic_ms(job,
                                           shoal_min(job->wake_at_ms, job->timeout_check_at_ms));
}

/* Repeats until nothing changes. A pass is linear in the number of tasks, so heartbeats and most
 * Reports do not set `changed`. */
static void reconcile_job(shoal_job *job)
{
    while ((job->changed || job->state.membership.changed) &&
           job->state.phase != SHOAL_PHASE_ENDED) {
        job->changed = job->state.membership.changed = false;
        job->wake_at_ms = SHOAL_NEVER;
        shoal_spares_update(job);
        shoal_membership_reconcile(&job->state.membership);
        if (has_external_tasks(job)) {
            shoal_external_tasks_advance(job);
        } else {
            shoal_policy_advance(job);
        }
    }
}

void shoal_job_tick(shoal_job *job, uint64_t now_ms)
{
    shoal_job_clock_advance(job, now_ms);
    if (job->now_ms >= job->timeout_check_at_ms) {
        job->timeout_check_at_ms = job->now_ms + job->config.heartbeat_interval_ms;
        shoal_agents_check_timeouts(job);
        shoal_membership_check_timeouts(&job->state.membership);
    }
    job->wake_at_ms = SHOAL_NEVER;
    job->changed = true;
    reconcile_job(job);
}

void shoal_job_begin_term(shoal_job *job, uint64_t term)
{
    bool is_takeover = job->state.term != 0;
    job->state.term = job->state.membership.options.term = term;
    if (is_takeover) {
        shoal_takeover_begin(job);
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_TAKEOVER, SHOAL_LOG_INFO, nullptr,
                                   "a new driver has taken over the job (term %" PRIu64 ")", term);
        reconcile_job(job);
    }
}

/* ---- Members. ---- */

shoal_code shoal_job_on_member_join(shoal_job *job, uint64_t now_ms, const Shoal__Join *join,
                                    void *stream, bool is_remote, shoal_member_record **out,
                                    shoal_error *error)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    shoal_member_record *member = shoal_takeover_find_member(job, join);
    if (member != nullptr) {
        *out = shoal_takeover_attach_member(job, member, join, stream) ? member : nullptr;
        return SHOAL_OK;
    }
    if (join->admitted) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "attempt %u of %s %u was removed from the job",
                          join->attempt, join->role, join->task_index);
    }
    SHOAL_TRY(shoal_member_record_new(join, &member, error));
    member->stream = stream;
    member->is_remote = is_remote;

    shoal_task *task = nullptr;
    shoal_code code = has_external_tasks(job)
                          ? shoal_external_tasks_check_join(job, join, &task, error)
                          : shoal_admission_check_join(job, join, &task, error);
    if (code == SHOAL_OK) {
        code = shoal_membership_join(&job->state.membership, member, error);
    }
    if (code == SHOAL_OK) {
        shoal_task_attach_member(job, task, member, join->attempt);
        *out = member;
    } else {
        shoal_member_record_release_from_task(member);
    }
    reconcile_job(job);
    return code;
}

void shoal_job_on_member_message(shoal_job *job, uint64_t now_ms, shoal_member_record *member,
                                 const Shoal__FromMember *message)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    shoal_membership_receive(&job->state.membership, member, message);
    reconcile_job(job);
}

void shoal_job_on_member_disconnect(shoal_job *job, uint64_t now_ms, shoal_member_record *member)
{
    shoal_job_clock_advance(job, now_ms);
    if (member->may_reconnect || job->now_ms < job->reconnection_ends_at_ms) {
        shoal_takeover_detach(job, &member->stream);
        return;
    }
    shoal_membership_mark_lost(&job->state.membership, member);
    reconcile_job(job);
}

/* ---- Agents. ---- */

shoal_code shoal_job_on_agent_offer(shoal_job *job, uint64_t now_ms, const Shoal__Offer *offer,
                                    Shoal__Accept *accept, void *stream, bool is_remote,
                                    shoal_agent_record **out, shoal_error *error)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    if (has_external_tasks(job)) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "this driver does not accept agents: another program starts its tasks");
    }
    accept->job_id = job->config.id;
    accept->job_name = job->config.name;
    accept->heartbeat_interval_ms = job->config.heartbeat_interval_ms;
    accept->heartbeat_timeout_ms = job->config.spec.heartbeat_timeout_ms;
    accept->grace_ms = job->config.spec.grace_ms;
    accept->term = job->state.term;
    accept->driver_timeout_ms = job->config.spec.driver_timeout_ms;

    shoal_agent_record *known = shoal_takeover_find_agent(job, offer->instance_id);
    if (known != nullptr) {
        SHOAL_TRY(shoal_takeover_attach_agent(job, known, offer, accept, stream, error));
        *out = known;
        return SHOAL_OK;
    }
    if (job->state.phase >= SHOAL_PHASE_STOPPING) {
        return shoal_fail(error, SHOAL_CANCELLED, "the job has ended");
    }
    if (offer->term != 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "this agent was removed from the job");
    }
    SHOAL_TRY(shoal_agents_add(job, offer, is_remote, out, error));
    (*out)->stream = stream;
    shoal_job_send_to_agent(job, *out, &SHOAL_TO_AGENT(ACCEPT, accept, accept));
    reconcile_job(job);
    return SHOAL_OK;
}

/* Returns the task running in the agent's slot with index `slot`, or null. */
static shoal_task *find_running_task(const shoal_agent_record *agent, uint32_t slot)
{
    shoal_task *task = slot < agent->slot_count ? agent->slots[slot].task : nullptr;
    return task != nullptr && task->state == SHOAL_TASK_RUNNING && !task->attempt.exited ? task
                                                                                         : nullptr;
}

void shoal_job_on_agent_message(shoal_job *job, uint64_t now_ms, shoal_agent_record *agent,
                                const Shoal__FromAgent *message)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    agent->last_message_ms = job->now_ms;
    agent->may_reconnect = false;
    shoal_task *task = nullptr;
    switch (message->message_case) {
    case SHOAL__FROM_AGENT__MESSAGE_HEARTBEAT:
        job->changed |= agent->has_unsent_output && !message->heartbeat->has_unsent_output;
        agent->has_unsent_output = message->heartbeat->has_unsent_output;
        shoal_job_send_to_agent(job, agent,
                                &SHOAL_TO_AGENT(HEARTBEAT, heartbeat, message->heartbeat));
        break;
    case SHOAL__FROM_AGENT__MESSAGE_STARTED:
        task = find_running_task(agent, message->started->slot);
        if (task != nullptr && task->attempt.pid == 0) {
            shoal_text_copy(task->attempt.gpus, sizeof task->attempt.gpus, message->started->gpus);
            shoal_task_record_start(job, task, message->started->pid);
        }
        break;
    case SHOAL__FROM_AGENT__MESSAGE_EXITED:
        agent->has_unsent_output = message->exited->has_unsent_output;
        task = find_running_task(agent, message->exited->slot);
        if (task != nullptr) {
            shoal_task_record_exit(job, task, message->exited);
        }
        break;
    case SHOAL__FROM_AGENT__MESSAGE_WITHDRAW:
        shoal_agents_withdraw(job, agent, message->withdraw->reason);
        break;
    case SHOAL__FROM_AGENT__MESSAGE_OUTPUT:
        break;
    default:
        shoal_agents_remove(job, agent, SHOAL_INVALID_ARGUMENT, "sent an unexpected message type");
    }
    reconcile_job(job);
}

void shoal_job_on_agent_disconnect(shoal_job *job, uint64_t now_ms, shoal_agent_record *agent)
{
    shoal_job_clock_advance(job, now_ms);
    if (agent->may_reconnect || job->now_ms < job->reconnection_ends_at_ms) {
        shoal_takeover_detach(job, &agent->stream);
        return;
    }
    shoal_agents_remove(job, agent, SHOAL_UNAVAILABLE, "lost its connection to the driver");
    reconcile_job(job);
}

void shoal_job_on_agent_refusal(shoal_job *job, uint64_t now_ms, uint64_t instance_id)
{
    shoal_job_clock_advance(job, now_ms);
    shoal_agent_record *agent = shoal_takeover_find_agent(job, instance_id);
    if (agent != nullptr && agent->stream == nullptr) {
        agent->has_refused = true;
        agent->reconnect_by_ms =
            shoal_min(agent->reconnect_by_ms, job->now_ms + REFUSED_AGENT_TIMEOUT_MS);
    }
}

/* ---- Replicated servers. ---- */

shoal_code shoal_job_on_server_open(shoal_job *job, uint64_t now_ms,
                                    const Shoal__ServerReport *report, void *stream,
                                    shoal_task **out, shoal_error *error)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    shoal_code code = shoal_replication_attach_server(job, report, stream, out, error);
    reconcile_job(job);
    return code;
}

void shoal_job_on_server_report(shoal_job *job, uint64_t now_ms, shoal_task *server,
                                const Shoal__ServerReport *report)
{
    shoal_job_clock_advance_on_message(job, now_ms);
    shoal_replication_handle_report(job, server, report);
    reconcile_job(job);
}

/* The server may reconnect. Its agent reports an exit, and a timeout any other failure. */
void shoal_job_on_server_disconnect(shoal_task *server)
{
    server->server_stream = nullptr;
}

/* ---- Job control. ---- */

void shoal_job_stop(shoal_job *job, uint64_t now_ms, int signal)
{
    shoal_job_clock_advance(job, now_ms);
    shoal_shutdown_stop(job, signal);
    reconcile_job(job);
}

void shoal_job_fail(shoal_job *job, uint64_t now_ms, const shoal_error *cause)
{
    shoal_job_clock_advance(job, now_ms);
    shoal_shutdown_fail(job, cause->code, "%s", cause->message);
    reconcile_job(job);
}

void shoal_job_signal(shoal_job *job, int signal)
{
    Shoal__Signal request = SHOAL__SIGNAL__INIT;
    request.signal = (uint32_t)signal;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        const shoal_task *task = &job->state.tasks[i];
        /* A spare may have no handler yet, or would act on the signal long after it was sent. */
        if (task->state == SHOAL_TASK_RUNNING && task->slot != nullptr && !task->is_spare) {
            request.slot = (uint32_t)(task->slot - task->slot->agent->slots);
            shoal_job_send_to_agent(job, task->slot->agent,
                                    &SHOAL_TO_AGENT(SIGNAL, signal, &request));
        }
    }
}

void shoal_job_withdraw_agent(shoal_job *job, uint64_t now_ms, const char *name, const char *reason)
{
    shoal_job_clock_advance(job, now_ms);
    for (shoal_agent_record *agent = job->state.agents; agent != nullptr; agent = agent->next) {
        if (strcmp(agent->name, name) == 0) {
            shoal_agents_withdraw(job, agent, reason);
        }
    }
    reconcile_job(job);
}

shoal_code shoal_job_scale(shoal_job *job, uint64_t now_ms, uint32_t count, shoal_error *error)
{
    shoal_job_clock_advance(job, now_ms);
    SHOAL_TRY(shoal_scale_workers(job, count, error));
    reconcile_job(job);
    return SHOAL_OK;
}

void shoal_job_drain(shoal_job *job, uint64_t now_ms, bool awaits_first)
{
    shoal_job_clock_advance(job, now_ms);
    job->state.draining = job->changed = true;
    job->state.may_finish_drain |= !awaits_first;
    reconcile_job(job);
}
