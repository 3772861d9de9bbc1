#include "rpc/grpc/output_gate.h"

#include <stdlib.h>

#include "rpc/grpc/call_state.h"

struct shoal_output_hold {
    shoal_list gate_link;
    shoal_output_hold *next; /* The call's next hold. */
    shoal_call *call;
    uint64_t position;
    uint64_t offset; /* Of the first held byte, among all bytes ever queued on the call. */
};

void shoal_output_gate_init(shoal_output_gate *gate)
{
    shoal_list_init(&gate->holds);
}

bool shoal_output_gate_is_empty(const shoal_output_gate *gate)
{
    return shoal_list_is_empty(&gate->holds);
}

shoal_output_hold *shoal_output_gate_hold(shoal_output_gate *gate, shoal_call *call,
                                          uint64_t position)
{
    shoal_output_hold *hold = call->phase == SHOAL_CALL_OPEN ? malloc(sizeof *hold) : nullptr;
    if (hold == nullptr) {
        if (call->phase == SHOAL_CALL_OPEN) {
            shoal_call_end_out_of_memory(call);
        }
        return nullptr;
    }
    *hold = (shoal_output_hold){.call = call,
                                .position = position,
                                .offset = call->sent_bytes + call->send_buffer.size_bytes};
    shoal_list_append(&gate->holds, &hold->gate_link);
    *(call->first_hold != nullptr ? &call->last_hold->next : &call->first_hold) = hold;
    call->last_hold = hold;
    return hold;
}

void shoal_output_hold_set_position(shoal_output_hold *hold, uint64_t position)
{
    if (hold != nullptr) {
        hold->position = position;
    }
}

static void remove_first_hold(shoal_call *call)
{
    shoal_output_hold *hold = call->first_hold;
    call->first_hold = hold->next;
    shoal_list_remove(&hold->gate_link);
    free(hold);
}

void shoal_output_gate_open(shoal_output_gate *gate, uint64_t position)
{
    while (!shoal_output_gate_is_empty(gate)) {
        const shoal_output_hold *hold =
            SHOAL_CONTAINER_OF(gate->holds.next, shoal_output_hold, gate_link);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed hold has left the list. */
        if (hold->position > position) {
            return;
        }
        shoal_call *call = hold->call;
        remove_first_hold(call);
        if (call->headers_sent || call->phase == SHOAL_CALL_FINISHING) {
            shoal_call_submit_output(call);
        }
    }
}

size_t shoal_call_get_sendable_bytes(const shoal_call *call)
{
    return call->first_hold != nullptr ? call->first_hold->offset - call->sent_bytes
                                       : call->send_buffer.size_bytes;
}

void shoal_call_discard_holds(shoal_call *call)
{
    while (call->first_hold != nullptr) {
        remove_first_hold(call);
    }
}
