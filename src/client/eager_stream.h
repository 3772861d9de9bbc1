/* The client's eager context on a server, and the StreamingEnqueue call that carries its requests.
 *
 * The stream opens on demand, with the RPCs GetStatus, CreateContext and StreamingEnqueue. Any
 * failure abandons both the stream and the context, which frees the tensors that a partly executed
 * request left on the server. Variables are named resources, and so outlive the context.
 *
 * They do not outlive the server. Its CPU device has a random incarnation for each start, which
 * CreateContext returns. If that changes, the stream sets `data_loss` and sends no request.
 *
 * A replicated server's context does outlive it. The stream then keeps each request until its
 * reply, and after a lost connection sends it again to the shard's primary, in the same context.
 * The ops are numbered, so that the shard applies each once. */
#ifndef SHOAL_CLIENT_EAGER_STREAM_H
#define SHOAL_CLIENT_EAGER_STREAM_H

#include "client/reply.h"
#include "client/shard_locator.h"
#include "proto/eager.pb-c.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/request_pipeline.h"

constexpr size_t SHOAL_EAGER_DEVICE_BYTES = 512;

/* The state of eager_failover.c. */
typedef struct shoal_failover {
    shoal_shard_locator locator;
    uv_timer_t timer;
    uint64_t delay_ms;   /* With which `timer` was last started. */
    uint64_t silence_ms; /* While opening: since any server has answered. */
    bool has_answer;     /* Some server has, since the last failure. */
    bool is_job_replicated;

    /* As of the last check. */
    bool is_waiting;
    uint64_t checked_reply_count;
} shoal_failover;

typedef struct shoal_eager_stream {
    uv_loop_t *loop;
    char target[SHOAL_HOST_PORT_TEXT_BYTES];
    uint64_t connect_timeout_ms;

    shoal_channel *channel; /* nullptr while disconnected. */
    shoal_call *call;       /* The streaming call, or the setup RPC in progress. */
    shoal_request_pipeline pipeline;
    uv_timer_t timer; /* Defers opening the stream, and then sends KeepAlive. */

    char device[SHOAL_EAGER_DEVICE_BYTES];
    uint64_t context_id;        /* For new requests. Each failure replaces it. */
    uint64_t server_context_id; /* The context that may exist on the server, or 0. */
    bool has_context;           /* `context_id` was created. */
    bool closing_context;       /* A CloseContext RPC is in progress. */

    bool is_native;          /* The server is Shoal's native engine. */
    uint64_t incarnation;    /* Of the server that holds the client's variables, or 0. */
    bool accepts_data_loss;  /* The next context adopts the server, even if it has restarted. */
    bool ignores_data_loss;  /* That of a restart before the stream first opened. */
    bool has_several_shards; /* The client has streams to other shards. */
    shoal_error data_loss;   /* SHOAL_OK, or SHOAL_DATA_LOSS until the client is reset. */
    shoal_call *probe;       /* The GetStatus RPC of shoal_eager_stream_probe(), or nullptr. */

    bool is_replicated;
    uint64_t stream_count, op_count, reply_count;
    shoal_failover failover;

    /* Updates complete in order, so two counters identify those that are pending. */
    uint64_t updates_queued;
    uint64_t updates_completed;
    size_t pending_bytes; /* Estimated memory held by requests that have no reply yet. */

    uint64_t update_failures;
    shoal_error update_failure; /* The most recent one. */
    bool failure_unreported;
} shoal_eager_stream;

/* Does not connect yet. On failure there is nothing to close. */
[[nodiscard]] shoal_code shoal_eager_stream_init(shoal_eager_stream *stream, uv_loop_t *loop,
                                                 const char *target, uint64_t connect_timeout_ms,
                                                 shoal_error *error);

/* Names the servers that may know where the shard is, in case its own does not answer at first.
 * `targets[own_index]` is the stream's. */
void shoal_eager_stream_set_peers(shoal_eager_stream *stream, const char *const *targets,
                                  size_t target_count, size_t own_index);

/* Fails all pending requests. `stream` must stay allocated until the loop has closed its
 * handles. */
void shoal_eager_stream_close(shoal_eager_stream *stream);

/* A request to send, and the destination of its reply. */
typedef struct shoal_eager_request {
    Shoal__Tf__EnqueueRequest *message;
    shoal_outgoing_message *outgoing;
    size_t copied_bytes; /* Approximate size of the data that is copied, not borrowed. */
    shoal_reply *reply;  /* Optional. Must stay valid until `reply->done`. */
    bool is_update;      /* A failure is stored in `update_failure`. */
} shoal_eager_request;

/* Queues `request` on the stream, opening the stream if necessary. On return only the borrowed
 * slices of `request` are still referenced. */
[[nodiscard]] shoal_code shoal_eager_stream_enqueue(shoal_eager_stream *stream,
                                                    const shoal_eager_request *request,
                                                    shoal_error *error);

/* Sends `request` as a unary Enqueue RPC, whose failure does not affect the stream. Requires
 * `request->reply`, and fails if the stream is not open. */
[[nodiscard]] shoal_code shoal_eager_stream_send_unary(shoal_eager_stream *stream,
                                                       const shoal_eager_request *request,
                                                       shoal_error *error);

/* Fails all pending requests with `cause`, and closes the connection. Borrowed slices are released
 * in the loop's next iteration. */
void shoal_eager_stream_disconnect(shoal_eager_stream *stream, const shoal_error *cause);

/* If the stream is closed, starts one attempt to fetch the server's incarnation, which sets
 * `data_loss` if it has changed. `probe` is nullptr once the attempt has ended. */
void shoal_eager_stream_probe(shoal_eager_stream *stream);

/* Starts a CloseContext RPC if there is a channel, and a context may exist on the server. */
void shoal_eager_stream_close_context(shoal_eager_stream *stream);

#endif
