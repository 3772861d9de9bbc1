/* gRPC's transparent retry. A server that refuses a stream, with GOAWAY or REFUSED_STREAM, has not
 * processed any of it, so the client may send the call again even if it is not idempotent. Until
 * the server responds, a call keeps a copy of what it has sent. Private to this directory. */
#ifndef SHOAL_RPC_GRPC_CALL_RETRY_H
#define SHOAL_RPC_GRPC_CALL_RETRY_H

#include "rpc/grpc/call_state.h"

/* A call that has sent more than this is not retried. */
constexpr size_t SHOAL_RETRY_BYTES_MAX = 16 * SHOAL_KIB;

/* Records that the first `size_bytes` of `call->send_buffer` are about to be sent. */
void shoal_call_record_sent(shoal_call *call, size_t size_bytes);

/* Makes `call` ineligible for a retry, and frees its copy. */
void shoal_call_commit(shoal_call *call);

/* Returns a refused call to its channel, at most once. Returns false if it is not eligible, and the
 * caller must then end it. */
[[nodiscard]] bool shoal_call_retry(shoal_call *call);

#endif
