#include "driver/job/shutdown.h"

#include <signal.h>

#include "base/error.h"
#include "driver/job/agents.h"
#include "driver/job/task.h"

void shoal_shutdown_reject_joins(shoal_job *job)
{
    if (job->state.membership.join_error.code == SHOAL_OK) {
        shoal_error join_error;
        shoal_error_set(&join_error, SHOAL_CANCELLED,
                        "the job's work is complete, and " SHOAL_REMOVAL_SUFFIX);
        shoal_membership_reject_joins(&job->state.membership, &join_error);
    }
}

static void begin_stopping(shoal_job *job, int signal, uint64_t delay_ms)
{
    shoal_job_state *state = &job->state;
    bool has_failed = state->result.error.code != SHOAL_OK && !state->stop_requested;
    if (state->first_failure.order == 0 && (has_failed || !state->latest_failure.is_preemption)) {
        state->first_failure = state->latest_failure;
    }
    state->result.first_failure = state->first_failure.failure;
    if (has_failed) {
        state->result.exit_status =
            state->first_failure.order != 0 ? state->first_failure.failure.exit_status : 1;
        if (state->latest_failure.order != state->first_failure.order) {
            state->result.final_failure = state->latest_failure.failure;
        }
    }
    state->stop_signal = signal;
    state->program_stop_at_ms = job->now_ms + delay_ms;
    shoal_job_set_phase(job, SHOAL_PHASE_STOPPING);
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_STOPPING, SHOAL_LOG_DEBUG, nullptr, "%s",
                               state->result.error.code != SHOAL_OK ? state->result.error.message
                                                                    : "the job's work is complete");
}

void shoal_shutdown_succeed(shoal_job *job)
{
    if (job->state.phase < SHOAL_PHASE_STOPPING) {
        shoal_shutdown_reject_joins(job);
        begin_stopping(job, SIGTERM, 0);
    }
}

void shoal_shutdown_fail(shoal_job *job, shoal_code code, const char *format, ...)
{
    if (job->state.phase >= SHOAL_PHASE_STOPPING) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    shoal_error_vset(&job->state.result.error, code, format, arguments);
    va_end(arguments);

    bool has_members = job->state.membership.active_count + job->state.membership.pending_count > 0;
    shoal_membership_cancel_all(&job->state.membership, &job->state.result.error);
    begin_stopping(job, SIGTERM, has_members ? SHOAL_FAILURE_REPORT_GRACE_MS : 0);
}

void shoal_shutdown_fail_with_latest(shoal_job *job)
{
    shoal_shutdown_fail(job, SHOAL_ABORTED, "%s", job->state.latest_failure.failure.summary);
}

void shoal_shutdown_fail_with_lost_state(shoal_job *job)
{
    const shoal_failure_record *latest = &job->state.latest_failure;
    if (latest->order != 0 && !latest->was_killed) {
        shoal_shutdown_fail(job, SHOAL_DATA_LOSS, "%s, and no member remains to continue the work",
                            latest->failure.summary);
    } else {
        shoal_shutdown_fail(job, SHOAL_DATA_LOSS, SHOAL_STATE_LOST_MESSAGE);
    }
}

void shoal_shutdown_fail_with_uncovered(shoal_job *job, shoal_code code,
                                        const shoal_member_record *member)
{
    shoal_shutdown_fail(job, code, "%s, and no other member repeated its work",
                        member->failure_summary);
}

/* Active members are not cancelled, since they may need collectives to write a checkpoint. */
void shoal_shutdown_stop(shoal_job *job, int signal)
{
    shoal_job_state *state = &job->state;
    bool is_repeated = state->stop_requested;
    state->stop_requested = job->changed = true;
    if (state->phase < SHOAL_PHASE_STOPPING) {
        shoal_error_set(&state->result.error, SHOAL_CANCELLED, "the job was stopped");
        state->result.exit_status = shoal_job_has_program_tasks(job) ? 128 + signal : 0;
        shoal_membership_reject_joins(&state->membership, &state->result.error);
        begin_stopping(job, signal, 0);
    } else if (is_repeated) {
        state->stop_signal = SIGKILL;
        state->program_stop_at_ms = job->now_ms;
    }
}

/* Cancels the pending servers or program tasks, as `servers` selects, and signals the running
 * ones if `is_due`. Returns whether any is still running. */
static bool stop_tasks(shoal_job *job, bool servers, bool is_due)
{
    bool running = false;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (task->role->spec.serve != servers) {
            continue;
        }
        if (task->state == SHOAL_TASK_PENDING) {
            task->state = SHOAL_TASK_STOPPED;
        }
        if (is_due) {
            bool uses_sigterm = servers && job->state.stop_signal != SIGKILL;
            shoal_task_stop(job, task, uses_sigterm ? SIGTERM : job->state.stop_signal);
        }
        running |= task->state == SHOAL_TASK_RUNNING;
    }
    return running;
}

/* Returns whether an agent is still sending the output that it kept while it had no driver. */
static bool awaits_output(const shoal_job *job)
{
    bool has_unsent_output = false;
    for (const shoal_agent_record *agent = job->state.agents; agent != nullptr;
         agent = agent->next) {
        has_unsent_output |= agent->has_unsent_output;
    }
    return has_unsent_output && job->state.stop_signal != SIGKILL;
}

/* Servers are stopped after the program's tasks, which may be writing a checkpoint through them. */
void shoal_shutdown_advance(shoal_job *job)
{
    bool is_program_running =
        stop_tasks(job, false, shoal_job_is_due(job, job->state.program_stop_at_ms));
    bool are_servers_running =
        stop_tasks(job, true, !is_program_running || job->state.stop_signal == SIGKILL);
    if (is_program_running || are_servers_running || awaits_output(job)) {
        return;
    }
    while (job->state.agents != nullptr) {
        shoal_agents_remove(job, job->state.agents, SHOAL_OK,
                            "was released because the job has ended");
    }
    shoal_job_set_phase(job, SHOAL_PHASE_ENDED);
}
