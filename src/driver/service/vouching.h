/* The driver's side of proto/vouching.proto: it routes each server's query to the vouchers on the
 * client's host. It is independent of the job's state machine. */
#ifndef SHOAL_DRIVER_SERVICE_VOUCHING_H
#define SHOAL_DRIVER_SERVICE_VOUCHING_H

#include "proto/agent.pb-c.h"
#include "rpc/grpc/call.h"

/* The stream of a server or a voucher. */
typedef struct shoal_vouching_stream shoal_vouching_stream;

/* A zeroed router is empty. */
typedef struct shoal_vouching_router {
    shoal_vouching_stream *streams;
} shoal_vouching_router;

/* Takes ownership of an authenticated `call` of the Vouching service, which began with `open`. */
void shoal_vouching_adopt_call(shoal_vouching_router *router, shoal_call *call,
                               const Shoal__FromVouchingClient__Open *open);

/* Registers the agent that sent `offer` on `call` as a voucher. `call` remains the caller's. If an
 * allocation fails, fails `call` and returns nullptr. */
shoal_vouching_stream *shoal_vouching_add_agent(shoal_vouching_router *router, shoal_call *call,
                                                const Shoal__Offer *offer);

/* Handles the reply to the oldest unanswered query of `voucher`, which may be nullptr. */
void shoal_vouching_handle_reply(shoal_vouching_stream *voucher, const Shoal__OwnerReply *reply);

/* Frees `stream`, which may be nullptr, and passes its unanswered queries to other vouchers. */
void shoal_vouching_remove_stream(shoal_vouching_stream *stream);

/* Ends the calls that the router owns, and frees all streams. */
void shoal_vouching_close(shoal_vouching_router *router);

#endif
