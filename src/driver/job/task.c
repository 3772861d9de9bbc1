#include "driver/job/task.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "driver/common/text.h"

/* How long to wait for a member's Leave, which may arrive after its agent's Exited. */
static constexpr uint64_t LEAVE_LAG_MS = 500;

shoal_member_counters shoal_task_sum_counters(const shoal_task *task)
{
    shoal_member_counters counters = task->past_counters;
    if (task->attempt.member != nullptr) {
        const shoal_member_counters *current = &task->attempt.member->activity.totals;
        counters.calls += current->calls;
        counters.bytes += current->bytes;
        counters.waited_ms += current->waited_ms;
        counters.active_ms += current->active_ms;
    }
    return counters;
}

static void release_member(shoal_task *task)
{
    task->past_counters = shoal_task_sum_counters(task);
    shoal_member_record_release_from_task(task->attempt.member);
    task->attempt.member = nullptr;
}

void shoal_task_begin_attempt(shoal_job *job, shoal_task *task, uint32_t attempt)
{
    release_member(task);
    task->attempt =
        (shoal_attempt){.number = attempt, .started_at_ms = job->now_ms, .stop_at_ms = SHOAL_NEVER};
    task->start_count++;
    task->state = SHOAL_TASK_RUNNING;
    job->changed = true;
}

void shoal_task_record_start(shoal_job *job, shoal_task *task, uint32_t pid)
{
    task->attempt.pid = pid;
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_TASK_STARTED, SHOAL_LOG_DEBUG, task,
                               "%s %u has started", task->role->spec.name, task->index);
    if (job->notices.running_announced) {
        return;
    }
    if (++job->notices.started_count == job->notices.initial_task_count) {
        job->notices.running_announced = true;
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_RUNNING, SHOAL_LOG_DEBUG, nullptr,
                                   "the job is running");
    }
}

void shoal_task_attach_member(shoal_job *job, shoal_task *task, shoal_member_record *member,
                              uint32_t attempt)
{
    if (job->config.spec.slot_supply == SHOAL_SLOTS_NONE) {
        shoal_task_begin_attempt(job, task, attempt);
        shoal_text_copy(task->host_name, sizeof task->host_name, member->host_name);
        shoal_task_record_start(job, task, member->peer_address.pid);
    }
    release_member(task);
    task->attempt.member = member;
    member->task = task;
    member->task_rank = (uint32_t)(task - job->state.tasks);
}

void shoal_task_record_exit(shoal_job *job, shoal_task *task, const Shoal__Exited *exited)
{
    shoal_attempt *attempt = &task->attempt;
    attempt->exited = true;
    attempt->exited_at_ms = job->now_ms;
    attempt->status = (int)shoal_min(exited->status, UINT8_MAX);
    attempt->signal = (int)shoal_min(exited->signal, INT8_MAX);
    job->changed = true;

    const ProtobufCBinaryData *tail = &exited->stderr_tail;
    size_t size_bytes = shoal_min(tail->len, SHOAL_STDERR_TAIL_BYTES_MAX);
    attempt->stderr_tail = size_bytes > 0 ? malloc(size_bytes + 1) : nullptr;
    if (attempt->stderr_tail != nullptr) {
        shoal_text_copy_bytes(attempt->stderr_tail, size_bytes + 1,
                              tail->data + tail->len - size_bytes, size_bytes);
    }
}

bool shoal_task_has_been_admitted(const shoal_task *task)
{
    return task->attempt.member != nullptr && task->attempt.member->admitted;
}

bool shoal_task_blocks_first_view(const shoal_task *task)
{
    const shoal_member_record *member = task->attempt.member;
    return task->role->in_group && task->state == SHOAL_TASK_RUNNING && !task->attempt.cancelled &&
           !task->is_spare && (member == nullptr || member->state != SHOAL_MEMBER_PENDING);
}

int shoal_attempt_get_exit_status(const shoal_attempt *attempt)
{
    return attempt->signal != 0 ? 128 + attempt->signal : attempt->status;
}

void shoal_task_repeat_stop(shoal_job *job, const shoal_task *task)
{
    const shoal_attempt *attempt = &task->attempt;
    if (attempt->stop_signal == 0) {
        return;
    }
    shoal_agent_record *agent = task->slot->agent;
    Shoal__Stop stop = SHOAL__STOP__INIT;
    stop.slot = (uint32_t)(task->slot - agent->slots);
    stop.signal = (uint32_t)attempt->stop_signal;
    stop.grace_ms = attempt->killed ? 0 : job->config.spec.grace_ms;
    shoal_job_send_to_agent(job, agent, &SHOAL_TO_AGENT(STOP, stop, &stop));
}

