/* One gRPC call, on the client or the server. A channel starts calls, and a service accepts them.
 *
 * A call belongs to a libuv loop: use it only on that loop's thread, where its callbacks run too.
 * No function of a call, channel or service invokes a callback before it returns, and a callback
 * may call any of those functions. A call is valid until its `on_end` returns. Operations on a call
 * that is ending have no effect.
 *
 * Messages that are sent during one loop iteration are batched into one write. */
#ifndef SHOAL_RPC_GRPC_CALL_H
#define SHOAL_RPC_GRPC_CALL_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

#include "base/macros.h"
#include "rpc/framing/message.h"
#include "rpc/net/address.h"

/* A call with more unsent bytes than this is congested. */
constexpr size_t SHOAL_RPC_CONGESTED_BYTES = SHOAL_MIB;

typedef struct shoal_call shoal_call;

/* How a call's messages are parsed, and the callbacks of its owner. Every field is optional. */
typedef struct shoal_call_callbacks {
    /* The type of incoming messages. A message that cannot be unpacked ends the call. */
    const ProtobufCMessageDescriptor *type;

    /* Whether any number of messages may arrive. If false, any count but one is an error. */
    bool streaming;

    /* The call has a connection. Before this, none of its data has been sent. */
    void (*on_start)(shoal_call *call, void *context);

    /* May fill in `receive_buffer` for a large message of `message_bytes` that begins with
     * `prefix`. If it is left zeroed, the message is buffered internally. */
    void (*provide_buffer)(shoal_call *call, void *context,
                           const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES], size_t message_bytes,
                           shoal_receive_buffer *receive_buffer);

    void (*on_message)(shoal_call *call, void *context, shoal_message *message);

    /* Server only: the client has sent its last message. */
    void (*on_half_close)(shoal_call *call, void *context);

    /* The call was congested, and no longer is. */
    void (*on_drained)(shoal_call *call, void *context);

    /* Runs exactly once, as the last callback. `status` is never nullptr. It is the status that the
     * server sent, unless the call ended early: then it is SHOAL_CANCELLED,
     * SHOAL_DEADLINE_EXCEEDED, SHOAL_UNAVAILABLE for a lost connection, or the error of an invalid
     * message. */
    void (*on_end)(shoal_call *call, void *context, const shoal_error *status);
} shoal_call_callbacks;

/* Sets the `context` that later callbacks receive. */
void shoal_call_set_context(shoal_call *call, void *context);

/* Passes the call to a new owner. `callbacks` must outlive the call. */
void shoal_call_set_callbacks(shoal_call *call, const shoal_call_callbacks *callbacks,
                              void *context);

/* Returns the method's path, "/package.Service/Method". */
const char *shoal_call_get_path(const shoal_call *call);

/* Cancels the call unless it is already finished, and disables all its callbacks, including
 * `on_end`. The caller must not use `call` afterwards. */
void shoal_call_abandon(shoal_call *call);

/* Queue one message. The call ends with SHOAL_RESOURCE_EXHAUSTED if the message is too large or an
 * allocation fails. Each slice's `release` runs exactly once in either case. */
void shoal_call_send(shoal_call *call, const ProtobufCMessage *message);
void shoal_call_send_slices(shoal_call *call, const shoal_byte_slice *slices, size_t slice_count);

/* Client only: signals that no more messages follow. */
void shoal_call_half_close(shoal_call *call);

/* Server only: send the status after the queued messages. No callback but `on_end` runs afterwards.
 * A `status` of nullptr means SHOAL_OK. */
void shoal_call_finish(shoal_call *call, const shoal_error *status);
void shoal_call_fail(shoal_call *call, shoal_code code, const char *format, ...) SHOAL_PRINTF(3, 4);

/* Server only: sends `message` and finishes with SHOAL_OK. */
void shoal_call_reply(shoal_call *call, const ProtobufCMessage *message);

/* Ends the call on both sides with SHOAL_CANCELLED, and discards unsent messages. */
void shoal_call_cancel(shoal_call *call);

/* Ends the call with SHOAL_DEADLINE_EXCEEDED after `timeout_ms`, replacing this side's previous
 * deadline. 0 disables the deadline. */
void shoal_call_set_timeout(shoal_call *call, uint64_t timeout_ms);

/* Sets the size limit for incoming messages, for example after the peer is authenticated. */
void shoal_call_set_message_limit(shoal_call *call, size_t message_bytes_max);

/* Suspend and resume the delivery of messages and of the end of the stream. Flow control stops the
 * peer while the call is paused. The next message may still be read into its receive buffer, so its
 * transfer overlaps with the processing of the previous one. */
void shoal_call_pause(shoal_call *call);
void shoal_call_resume(shoal_call *call);

/* A sender that can wait should stop sending on a congested call until `on_drained`. A service
 * delivers no messages on a congested call, which applies backpressure to a client that does not
 * read its replies. */
bool shoal_call_is_congested(const shoal_call *call);
size_t shoal_call_get_unsent_bytes(const shoal_call *call);

/* Returns the connection's socket, or -1 before `on_start` and once the call is ending. It is for
 * querying addresses, setting options, and closing in a forked child. */
int shoal_call_get_socket(const shoal_call *call);

/* Returns whether the call's connection uses TLS, and so whether the peer has proved that it has
 * the secret. Returns false before `on_start` and once the call is ending. */
bool shoal_call_is_encrypted(const shoal_call *call);

#endif
