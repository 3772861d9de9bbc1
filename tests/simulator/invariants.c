/* The invariants that involve more than one member. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver/job/job_state.h"
#include "simulator/simulator.h"

void fail_invariant(const char *format, ...)
{
    printf("seed %" PRIu64 " violates an invariant: ", sim.scenario.seed);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\nTo reproduce: simulator --first %" PRIu64 " --count 1 --verbose\n",
           sim.scenario.seed);
    fflush(stdout);
    _exit(EXIT_FAILURE);
}

void log_trace(const char *format, ...)
{
    if (sim.scenario.verbose) {
        printf("%10.3f ms  ", (double)sim.now_us / US_PER_MS);
        va_list arguments;
        va_start(arguments, format);
        vprintf(format, arguments);
        va_end(arguments);
        putchar('\n');
    }
}

static void check_admission(process *self, uint32_t id, bool opens_group)
{
    if (id >= sim.member_capacity || sim.members[id] != nullptr) {
        fail_invariant("member id %u is reused, or exceeds the bound on task starts", id);
    }
    sim.outcome_table_count += opens_group;
    if (sim.scenario.elastic && sim.outcome_table_count > 1) {
        fail_invariant("an elastic job restarted its group from the initial state");
    }
    if (sim.faults_injected == 0 && self->task_index >= sim.scenario.size) {
        fail_invariant("spare %u was admitted, but no member was lost", self->task_index);
    }
    sim.members[id] = self;
    self->id = id;
    self->outcomes = sim.outcome_tables[sim.outcome_table_count - 1];
}

/* A peer's pid identifies its process. */
static void check_peers(Shoal__Peer *const *peers, size_t count, bool is_first_view)
{
    for (size_t i = 0; i < count; i++) {
        process *peer = sim.processes_by_pid[peers[i]->address->pid];
        uint32_t id = peers[i]->member;
        if (peer->outcomes == nullptr) {
            check_admission(peer, id, is_first_view && i == 0);
        } else if (peer->id != id) {
            fail_invariant("member %u was also admitted as member %u", peer->id, id);
        }
    }
}

void check_admit(const Shoal__Admit *admit)
{
    check_peers(admit->peers, admit->n_peers, admit->joined_count == 0);
}

void check_decision(const process *self, const Shoal__Decision *decision)
{
    uint64_t digest = hash_pair(decision->finished, decision->code);
    for (size_t i = 0; i < decision->n_lost; i++) {
        digest = hash_pair(digest, decision->lost[i]);
    }
    digest = hash_pair(digest, decision->n_joined) | 1;
    size_t start_index = (size_t)(self->outcomes - sim.outcome_tables[0]) / STEPS_MAX;
    uint64_t *first = &sim.decision_digests[start_index][decision->epoch % EPOCHS_MAX];
    if (*first != 0 && *first != digest) {
        fail_invariant("there are two views with the epoch %" PRIu64, decision->epoch);
    }
    *first = digest;
    check_peers(decision->joined, decision->n_joined, false);
}

void check_spares(void)
{
    const shoal_membership *membership = &sim.driver->job->state.membership;
    if (sim.scenario.spare_count == 0 || !membership->formed ||
        membership->join_error.code != SHOAL_OK) {
        return;
    }
    uint32_t joining_count = shoal_membership_count_joining(membership);
    uint32_t next_size = joining_count;
    uint32_t exiting_count = 0;
    const shoal_role *role = &sim.driver->job->state.roles[0];
    for (const shoal_task *task = role->tasks; task < role->tasks + role->task_count; task++) {
        const shoal_member_record *member = task->attempt.member;
        if (member != nullptr && task->state == SHOAL_TASK_RUNNING) {
            next_size += member->state == SHOAL_MEMBER_ACTIVE && !member->removal_requested;
            exiting_count += member->state == SHOAL_MEMBER_LEFT;
        }
    }
    bool has_waiting_spare = membership->pending_count > joining_count;
    if (next_size > role->target_count ||
        (has_waiting_spare && next_size + exiting_count < role->target_count)) {
        fail_invariant("the next view would have %u members instead of %u, with %u spares waiting",
                       next_size, role->target_count, membership->pending_count - joining_count);
    }
}

/* A member that exits or is evicted may have seen a last result that the survivors discard. An
 * outcome is therefore compared only after its member has finished another call, or the driver has
 * acknowledged its Leave. */
void confirm_outcome(process *self)
{
    const step_outcome *outcome = &self->unconfirmed;
    if (!outcome->is_set) {
        return;
    }
    step_outcome *first = &self->outcomes[outcome->step];
    if (!first->is_set) {
        *first = *outcome;
    } else if (first->digest != outcome->digest) {
        fail_invariant("members %u and %u disagree on step %u", first->member, outcome->member,
                       outcome->step);
    }
    sim.calls_checked++;
}

void record_outcome(process *self, uint32_t step, uint64_t digest)
{
    if (self->is_dead) {
        return;
    }
    log_trace("member %u ends step %u in epoch %" PRIu64, self->id, step, self->runner.view->epoch);
    if (!sim.scenario.elastic && self->runner.view->size != sim.scenario.size) {
        fail_invariant("a fixed-size job continued after losing a member");
    }
    confirm_outcome(self);
    self->unconfirmed = (step_outcome){true, step, self->id, digest};
}

static bool is_expected_code(const process *self, shoal_code code)
{
    const scenario *config = &sim.scenario;
    switch (code) {
    case SHOAL_OK:
        return true;
    case SHOAL_UNKNOWN:
        return self->fails_next_step;
    case SHOAL_CANCELLED:
        return config->elastic && sim.faults_injected > 0;
    case SHOAL_DATA_LOSS:
        return config->elastic && self->admit->joined_count > 0;
    case SHOAL_UNAVAILABLE:
        return sim.faults_injected > 0 &&
               (self->is_faulted || !config->elastic || config->min_size > 1);
    case SHOAL_DEADLINE_EXCEEDED:
        return sim.may_end_group ||
               (sim.faults_injected > 0 && config->elastic && config->min_size > 1);
    case SHOAL_ABORTED:
        /* The job failed. With members still running, that requires that its group has ended. */
        return sim.may_end_group && self->control.events.halted;
    default:
        return false;
    }
}

void check_program_result(const process *self, shoal_code code, const shoal_error *error)
{
    if (self->is_dead) {
        return;
    }
    sim.has_finished_member |= code == SHOAL_OK;
    if (!is_expected_code(self, code)) {
        fail_invariant("member %u failed with the unexpected code %s: %s", self->id,
                       shoal_code_name(code), error->message);
    }
}

void check_job_result(const shoal_job_result *result)
{
    bool has_succeeded = result->error.code == SHOAL_OK;
    log_trace("the job exits with status %d: %s", result->exit_status, result->error.message);
    if (has_succeeded != (result->exit_status == 0)) {
        fail_invariant("exit status %d is inconsistent with the job's error code",
                       result->exit_status);
    }
    if (has_succeeded && !sim.has_finished_member) {
        fail_invariant("the job succeeded, but no member finished the program");
    }
    if (!has_succeeded && sim.faults_injected == 0) {
        fail_invariant("the job failed without an injected fault: %s", result->error.message);
    }
    sim.has_succeeded = has_succeeded;
}
