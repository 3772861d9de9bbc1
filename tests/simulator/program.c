/* The program that each member runs. Every step is a sync and one collective, whose output is
 * compared with the exact result for the view in which it finished. */
#include <stdlib.h>

#include "base/error.h"
#include "group/core/schedule.h"
#include "simulator/simulator.h"

/* The smallest count that is not sent inline. */
constexpr size_t LARGE_COUNT = SHOAL_INLINE_PAYLOAD_BYTES_MAX / sizeof(uint64_t) + 1;

/* In larger groups, large buffers and block collectives would only slow the run. */
constexpr uint32_t SMALL_GROUP_MAX = 32;

typedef struct program_state {
    uint64_t step;
    uint64_t digest; /* A hash of all outcomes so far. */
} program_state;

/* Element i of a buffer is `first` + i * `stride`. */
typedef struct series {
    uint64_t first;
    uint64_t stride;
} series;

static series get_input(uint32_t member, uint64_t step)
{
    return (series){hash_pair(member, step), hash_pair(step, member)};
}

static series sum_inputs(const shoal_view *view, uint64_t step)
{
    series sum = {};
    for (uint32_t rank = 0; rank < view->size; rank++) {
        series input = get_input(view->members[rank], step);
        sum.first += input.first;
        sum.stride += input.stride;
    }
    return sum;
}

static void assert_series(const process *self, const uint64_t *buffer, size_t count,
                          series expected, const char *description)
{
    for (size_t i = 0; i < count; i++) {
        if (buffer[i] != expected.first + i * expected.stride) {
            fail_invariant("on member %u, element %zu does not match %s", self->id, i, description);
        }
    }
}

/* Returns the call for `step`, which is the same on every member. */
static shoal_group_call generate_call(uint64_t step, uint32_t size)
{
    static const shoal_call_kind KINDS[] = {SHOAL_ALLREDUCE, SHOAL_ALLREDUCE, SHOAL_ALLREDUCE,
                                            SHOAL_BROADCAST, SHOAL_REDUCE,    SHOAL_BARRIER,
                                            SHOAL_ALLGATHER};
    uint64_t random_bits = hash_pair(sim.scenario.seed, step);
    bool is_small_group = sim.scenario.size <= SMALL_GROUP_MAX;
    shoal_group_call call = {.kind = KINDS[random_bits % (SHOAL_COUNT_OF(KINDS) - !is_small_group)],
                             .dtype = SHOAL_UINT64,
                             .root = (uint32_t)(hash_pair(random_bits, 1) % size),
                             .count = 1 + hash_pair(random_bits, 2) % 5};
    if (call.kind == SHOAL_BARRIER) {
        call.count = 0;
    } else if (is_small_group && call.kind != SHOAL_ALLGATHER &&
               hash_pair(random_bits, 3) % 3 == 0) {
        call.count += LARGE_COUNT * (hash_pair(random_bits, 4) % 8 == 0 ? 5 : 1);
    }
    return call;
}

static void check_result(const process *self, const shoal_group_call *call, uint32_t root,
                         uint64_t step)
{
    const shoal_view *view = self->runner.view;
    const uint64_t *out = call->out;
    if (call->kind == SHOAL_ALLREDUCE || (call->kind == SHOAL_REDUCE && root == self->id)) {
        assert_series(self, out, call->count, sum_inputs(view, step), "the contributors' sum");
    } else if (call->kind == SHOAL_BROADCAST) {
        assert_series(self, out, call->count, get_input(root, step), "the root's buffer");
    } else if (call->kind == SHOAL_ALLGATHER) {
        for (uint32_t rank = 0; rank < view->size; rank++) {
            assert_series(self, out + rank * call->count, call->count,
                          get_input(view->members[rank], step), "a gathered block");
        }
    }
}

static uint64_t hash_view(const shoal_view *view)
{
    uint64_t digest = view->epoch;
    for (uint32_t rank = 0; rank < view->size; rank++) {
        digest = hash_pair(digest, view->members[rank]);
    }
    return digest;
}

/* Runs one collective. All except allgather are in place. */
static shoal_code run_step(process *self, program_state *state, shoal_error *error)
{
    shoal_collective_runner *runner = &self->runner;
    const shoal_view *view = runner->outcome_view;
    shoal_group_call call = generate_call(state->step, view->size);
    size_t block_count = call.kind == SHOAL_ALLGATHER ? 1 + view->size : 1;
    uint64_t *buffer = allocate_zeroed(block_count * call.count, sizeof *buffer);
    series input = get_input(self->id, state->step);
    for (size_t i = 0; i < call.count; i++) {
        buffer[i] = input.first + i * input.stride;
    }
    call.in = buffer;
    call.out = call.kind == SHOAL_ALLGATHER ? buffer + call.count : buffer;

    shoal_call_context call_context = {
        .kind = call.kind, .epoch = view->epoch, .root = view->members[call.root]};
    shoal_code code = shoal_runner_run(runner, &call, &call_context, error);
    runner->outcome_view = runner->view;
    shoal_runner_record_outcome(runner, &call, code);
    bool is_aborted = code == SHOAL_ABORTED && call.kind != SHOAL_ALLREDUCE;
    if (code == SHOAL_OK && !self->is_dead) {
        check_result(self, &call, call_context.root, state->step);
    } else if (is_aborted && !self->is_dead) {
        assert_series(self, buffer, call.count, input, "its input, after an abort");
    }
    free(buffer);
    if (code != SHOAL_OK && !is_aborted) {
        return code;
    }
    state->digest = hash_pair(hash_pair(state->digest, code), hash_view(runner->view));
    record_outcome(self, (uint32_t)state->step++, state->digest);
    return SHOAL_OK;
}

static shoal_code sync_state(process *self, program_state *state, shoal_error *error)
{
    shoal_state buffers[] = {{&state->step, sizeof state->step},
                             {&state->digest, sizeof state->digest}};
    shoal_group_call call = {
        .kind = SHOAL_SYNC, .states = buffers, .count = SHOAL_COUNT_OF(buffers)};
    shoal_request request = {.call = &call, .error = error};
    bool was_idle = false;
    uint64_t previous_epoch = self->runner.coverage.epoch;
    SHOAL_TRY(shoal_sync_run(&self->runner, &self->sync, &request, &was_idle));
    if (!was_idle) {
        self->runner.outcome_view = self->runner.view;
    }
    shoal_runner_record_outcome(&self->runner, &call, SHOAL_OK);
    if (self->runner.coverage.any_failure_epoch < previous_epoch) {
        fail_invariant("member %u began a step without covering the earlier losses", self->id);
    }
    return SHOAL_OK;
}

shoal_code run_program(process *self, shoal_error *error)
{
    /* The initial states differ, so that a sync which fails to copy the state is detected. */
    program_state state = {.digest = self->id};
    for (;;) {
        SHOAL_TRY(sync_state(self, &state, error));
        if (state.step == sim.scenario.steps) {
            return SHOAL_OK;
        }
        member_compute(self, self->straggle_us +
                                 get_random_below(get_random_below(2) ? 50 * US_PER_MS : 100));
        self->straggle_us = 0;
        if (self->fails_next_step) {
            return shoal_fail(error, SHOAL_UNKNOWN, "injected program failure");
        }
        SHOAL_TRY(run_step(self, &state, error));
    }
}
