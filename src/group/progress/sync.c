#include "group/progress/sync.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/limits.h"

static const shoal_call_context sync_context = {.kind = SHOAL_SYNC, .root = SHOAL_NO_MEMBER};

static shoal_code check_states(const shoal_group_call *call, shoal_error *error)
{
    if (call->count > SHOAL_STATES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "sync takes at most %d buffers, and was given %zu", SHOAL_STATES_MAX,
                          call->count);
    }
    for (size_t i = 0; i < call->count; i++) {
        if (call->states == nullptr ||
            (call->states[i].data == nullptr && call->states[i].size_bytes > 0)) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "buffer %zu of sync is NULL", i);
        }
    }
    return SHOAL_OK;
}

/* Validates a joining member's first call against the state sizes in `admit`. */
static shoal_code check_joiner_call(const Shoal__Admit *admit, const shoal_group_call *call,
                                    shoal_error *error)
{
    if (call->kind != SHOAL_SYNC) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "this member has just joined a running job, so its first call must be "
                          "sync, and not %s",
                          shoal_call_name(call->kind));
    }
    SHOAL_TRY(check_states(call, error));
    if (call->count != admit->n_state_sizes) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "this joining member passed %zu buffers to sync, but the members passed %zu",
            call->count, admit->n_state_sizes);
    }
    for (size_t i = 0; i < call->count; i++) {
        if (call->states[i].size_bytes != admit->state_sizes[i]) {
            return shoal_fail(
                error, SHOAL_INVALID_ARGUMENT,
                "buffer %zu of sync has %zu bytes on this joining member, but %" PRIu64
                " on the members",
                i, call->states[i].size_bytes, admit->state_sizes[i]);
        }
    }
    return SHOAL_OK;
}

/* Verifies, with one allreduce, that all members are at a sync with buffers of equal sizes. */
static shoal_code check_state_sizes(shoal_collective_runner *runner, const shoal_group_call *call,
                                    shoal_error *error)
{
    enum {
        FIELD_INVALID,
        FIELD_COUNT,
        FIELD_BYTES,
        FIELD_HASH,
        FIELD_TOTAL
    };
    shoal_error own_error;
    uint64_t fields[2][FIELD_TOTAL] = {
        {[FIELD_INVALID] = check_states(call, &own_error) != SHOAL_OK}};
    bool is_invalid = fields[0][FIELD_INVALID];
    for (size_t i = 0; i < call->count && !is_invalid; i++) {
        fields[0][FIELD_COUNT]++;
        fields[0][FIELD_BYTES] += call->states[i].size_bytes;
        fields[0][FIELD_HASH] =
            (fields[0][FIELD_HASH] + call->states[i].size_bytes) * 0x9E3779B97F4A7C15;
    }
    /* The maximum of the complements is the complement of the minimum. */
    for (int field = 0; field < FIELD_TOTAL; field++) {
        fields[1][field] = ~fields[0][field];
    }
    shoal_group_call reduce_max = {SHOAL_ALLREDUCE, SHOAL_UINT64,  SHOAL_MAX,
                                   .in = fields,    .out = fields, .count = 2 * FIELD_TOTAL};
    SHOAL_TRY(shoal_runner_run(runner, &reduce_max, &sync_context, error));

    if (fields[0][FIELD_INVALID]) {
        return is_invalid ? shoal_error_copy(error, &own_error)
                          : shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                                       "sync failed: a member passed invalid arguments");
    }
    if (fields[0][FIELD_COUNT] != ~fields[1][FIELD_COUNT] ||
        fields[0][FIELD_HASH] != ~fields[1][FIELD_HASH]) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the members' buffers for sync differ in size: their number ranges from "
                          "%" PRIu64 " to %" PRIu64 ", and their total from %" PRIu64 " to %" PRIu64
                          " bytes",
                          ~fields[1][FIELD_COUNT], fields[0][FIELD_COUNT], ~fields[1][FIELD_BYTES],
                          fields[0][FIELD_BYTES]);
    }
    return SHOAL_OK;
}

/* Temporary storage for all state buffers, concatenated. */
typedef struct staging_buffer {
    char *bytes; /* nullptr if the allocation failed. */
} staging_buffer;

static bool is_rank_0(const shoal_collective_runner *runner)
{
    return runner->view->rank == 0;
}

/* Broadcasts rank 0's buffers to the members whose id is at least `first_receiver`, and restarts if
 * rank 0 is lost. Ids increase in order of joining, so rank 0 has the state if any member does. If
 * `staging` is not nullptr, the buffers are received there. */
