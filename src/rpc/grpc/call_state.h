/* The definition of shoal_call, and the operations that the channel, the connection and the HTTP/2
 * session perform on it. Private to this directory. */
#ifndef SHOAL_RPC_GRPC_CALL_STATE_H
#define SHOAL_RPC_GRPC_CALL_STATE_H

#include "rpc/framing/deframer.h"
#include "rpc/framing/slice_buffer.h"
#include "rpc/grpc/rpc_context.h"

#define SHOAL_DEADLINE_MESSAGE "deadline exceeded"
#define SHOAL_CHANNEL_CLOSED_MESSAGE "the channel was closed"
#define SHOAL_CALL_OUT_OF_MEMORY_MESSAGE "no memory for a call's data"

typedef enum shoal_call_phase {
    SHOAL_CALL_OPEN,
    SHOAL_CALL_FINISHING, /* The server's status is set, and not yet sent. */
    SHOAL_CALL_ENDED,     /* `on_end` is pending. */
} shoal_call_phase;

struct shoal_call {
    shoal_rpc_context *rpc_context;
    struct shoal_http2_connection *connection; /* nullptr while detached. */
    shoal_list link;          /* In a list of `calls`, `waiting_calls` or `detached_calls`. */
    shoal_deferred_task task; /* Runs the pending callbacks. */
    const shoal_call_callbacks *callbacks;
    void *context;
    const char *path;
    int32_t stream_id; /* 0 until the HTTP/2 stream exists. */

    shoal_call_phase phase;
    shoal_code code;
    char *status_message; /* Owned. May be nullptr. */
    uint64_t deadline_ms; /* 0 if there is none. */
    uv_timer_t *timer;    /* Allocated for the first deadline. */
    uint64_t timer_remaining_ms;

    shoal_slice_buffer send_buffer;
    uint64_t sent_bytes;                              /* Ever removed from `send_buffer`. */
    struct shoal_output_hold *first_hold, *last_hold; /* See output_gate.h. */
    shoal_slice_buffer sent_copy;                     /* See call_retry.h. */
    struct shoal_channel *retry_channel;              /* nullptr unless the call may be retried. */
    shoal_slice_buffer backlog; /* Bytes received while delivery was suspended. */
    shoal_deframer deframer;
    uv_timer_t *admission_timer;    /* Allocated when a message first waits for memory. */
    uint64_t admission_deadline_ms; /* 0 unless the current message has waited. */

    bool wait_for_ready;
    bool is_retry;
    bool start_pending; /* `on_start` has yet to run. */
    bool paused;
    bool is_admitted;   /* The current message is counted in message_admission.h. */
    bool awaits_buffer; /* The current message waits for memory. */
    bool input_lost;    /* The backlog did not fit in memory, so the call fails when it resumes. */
    bool congested;     /* `on_drained` has yet to run. */
    bool has_received;  /* At least one message was delivered. */
    bool end_received;  /* The peer has ended its half of the stream. */
    bool end_delivered; /* That end has been processed. */
    bool half_closed;   /* Client only: no more messages will be queued. */
    bool headers_sent;
    bool end_sent;
    bool stream_closed;
};

/* Returns nullptr if the allocation fails. The call frees itself after `on_end`. */
shoal_call *shoal_call_new(shoal_rpc_context *rpc_context, const shoal_call_callbacks *callbacks,
                           void *context);

/* Moves the call to `connection`, and schedules `on_start` unless this is a retry.
 * shoal_call_deliver_start() runs it immediately instead. */
void shoal_call_attach(shoal_call *call, struct shoal_http2_connection *connection);
void shoal_call_deliver_start(shoal_call *call);

/* Removes the call from its connection or list, and resets its stream if that is still open. */
void shoal_call_detach(shoal_call *call);

/* Starts a detached call as soon as `channel` has a connection. */
void shoal_channel_requeue_call(struct shoal_channel *channel, shoal_call *call);

/* Returns the message for `call->code`, or a placeholder if its allocation failed. */
const char *shoal_call_get_status_message(const shoal_call *call);

/* Ends the call immediately, resets its stream and schedules `on_end`. Does nothing if the call has
 * already ended. */
void shoal_call_end(shoal_call *call, shoal_code code, const char *status_message);
void shoal_call_end_all(shoal_list *calls, shoal_code code, const char *status_message);

/* Ends the call with SHOAL_UNAVAILABLE or, with `wait_for_ready`, only stores `cause` for the error
 * that a later deadline reports. A `cause` of SHOAL_UNAUTHENTICATED ends any call. */
void shoal_call_on_connect_failed(shoal_call *call, const shoal_error *cause);

/* Pass the payload of a DATA frame, or the end of the peer's stream, to the call. A server ignores
 * `code` and `status_message`. */
void shoal_call_receive(shoal_call *call, const uint8_t *data, size_t size_bytes);
void shoal_call_receive_end(shoal_call *call, shoal_code code, const char *status_message);

/* Returns the memory into which the call's next bytes may be read directly, or an empty range. */
struct iovec shoal_call_get_read_target(const shoal_call *call);

/* Report that bytes were removed from `send_buffer`, or that this side's END_STREAM was sent. */
void shoal_call_on_data_sent(shoal_call *call);
void shoal_call_on_end_sent(shoal_call *call);

/* Returns the size of the prefix of `send_buffer` that no output gate holds. */
size_t shoal_call_get_sendable_bytes(const shoal_call *call);

/* Removes an ended call from its output gate. */
void shoal_call_discard_holds(shoal_call *call);

/* ---- Shared by call.c, call_send.c and call_receive.c ---- */

/* Queues the task that runs the call's pending callbacks. */
void shoal_call_schedule_task(shoal_call *call);

/* The first stores the status that `on_end` receives, and the second ends the call with it. */
void shoal_call_set_status(shoal_call *call, shoal_code code, const char *status_message);
void shoal_call_end_with_stored_status(shoal_call *call);

void shoal_call_end_out_of_memory(shoal_call *call);

/* Ends the call because of an error in it. A server sends the status to the client. */
void shoal_call_reject(shoal_call *call, shoal_code code, const char *status_message);

/* Passes the queued messages, half-close or status to the connection, if there is one. */
void shoal_call_submit_output(shoal_call *call);

/* Delivers `backlog`, and then the end of the stream, until delivery is suspended. */
void shoal_call_deliver_backlog(shoal_call *call);

/* Frees the message that is being received. */
void shoal_call_discard_message(shoal_call *call);

#endif
