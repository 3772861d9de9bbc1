#include "client/eager_stream.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/secret.h"
#include "client/eager_connection.h"

/* The overhead that each request adds to `pending_bytes`, besides its tensors. */
constexpr size_t REQUEST_BYTES_MIN = SHOAL_KIB;

constexpr size_t SUFFIX_BYTES_MAX = 32;

typedef struct pending_request {
    shoal_pipeline_entry entry;
    shoal_reply *reply;
    bool is_update;
    size_t cost_bytes;
    uint64_t first_op_number;
    /* Set if the request can be sent at once and need not be sent again, and valid only during
     * enqueue. Otherwise it is serialized into `buffer` if it is large, or else into `packed`. */
    const shoal_eager_request *request;
    shoal_buffer *buffer;
    size_t packed_bytes;
    uint8_t packed[];
} pending_request;

static shoal_eager_stream *get_stream(shoal_request_pipeline *pipeline)
{
    return SHOAL_CONTAINER_OF(pipeline, shoal_eager_stream, pipeline);
}

static pending_request *get_pending_request(shoal_pipeline_entry *entry)
{
    return SHOAL_CONTAINER_OF(entry, pending_request, entry);
}

/* Failure handling. */

static void choose_context_id(shoal_eager_stream *stream)
{
    shoal_random_bytes(&stream->context_id, sizeof stream->context_id);
    stream->context_id |= 1; /* 0 means no context. */
}

void shoal_eager_stream_fail(shoal_eager_stream *stream, const shoal_error *cause)
{
    shoal_eager_stream_abandon_call(stream);
    shoal_failover_stop(stream);
    stream->has_context = false;
    choose_context_id(stream);

    uint64_t unconfirmed_count = stream->updates_queued - stream->updates_completed;
    if (unconfirmed_count > 0) {
        stream->update_failures++;
        stream->failure_unreported = true;
        shoal_error_set(&stream->update_failure, cause->code,
                        "%s (%" PRIu64 " queued update%s not confirmed)", cause->message,
                        unconfirmed_count, unconfirmed_count == 1 ? " was" : "s were");
        cause = &stream->update_failure;
    }
    shoal_pipeline_on_failure(&stream->pipeline, cause);
}

void shoal_eager_stream_disconnect(shoal_eager_stream *stream, const shoal_error *cause)
{
    shoal_eager_stream_fail(stream, cause);
    shoal_eager_stream_close_channel(stream);
}

void shoal_eager_stream_provide_buffer(shoal_call *, void *context, const uint8_t *prefix,
                                       size_t message_bytes, shoal_receive_buffer *buffer)
{
    shoal_pipeline_entry *first = ((shoal_eager_stream *)context)->pipeline.head;
    if (first != nullptr && get_pending_request(first)->reply != nullptr) {
        shoal_reply_provide_buffer(get_pending_request(first)->reply, prefix, message_bytes,
                                   buffer);
    }
}

static void on_open_timer(uv_timer_t *timer)
{
    shoal_eager_stream *stream = SHOAL_CONTAINER_OF(timer, shoal_eager_stream, timer);
    shoal_failover_watch(stream);
    shoal_eager_stream_connect(stream);
}

/* The shoal_pipeline_ops. */

static void schedule_open(shoal_request_pipeline *pipeline)
{
    uv_timer_start(&get_stream(pipeline)->timer, on_open_timer, 0, 0);
}

static void send_on_call(shoal_call *call, const shoal_eager_request *request)
{
    if (shoal_outgoing_send(request->outgoing, call, &request->message->base, nullptr) !=
        SHOAL_OK) {
        shoal_call_cancel(call);
    }
}

static void release_buffer(void *buffer)
{
    shoal_buffer_release(buffer);
}

/* Concatenated messages merge, so the number can follow a request that was serialized before the
 * server was known to be replicated. */
static void send_packed(const shoal_eager_stream *stream, const pending_request *pending)
{
    Shoal__Tf__NativeEnqueueRequest numbers = SHOAL__TF__NATIVE_ENQUEUE_REQUEST__INIT;
    numbers.first_op_number = pending->first_op_number;
    Shoal__Tf__EnqueueRequest suffix = SHOAL__TF__ENQUEUE_REQUEST__INIT;
    suffix.native = stream->is_replicated ? &numbers : nullptr;
    uint8_t packed_suffix[SUFFIX_BYTES_MAX];
    shoal_byte_slice slices[] = {
        {.data = pending->packed, .size_bytes = pending->packed_bytes},
        {.data = packed_suffix, .size_bytes = protobuf_c_message_pack(&suffix.base, packed_suffix)},
    };
    if (pending->buffer != nullptr) {
        slices[0].data = pending->buffer->data;
        slices[0].release =
            (shoal_release_callback){release_buffer, shoal_buffer_retain(pending->buffer)};
    }
    shoal_call_send_slices(stream->call, slices, stream->is_replicated ? 2 : 1);
}