static shoal_code broadcast_state(shoal_collective_runner *runner, const shoal_group_call *call,
                                  uint32_t first_receiver, const staging_buffer *staging,
                                  shoal_error *error)
{
    shoal_call_context call_context = sync_context;
    call_context.root = runner->view->members[0];
    call_context.discards_output = runner->view->members[runner->view->rank] < first_receiver;
    call_context.has_internal_buffers = true;
    call_context.is_out_of_memory = staging != nullptr && staging->bytes == nullptr;

    for (size_t i = 0, offset = 0; i < call->count;) {
        if (first_receiver > 0 && call_context.root >= first_receiver) {
            static const shoal_error lost = {
                SHOAL_DATA_LOSS, "every member that held the state was lost before it was copied"};
            return shoal_runner_fail(runner, &lost, error);
        }
        bool is_staged = staging != nullptr && !call_context.is_out_of_memory && !is_rank_0(runner);
        shoal_group_call broadcast = {SHOAL_BROADCAST, SHOAL_UINT8,
                                      .out = is_staged ? staging->bytes + offset
                                                       : call->states[i].data,
                                      .count = call->states[i].size_bytes};
        shoal_error failure;
        shoal_code code = shoal_runner_run(runner, &broadcast, &call_context, &failure);
        if (code == SHOAL_OK) {
            offset += call->states[i++].size_bytes;
        } else if (code == SHOAL_ABORTED && shoal_runner_is_usable(runner)) {
            call_context.root = runner->view->members[0];
            i = offset = 0;
        } else {
            return shoal_error_copy(error, &failure);
        }
    }
    /* Even with no buffers, existing and joining members must finish in the same view. */
    return call->count > 0 ? SHOAL_OK
                           : shoal_runner_run(runner, &(shoal_group_call){.kind = SHOAL_BARRIER},
                                              &sync_context, error);
}

/* The broadcast of the first sync. In an elastic job any member may become rank 0, so each keeps
 * its own state intact until it has received all of the new one. */
static shoal_code broadcast_initial_state(shoal_collective_runner *runner,
                                          const shoal_group_call *call, shoal_error *error)
{
    if (!runner->elastic || is_rank_0(runner)) {
        return broadcast_state(runner, call, 0, nullptr, error);
    }
    size_t total_bytes = 1; /* Nonzero, so that nullptr always means an allocation failure. */
    for (size_t i = 0; i < call->count; i++) {
        total_bytes += call->states[i].size_bytes;
    }
    staging_buffer staging = {malloc(total_bytes)};
    shoal_code code = broadcast_state(runner, call, 0, &staging, error);

    const char *next = code == SHOAL_OK && !is_rank_0(runner) ? staging.bytes : nullptr;
    for (size_t i = 0; next != nullptr && i < call->count; i++) {
        if (call->states[i].size_bytes > 0) {
            memcpy(call->states[i].data, next, call->states[i].size_bytes);
            next += call->states[i].size_bytes;
        }
    }
    free(staging.bytes);
    return code;
}

/* Has the driver change the view, and sends the state to any joining members. Lowers
 * `*first_joiner` to the lowest id among them. */
static shoal_code admit_members(shoal_collective_runner *runner, shoal_sync_state *state,
                                const shoal_group_call *call, uint32_t *first_joiner,
                                shoal_error *error)
{
    uint64_t *sizes = calloc(call->count + 1, sizeof *sizes);
    if (sizes == nullptr) {
        return shoal_runner_fail(
            runner, &(shoal_error){SHOAL_RESOURCE_EXHAUSTED, "no memory for sync"}, error);
    }
    for (size_t i = 0; i < call->count; i++) {
        sizes[i] = call->states[i].size_bytes;
    }
    shoal_code code = shoal_runner_change_view(runner, sizes, call->count, error);
    free(sizes);
    SHOAL_TRY(code);

    const shoal_view *view = runner->view;
    if (view->size < state->min_size) {
        /* The driver stops enforcing the minimum once a member has finished its work. */
        state->min_size = 0;
    }
    if (runner->joined_count == 0) {
        return SHOAL_OK;
    }
    uint32_t first = view->members[view->size - runner->joined_count];
    *first_joiner = first < *first_joiner ? first : *first_joiner;
    return broadcast_state(runner, call, first, nullptr, error);
}

static shoal_code receive_state_on_join(shoal_collective_runner *runner, shoal_sync_state *state,
                                        const shoal_group_call *call, uint32_t *first_joiner,
                                        shoal_error *error)
{
    const Shoal__Admit *admit = state->pending_admit;
    state->pending_admit = nullptr;
    shoal_error failure;
    if (check_joiner_call(admit, call, &failure) != SHOAL_OK) {
        return shoal_runner_fail(runner, &failure, error);
    }
    *first_joiner = admit->peers[admit->n_peers - admit->joined_count]->member;
    return broadcast_state(runner, call, *first_joiner, nullptr, error);
}

bool shoal_sync_has_no_work(const shoal_collective_runner *runner, const shoal_sync_state *state)
{
    return state->has_synced && !runner->sync_due && runner->outcome_view->size >= state->min_size;
}

shoal_code shoal_sync_run(shoal_collective_runner *runner, shoal_sync_state *state,
                          shoal_request *request, bool *was_idle)
{
    const shoal_group_call *call = request->call;
    shoal_error *error = request->error;
    uint32_t first_joiner = SHOAL_NO_MEMBER;
    bool needs_view_change = false;

    if (state->pending_admit != nullptr) {
        SHOAL_TRY(receive_state_on_join(runner, state, call, &first_joiner, error));
    } else if (shoal_sync_has_no_work(runner, state) && !runner->control->events.halted) {
        *was_idle = true;
        return SHOAL_OK;
    } else {
        SHOAL_TRY(check_state_sizes(runner, call, error));
        if (!state->has_synced) {
            SHOAL_TRY(broadcast_initial_state(runner, call, error));
        }
        needs_view_change = runner->sync_due;
    }
    state->has_synced = true;

    for (; needs_view_change || runner->view->size < state->min_size; needs_view_change = false) {
        SHOAL_TRY(admit_members(runner, state, call, &first_joiner, error));
    }
    for (uint32_t rank = 0; rank < runner->view->size; rank++) {
        request->joined_count += runner->view->members[rank] >= first_joiner;
    }
    return SHOAL_OK;
}