static void send_stop(shoal_job *job, shoal_task *task, int signal)
{
    shoal_attempt *attempt = &task->attempt;
    if (!attempt->exited && !attempt->killed && task->slot != nullptr) {
        attempt->killed = signal == SIGKILL;
        attempt->stop_signal = signal;
        shoal_task_repeat_stop(job, task);
    }
}

void shoal_task_stop(shoal_job *job, shoal_task *task, int signal)
{
    shoal_attempt *attempt = &task->attempt;
    if (task->state == SHOAL_TASK_RUNNING && !attempt->exited &&
        (!attempt->signalled || signal == SIGKILL)) {
        attempt->signalled = true;
        send_stop(job, task, signal);
    }
}

void shoal_task_kill(shoal_job *job, shoal_task *task)
{
    send_stop(job, task, SIGKILL);
}

static bool is_member_in_state(const shoal_attempt *attempt, shoal_member_state state)
{
    return attempt->member != nullptr && attempt->member->state == state;
}

/* The survivors in an elastic job continue without a member that aborts, so its exit status alone
 * would hide that its work is unfinished. */
static bool has_aborted_elastic_group(const shoal_job *job, const shoal_attempt *attempt)
{
    return job->config.spec.elastic && attempt->member != nullptr &&
           attempt->member->aborted_by_program;
}

static shoal_task_state classify_exit(const shoal_job *job, const shoal_task *task)
{
    const shoal_attempt *attempt = &task->attempt;
    if (attempt->cancelled || is_member_in_state(attempt, SHOAL_MEMBER_CANCELLED) ||
        (job->state.phase >= SHOAL_PHASE_STOPPING && attempt->signalled)) {
        return SHOAL_TASK_STOPPED;
    }
    if (attempt->preemption_reason[0] != '\0' ||
        is_member_in_state(attempt, SHOAL_MEMBER_EVICTED)) {
        return SHOAL_TASK_FAILED;
    }
    /* The task that caused a halt may exit slowly and be signalled too; it has still failed. */
    uint64_t failure_order = attempt->member != nullptr ? attempt->member->failure_order : 0;
    bool is_cause = attempt->status != 0 && failure_order != 0 &&
                    failure_order < job->state.latest_failure.order;
    if (attempt->signalled && !is_cause) {
        return SHOAL_TASK_STOPPED;
    }
    bool is_clean = shoal_attempt_get_exit_status(attempt) == 0 && !task->role->spec.serve &&
                    !has_aborted_elastic_group(job, attempt);
    return is_clean ? SHOAL_TASK_COMPLETED : SHOAL_TASK_FAILED;
}

static void describe_exit(const shoal_job *job, const shoal_task *task, char *text, size_t capacity)
{
    const shoal_attempt *attempt = &task->attempt;
    char cause[sizeof attempt->preemption_reason];
    const char *signal_name = attempt->signal != 0 ? sigabbrev_np(attempt->signal) : nullptr;
    if (attempt->preemption_reason[0] != '\0') {
        shoal_text_copy(cause, sizeof cause, attempt->preemption_reason);
    } else if (attempt->member != nullptr && (job->config.spec.slot_supply == SHOAL_SLOTS_NONE ||
                                              is_member_in_state(attempt, SHOAL_MEMBER_EVICTED))) {
        shoal_text_copy(cause, sizeof cause, attempt->member->reason);
    } else if (signal_name != nullptr) {
        shoal_text_format(cause, sizeof cause, "was killed by SIG%s", signal_name);
    } else if (attempt->signal != 0) {
        shoal_text_format(cause, sizeof cause, "was killed by signal %d", attempt->signal);
    } else if (attempt->status == 0 && has_aborted_elastic_group(job, attempt)) {
        shoal_text_copy(cause, sizeof cause, "aborted its group before it exited with status 0");
    } else {
        shoal_text_format(cause, sizeof cause, "exited with status %d", attempt->status);
    }
    shoal_text_format(text, capacity, "%s %u (attempt %u, pid %u on %s) %s", task->role->spec.name,
                      task->index, attempt->number, attempt->pid, task->host_name, cause);
}

