/* Delays the output of a server's calls until a position in some sequence is reached, such as the
 * commit of a log record. Held messages stay queued without a copy, and the call goes on receiving.
 * A gate belongs to one loop; see call.h. */
#ifndef SHOAL_RPC_GRPC_OUTPUT_GATE_H
#define SHOAL_RPC_GRPC_OUTPUT_GATE_H

#include "rpc/grpc/call.h"
#include "rpc/grpc/list.h"

/* Must outlive the calls that it holds. */
typedef struct shoal_output_gate {
    shoal_list holds; /* In the order of their positions. */
} shoal_output_gate;

typedef struct shoal_output_hold shoal_output_hold;

void shoal_output_gate_init(shoal_output_gate *gate);
bool shoal_output_gate_is_empty(const shoal_output_gate *gate);

/* Holds the messages and the status that are queued on `call` from now on, until `gate` is opened
 * at `position`, which is at least that of any earlier hold. If an allocation fails, ends the call
 * and returns nullptr. The result is valid until control returns to the loop or `gate` is opened.
 */
shoal_output_hold *shoal_output_gate_hold(shoal_output_gate *gate, shoal_call *call,
                                          uint64_t position);

/* Changes the position of the newest hold. `hold` may be nullptr. */
void shoal_output_hold_set_position(shoal_output_hold *hold, uint64_t position);

/* Releases the holds up to and including `position`. */
void shoal_output_gate_open(shoal_output_gate *gate, uint64_t position);

#endif