static void send_request(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry)
{
    const pending_request *pending = get_pending_request(entry);
    if (pending->request != nullptr) {
        send_on_call(get_stream(pipeline)->call, pending->request);
    } else {
        send_packed(get_stream(pipeline), pending);
    }
}

static void complete_request(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry,
                             shoal_message *message, const shoal_error *failure)
{
    shoal_eager_stream *stream = get_stream(pipeline);
    pending_request *completed = get_pending_request(entry);
    shoal_reply *reply = completed->reply;
    if (reply != nullptr) {
        reply->done = true;
        if (failure != nullptr) {
            reply->code = shoal_error_copy(reply->error, failure);
            stream->failure_unreported &= failure != &stream->update_failure;
        } else {
            shoal_reply_receive(reply, message);
        }
    }
    stream->updates_completed += completed->is_update;
    stream->pending_bytes -= completed->cost_bytes;
    shoal_buffer_release(completed->buffer);
    free(completed);
}

shoal_code shoal_eager_stream_enqueue(shoal_eager_stream *stream,
                                      const shoal_eager_request *request, shoal_error *error)
{
    request->message->context_id = stream->context_id;
    bool send_immediately = stream->pipeline.state == SHOAL_PIPELINE_OPEN && !stream->is_replicated;
    size_t packed_bytes =
        send_immediately ? 0 : protobuf_c_message_get_packed_size(&request->message->base);
    shoal_buffer *buffer = nullptr;
    if (packed_bytes >= SHOAL_ZERO_COPY_BYTES_MIN) {
        SHOAL_TRY(shoal_buffer_new(packed_bytes, &buffer, error));
    }
    pending_request *queued = malloc(sizeof *queued + (buffer != nullptr ? 0 : packed_bytes));
    if (queued == nullptr) {
        shoal_buffer_release(buffer);
        return shoal_fail_memory(error, "a request");
    }

    *queued = (pending_request){
        .reply = request->reply,
        .is_update = request->is_update,
        .cost_bytes = REQUEST_BYTES_MIN + (send_immediately ? request->copied_bytes : packed_bytes),
        .request = send_immediately ? request : nullptr,
        .first_op_number = stream->op_count + 1,
        .buffer = buffer,
        .packed_bytes = packed_bytes,
    };
    stream->op_count += request->message->n_queue;
    if (!send_immediately) {
        protobuf_c_message_pack(&request->message->base,
                                buffer != nullptr ? buffer->data : queued->packed);
    }
    stream->updates_queued += request->is_update;
    stream->pending_bytes += queued->cost_bytes;
    shoal_pipeline_push(&stream->pipeline, &queued->entry);
    return SHOAL_OK;
}

/* Unary requests. */

static void on_unary_end(shoal_call *, void *context, const shoal_error *status)
{
    shoal_reply *reply = context;
    reply->done = true;
    if (status->code != SHOAL_OK) {
        reply->code = shoal_error_copy(reply->error, status);
    }
}

shoal_code shoal_eager_stream_send_unary(shoal_eager_stream *stream,
                                         const shoal_eager_request *request, shoal_error *error)
{
    static const shoal_call_callbacks callbacks = {.on_end = on_unary_end};
    if (stream->pipeline.state != SHOAL_PIPELINE_OPEN) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "lost the stream to %s", stream->target);
    }
    const shoal_call_options options = {
        .path = SHOAL_EAGER_SERVICE "Enqueue", .callbacks = &callbacks, .context = request->reply};
    shoal_call *call;
    SHOAL_TRY(shoal_channel_start_call(stream->channel, &options, &call, error));
    request->message->context_id = stream->context_id;
    send_on_call(call, request);
    shoal_call_half_close(call);
    return SHOAL_OK;
}

shoal_code shoal_eager_stream_init(shoal_eager_stream *stream, uv_loop_t *loop, const char *target,
                                   uint64_t connect_timeout_ms, shoal_error *error)
{
    static const shoal_pipeline_ops ops = {schedule_open, send_request, complete_request};
    shoal_host_port address;
    SHOAL_TRY(shoal_host_port_parse(target, -1, &address, error));

    *stream = (shoal_eager_stream){
        .loop = loop, .connect_timeout_ms = connect_timeout_ms, .pipeline.ops = &ops};
    shoal_host_port_format(address.host, address.port, stream->target);
    uv_timer_init(loop, &stream->timer);
    shoal_failover_init(stream);
    choose_context_id(stream);
    return SHOAL_OK;
}

void shoal_eager_stream_close(shoal_eager_stream *stream)
{
    shoal_eager_stream_disconnect(stream, &(shoal_error){SHOAL_CANCELLED, "the client was closed"});
    uv_close((uv_handle_t *)&stream->timer, nullptr);
    uv_close((uv_handle_t *)&stream->failover.timer, nullptr);
}