/* Returns whether a failed attempt was ended from outside, and not by an error in its program. */
static bool was_killed(const shoal_job *job, const shoal_attempt *attempt)
{
    if (attempt->preemption_reason[0] != '\0' ||
        is_member_in_state(attempt, SHOAL_MEMBER_EVICTED)) {
        return true;
    }
    if (job->config.spec.slot_supply == SHOAL_SLOTS_NONE) {
        return is_member_in_state(attempt, SHOAL_MEMBER_LOST);
    }
    /* A wrapper script reports its child's signal as a status above 128. */
    return shoal_attempt_get_exit_status(attempt) > 128 &&
           shoal_attempt_get_exit_status(attempt) < 128 + NSIG;
}

/* Makes the task's failure the job's `latest_failure`, unless it follows from the failure that
 * is halting the job, or the result is already set. */
static void record_failure(shoal_job *job, const shoal_task *task, const char *summary)
{
    const shoal_attempt *attempt = &task->attempt;
    uint64_t order = attempt->member != nullptr && attempt->member->failure_order != 0
                         ? attempt->member->failure_order
                         : ++job->state.membership.failure_count;
    bool is_effect =
        job->state.phase == SHOAL_PHASE_HALTING && job->state.latest_failure.order < order;
    if (is_effect || job->state.phase >= SHOAL_PHASE_STOPPING) {
        return;
    }
    shoal_failure *failure = &job->state.latest_failure.failure;
    job->state.latest_failure.order = order;
    job->state.latest_failure.is_preemption = attempt->preemption_reason[0] != '\0';
    job->state.latest_failure.was_killed = was_killed(job, attempt);
    int status = shoal_attempt_get_exit_status(attempt);
    failure->exit_status = status != 0 ? status : 1;
    shoal_text_copy(failure->summary, sizeof failure->summary, summary);
    shoal_text_copy(failure->stderr_tail, sizeof failure->stderr_tail,
                    attempt->stderr_tail != nullptr ? attempt->stderr_tail : "");
}

static void finalize_attempt(shoal_job *job, shoal_task *task)
{
    shoal_attempt *attempt = &task->attempt;
    task->state = classify_exit(job, task);
    char summary[SHOAL_FAILURE_SUMMARY_BYTES];
    describe_exit(job, task, summary, sizeof summary);
    if (task->state == SHOAL_TASK_FAILED) {
        record_failure(job, task, summary);
        shoal_member_record *member = attempt->member;
        if (member != nullptr) {
            shoal_membership_record_failure(&job->state.membership, member);
            member->failed = true;
            member->was_killed = was_killed(job, attempt);
            shoal_text_copy(member->failure_summary, sizeof member->failure_summary, summary);
        }
    }
    /* A failure that ends the job is shown once, as part of the job's result. */
    bool should_warn = task->state == SHOAL_TASK_FAILED && job->config.spec.elastic &&
                       job->state.phase == SHOAL_PHASE_RUNNING;
    shoal_actions_record_event(&job->actions, SHOAL_EVENT_TASK_ENDED,
                               should_warn ? SHOAL_LOG_WARNING : SHOAL_LOG_DEBUG, task, "%s",
                               summary);
    free(attempt->stderr_tail);
    attempt->stderr_tail = nullptr;
    job->changed = true;
}

bool shoal_task_advance(shoal_job *job, shoal_task *task)
{
    shoal_attempt *attempt = &task->attempt;
    if (task->state != SHOAL_TASK_RUNNING) {
        return false;
    }
    if (!attempt->exited) {
        if (is_member_in_state(attempt, SHOAL_MEMBER_EVICTED)) {
            send_stop(job, task, SIGKILL);
        } else if (!attempt->signalled && shoal_job_is_due(job, attempt->stop_at_ms)) {
            shoal_task_stop(job, task, SIGTERM);
        }
        return false;
    }
    if (attempt->member != nullptr && !shoal_member_has_departed(attempt->member)) {
        if (task->slot == nullptr) {
            shoal_membership_evict(&job->state.membership, attempt->member, "its agent is gone");
        } else if (attempt->signal != 0 ||
                   shoal_job_is_due(job, attempt->exited_at_ms + LEAVE_LAG_MS)) {
            shoal_membership_mark_lost(&job->state.membership, attempt->member);
        } else {
            return false;
        }
    }
    finalize_attempt(job, task);
    return true;
}
