#include "group/progress/composite.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"

shoal_code shoal_composite_broadcast_bytes(shoal_collective_runner *runner, shoal_request *request)
{
    shoal_call_context call_context = request->call_context;
    call_context.has_internal_buffers = true;
    bool is_root = call_context.root == runner->view->members[runner->view->rank];
    uint64_t length = is_root ? request->call->count : 0;
    shoal_group_call call = {SHOAL_BROADCAST, SHOAL_UINT64, .root = request->call->root,
                             .out = &length, .count = 1};
    SHOAL_TRY(shoal_runner_run(runner, &call, &call_context, request->error));

    /* Allocate one extra byte, so that an empty result is not nullptr. */
    void *bytes = is_root || length > PTRDIFF_MAX ? nullptr : malloc(length + 1);
    call_context.is_out_of_memory = !is_root && bytes == nullptr;
    call.dtype = SHOAL_UINT8;
    call.out = is_root ? (void *)request->call->in : bytes;
    call.count = length;
    shoal_code code = shoal_runner_run(runner, &call, &call_context, request->error);
    if (code != SHOAL_OK) {
        free(bytes);
        return code;
    }
    request->bytes = bytes;
    request->count = length;
    return SHOAL_OK;
}

typedef struct count_mismatch {
    uint64_t receiver; /* UINT64_MAX if there is no mismatch. */
    uint64_t sender;
    uint64_t sent_count;
    uint64_t expected_count;
} count_mismatch;

static void keep_lowest_receiver(void *inout, const void *in, size_t, void *)
{
    if (((const count_mismatch *)in)->receiver < ((count_mismatch *)inout)->receiver) {
        *(count_mismatch *)inout = *(const count_mismatch *)in;
    }
}

/* Exchanges the send counts with an all-to-all, compares them with the expected counts, and reduces
 * the mismatches to one. `counts` holds three arrays of one element per rank (sent, expected,
 * received from peers), or is nullptr if its allocation failed. */
static shoal_code find_count_mismatch(shoal_collective_runner *runner, shoal_request *request,
                                      uint64_t *counts, count_mismatch *mismatch)
{
    uint32_t size = runner->view->size;
    shoal_collective collective;
    shoal_collective_init(&collective, request->call, &request->call_context, runner->view,
                          &runner->backup, false, nullptr);
    for (uint32_t rank = 0; counts != nullptr && rank < size; rank++) {
        counts[rank] = shoal_layout_get_block(&collective.sent, rank).count;
        counts[size + rank] = shoal_layout_get_block(&collective.received, rank).count;
    }
    shoal_collective_clear(&collective);

    shoal_call_context call_context = request->call_context;
    call_context.is_out_of_memory = counts == nullptr;
    uint64_t *peer_counts = counts != nullptr ? counts + 2 * (size_t)size : nullptr;
    shoal_group_call call = {SHOAL_ALLTOALL, SHOAL_UINT64, .in = counts, .out = peer_counts,
                             .count = 1};
    SHOAL_TRY(shoal_runner_run(runner, &call, &call_context, request->error));

    const shoal_view *view = runner->view;
    for (uint32_t rank = size; peer_counts != nullptr && rank-- > 0;) {
        if (peer_counts[rank] != counts[size + rank]) {
            *mismatch = (count_mismatch){view->members[view->rank], view->members[rank],
                                         peer_counts[rank], counts[size + rank]};
        }
    }
    shoal_reducer reducer = {keep_lowest_receiver, nullptr, sizeof *mismatch};
    call = (shoal_group_call){SHOAL_ALLREDUCE, SHOAL_UINT8, SHOAL_CUSTOM,       .in = mismatch,
                              .out = mismatch, .count = 1,  .reducer = &reducer};
    return shoal_runner_run(runner, &call, &call_context, request->error);
}

shoal_code shoal_composite_diagnose_count_mismatch(shoal_collective_runner *runner,
                                                   shoal_request *request)
{
    uint64_t *counts = calloc(3 * (size_t)runner->view->size, sizeof *counts);
    count_mismatch mismatch = {.receiver = UINT64_MAX};
    shoal_code code = find_count_mismatch(runner, request, counts, &mismatch);
    free(counts);
    SHOAL_TRY(code);
    return shoal_fail(request->error, SHOAL_INVALID_ARGUMENT,
                      "the members' calls differ: in %s, member %" PRIu64
                      " sends a count of %" PRIu64 " to member %" PRIu64 ", which expects %" PRIu64,
                      shoal_call_name(request->call->kind), mismatch.sender, mismatch.sent_count,
                      mismatch.receiver, mismatch.expected_count);
}
