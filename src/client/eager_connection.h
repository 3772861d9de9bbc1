/* The functions that the three files of an eager stream share: eager_stream.c queues requests,
 * eager_connection.c opens the context and the streaming call, and eager_failover.c moves them to a
 * shard's new primary. */
#ifndef SHOAL_CLIENT_EAGER_CONNECTION_H
#define SHOAL_CLIENT_EAGER_CONNECTION_H

#include "client/eager_stream.h"

#define SHOAL_EAGER_SERVICE "/tensorflow.eager.EagerService/"

/* ---- eager_stream.c ---- */

/* Abandons the streaming call and the context, and fails all pending requests with `cause`. */
void shoal_eager_stream_fail(shoal_eager_stream *stream, const shoal_error *cause);

/* The `provide_buffer` callback of the streaming call. `context` is the stream. */
void shoal_eager_stream_provide_buffer(shoal_call *call, void *context, const uint8_t *prefix,
                                       size_t message_bytes, shoal_receive_buffer *buffer);

/* ---- eager_connection.c ---- */

/* Starts the first RPC that the stream still needs in order to open. */
void shoal_eager_stream_connect(shoal_eager_stream *stream);

void shoal_eager_stream_abandon_call(shoal_eager_stream *stream);

/* Abandons the call and the probe too. */
void shoal_eager_stream_close_channel(shoal_eager_stream *stream);

/* ---- eager_failover.c ---- */

void shoal_failover_init(shoal_eager_stream *stream);

/* Starts checking periodically that the stream makes progress, if its shard may be replicated. */
void shoal_failover_watch(shoal_eager_stream *stream);
void shoal_failover_stop(shoal_eager_stream *stream);

/* Handles the end of the stream's call with `status`. Keeps the pending requests and connects again
 * if a failover may cure it, and otherwise fails the stream. */
void shoal_failover_handle_error(shoal_eager_stream *stream, const shoal_error *status);

#endif
