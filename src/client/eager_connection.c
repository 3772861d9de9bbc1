#include "client/eager_connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "rpc/codec/device_name.h"

#define GET_STATUS "/tensorflow.WorkerService/GetStatus"

/* The server frees a context that has been unused for KEEP_ALIVE_S. */
constexpr int64_t KEEP_ALIVE_S = 600;
constexpr uint64_t KEEP_ALIVE_INTERVAL_MS = 60000;

/* A probe that times out is harmless: opening the stream checks the incarnation again. */
constexpr uint64_t PROBE_TIMEOUT_MS = 2000;

static shoal_code ensure_channel(shoal_eager_stream *stream, shoal_error *error)
{
    const shoal_shard_locator *locator = &stream->failover.locator;
    return stream->channel != nullptr ? SHOAL_OK
                                      : shoal_shard_locator_open_channel(locator, locator->address,
                                                                         &stream->channel, error);
}

void shoal_eager_stream_abandon_call(shoal_eager_stream *stream)
{
    if (stream->call != nullptr) {
        shoal_call_abandon(stream->call);
        stream->call = nullptr;
    }
    uv_timer_stop(&stream->timer);
}

void shoal_eager_stream_close_channel(shoal_eager_stream *stream)
{
    shoal_eager_stream_abandon_call(stream);
    if (stream->probe != nullptr) {
        shoal_call_abandon(stream->probe);
        stream->probe = nullptr;
    }
    shoal_channel_close(stream->channel);
    stream->channel = nullptr;
}

/* Detecting a restart of the server. */

/* Returns nullptr if there is none. */
static const Shoal__Tf__DeviceAttributes *
find_cpu_device(Shoal__Tf__DeviceAttributes *const *devices, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(devices[i]->device_type, "CPU") == 0) {
            return devices[i];
        }
    }
    return nullptr;
}

static void record_data_loss(shoal_eager_stream *stream)
{
    shoal_error_set(&stream->data_loss, SHOAL_DATA_LOSS,
                    "the server at %s has restarted, and its variables and optimizer state are "
                    "lost: reset the client, then create or restore them",
                    stream->target);
}

/* `device` may be nullptr. */
static void check_incarnation(shoal_eager_stream *stream, const Shoal__Tf__DeviceAttributes *device)
{
    if (device != nullptr && stream->incarnation != 0 &&
        device->incarnation != stream->incarnation) {
        record_data_loss(stream);
    }
}

static void on_probe_status(shoal_call *, void *context, shoal_message *message)
{
    const Shoal__Tf__GetStatusResponse *status = message->proto;
    check_incarnation(context,
                      find_cpu_device(status->device_attributes, status->n_device_attributes));
}

static void on_probe_end(shoal_call *, void *context, const shoal_error *)
{
    ((shoal_eager_stream *)context)->probe = nullptr;
}

void shoal_eager_stream_probe(shoal_eager_stream *stream)
{
    static const shoal_call_callbacks callbacks = {.type =
                                                       &shoal__tf__get_status_response__descriptor,
                                                   .on_message = on_probe_status,
                                                   .on_end = on_probe_end};
    static const Shoal__Tf__GetStatusRequest message = SHOAL__TF__GET_STATUS_REQUEST__INIT;
    if (stream->pipeline.state != SHOAL_PIPELINE_CLOSED || stream->probe != nullptr ||
        stream->incarnation == 0 || stream->data_loss.code != SHOAL_OK ||
        ensure_channel(stream, nullptr) != SHOAL_OK) {
        return;
    }
    const shoal_call_options options = {
        .path = GET_STATUS,
        .callbacks = &callbacks,
        .context = stream,
        .timeout_ms = shoal_min(PROBE_TIMEOUT_MS, stream->connect_timeout_ms)};
    (void)shoal_channel_send_request(stream->channel, &options, &message.base, &stream->probe,
                                     nullptr);
}

/* KeepAlive and CloseContext. Their results are ignored: the next request detects a missing
 * context, and the server frees an unused one. */

static void send_keep_alive(shoal_eager_stream *stream)
{
    static const shoal_call_callbacks no_callbacks;
    const shoal_call_options options = {.path = SHOAL_EAGER_SERVICE "KeepAlive",
                                        .callbacks = &no_callbacks,
                                        .timeout_ms = KEEP_ALIVE_INTERVAL_MS};
    Shoal__Tf__KeepAliveRequest message = SHOAL__TF__KEEP_ALIVE_REQUEST__INIT;
    message.context_id = stream->context_id;
    (void)shoal_channel_send_request(stream->channel, &options, &message.base, nullptr, nullptr);
}

/* Unlike KeepAlive, a request on the stream follows a shard that has moved. */
static void send_empty_request(shoal_eager_stream *stream)
{
    Shoal__Tf__EnqueueRequest message = SHOAL__TF__ENQUEUE_REQUEST__INIT;
    (void)shoal_eager_stream_enqueue(stream, &(shoal_eager_request){.message = &message}, nullptr);
}

static void on_keep_alive(uv_timer_t *timer)
{
    shoal_eager_stream *stream = SHOAL_CONTAINER_OF(timer, shoal_eager_stream, timer);
    (stream->is_replicated ? send_empty_request : send_keep_alive)(stream);
    shoal_pool_trim(KEEP_ALIVE_INTERVAL_MS); /* Frees reply buffers that were not reused. */
}

static void on_context_closed(shoal_call *, void *context, const shoal_error *)
{
    ((shoal_eager_stream *)context)->closing_context = false;
}

void shoal_eager_stream_close_context(shoal_eager_stream *stream)
{
    static const shoal_call_callbacks callbacks = {.on_end = on_context_closed};
    if (stream->channel == nullptr || stream->server_context_id == 0) {
        return;
    }
    const shoal_call_options options = {.path = SHOAL_EAGER_SERVICE "CloseContext",
                                        .callbacks = &callbacks,
                                        .context = stream,
                                        .timeout_ms = stream->connect_timeout_ms};
    Shoal__Tf__CloseContextRequest message = SHOAL__TF__CLOSE_CONTEXT_REQUEST__INIT;
    message.context_id = stream->server_context_id;
    stream->server_context_id = 0;
    stream->closing_context = shoal_channel_send_request(stream->channel, &options, &message.base,
                                                         nullptr, nullptr) == SHOAL_OK;
}

/* The streaming call. */

static void finish_opening(shoal_eager_stream *stream)
{
    uv_timer_start(&stream->timer, on_keep_alive, KEEP_ALIVE_INTERVAL_MS, KEEP_ALIVE_INTERVAL_MS);
    shoal_failover_watch(stream);
    shoal_pipeline_on_open(&stream->pipeline);
}

static void on_stream_message(shoal_call *, void *context, shoal_message *message)
{
    shoal_eager_stream *stream = context;
    stream->reply_count++;
    if (stream->pipeline.state == SHOAL_PIPELINE_OPENING) {
        finish_opening(stream);
    } else if (!shoal_pipeline_on_reply(&stream->pipeline, message)) {
        shoal_eager_stream_fail(
            stream,
            &(shoal_error){SHOAL_INTERNAL, "protocol error: reply with no pending request"});
    }
}

static void on_stream_end(shoal_call *, void *context, const shoal_error *status)
{
    static const shoal_error ended = {SHOAL_UNAVAILABLE, "the server ended the stream"};
    shoal_eager_stream *stream = context;
    stream->call = nullptr;
    shoal_failover_handle_error(stream, status->code != SHOAL_OK ? status : &ended);
}

/* The reply shows that the server is the primary, and that no earlier stream can still run. */
static void send_stream_number(shoal_eager_stream *stream)
{
    Shoal__Tf__NativeEnqueueRequest numbers = SHOAL__TF__NATIVE_ENQUEUE_REQUEST__INIT;
    numbers.stream_number = ++stream->stream_count;
    Shoal__Tf__EnqueueRequest message = SHOAL__TF__ENQUEUE_REQUEST__INIT;
    message.context_id = stream->context_id;
    message.native = &numbers;
    shoal_call_send(stream->call, &message.base);
}

static shoal_code open_stream(shoal_eager_stream *stream, shoal_error *error)
{
    static const shoal_call_callbacks callbacks = {.streaming = true,
                                                   .provide_buffer =
                                                       shoal_eager_stream_provide_buffer,
                                                   .on_message = on_stream_message,
                                                   .on_end = on_stream_end};
    if (stream->data_loss.code != SHOAL_OK) {
        return shoal_error_copy(error, &stream->data_loss);
    }
    const shoal_call_options options = {
        .path = SHOAL_EAGER_SERVICE "StreamingEnqueue", .callbacks = &callbacks, .context = stream};
    SHOAL_TRY(ensure_channel(stream, error));
    SHOAL_TRY(shoal_channel_start_call(stream->channel, &options, &stream->call, error));
    stream->has_context = true;
    (stream->is_replicated ? send_stream_number : finish_opening)(stream);
    return SHOAL_OK;
}

/* Setup: request_status, then create_context, then open_stream. */

/* Calls `next` if `status` is OK. Handles the failure of either. */
static void finish_setup_step(shoal_eager_stream *stream, const shoal_error *status,
                              shoal_code (*next)(shoal_eager_stream *stream, shoal_error *error))
{
    shoal_error error;
    stream->call = nullptr;
    if (status->code == SHOAL_DEADLINE_EXCEEDED) {
        shoal_error_set(&error, SHOAL_UNAVAILABLE, "no task server answered at %s in %g s: %s",
                        stream->target, (double)stream->connect_timeout_ms / 1000, status->message);
    } else if (status->code != SHOAL_OK) {
        shoal_error_set(&error, status->code, "cannot use the task server at %s: %s",
                        stream->target, status->message);
    } else if (next(stream, &error) == SHOAL_OK) {
        return;
    }
    shoal_failover_handle_error(stream, &error);
}

static shoal_code start_setup_step(shoal_eager_stream *stream, const char *path,
                                   const shoal_call_callbacks *callbacks,
                                   const ProtobufCMessage *message, shoal_error *error)
{
    const shoal_call_options options = {.path = path,
                                        .callbacks = callbacks,
                                        .context = stream,
                                        .timeout_ms = stream->connect_timeout_ms,
                                        .wait_for_ready = true};
    return shoal_channel_send_request(stream->channel, &options, message, &stream->call, error);
}

/* Checks this response, not that of GetStatus, since the server may restart between the two. */
static void on_context_response(shoal_call *, void *context, shoal_message *message)
{
    shoal_eager_stream *stream = context;
    const Shoal__Tf__CreateContextResponse *response = message->proto;
    const Shoal__Tf__DeviceAttributes *device =
        find_cpu_device(response->device_attributes, response->n_device_attributes);
    if (stream->accepts_data_loss) {
        stream->accepts_data_loss = false;
        stream->data_loss.code = SHOAL_OK;
    } else {
        check_incarnation(stream, device);
    }
    if (response->native != nullptr && response->native->has_data_loss &&
        !stream->ignores_data_loss) {
        record_data_loss(stream);
    }
    stream->incarnation = device != nullptr ? device->incarnation : 0;
    stream->is_native = response->native != nullptr;
    stream->is_replicated = stream->is_native && response->native->location != nullptr;
    if (stream->is_replicated) {
        shoal_shard_locator_learn(&stream->failover.locator, response->native->location);
    }
}

static void on_context_created(shoal_call *, void *context, const shoal_error *status)
{
    finish_setup_step(context, status, open_stream);
}

/* Creates a context whose cluster contains only this server. */
static shoal_code create_context(shoal_eager_stream *stream, shoal_error *error)
{
    static const shoal_call_callbacks callbacks = {
        .type = &shoal__tf__create_context_response__descriptor,
        .on_message = on_context_response,
        .on_end = on_context_created};
    shoal_device_name device;
    shoal_device_name_parse(stream->device, &device);
    if (device.job[0] == '\0' || device.task < 0) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "the server at %s reports no CPU device", stream->target);
    }

    Shoal__Tf__JobDef__TasksEntry task = SHOAL__TF__JOB_DEF__TASKS_ENTRY__INIT;
    task.key = device.task;
    task.value = stream->target;
    Shoal__Tf__JobDef job = SHOAL__TF__JOB_DEF__INIT;
    job.name = device.job;
    job.n_tasks = 1;
    job.tasks = (Shoal__Tf__JobDef__TasksEntry *[]){&task};
    Shoal__Tf__ClusterDef cluster = SHOAL__TF__CLUSTER_DEF__INIT;
    cluster.n_job = 1;
    cluster.job = (Shoal__Tf__JobDef *[]){&job};
    Shoal__Tf__ServerDef server = SHOAL__TF__SERVER_DEF__INIT;
    server.cluster = &cluster;
    server.job_name = device.job;
    server.task_index = task.key;
    server.protocol = "grpc";
    Shoal__Tf__NativeContextRequest native = SHOAL__TF__NATIVE_CONTEXT_REQUEST__INIT;
    native.job_id = getenv("SHOAL_JOB");
    native.accepts_data_loss = stream->accepts_data_loss;
    native.has_several_shards = stream->has_several_shards;
    Shoal__Tf__CreateContextRequest message = SHOAL__TF__CREATE_CONTEXT_REQUEST__INIT;
    message.native = &native;
    message.server_def = &server;
    message.keep_alive_secs = KEEP_ALIVE_S;
    message.context_id = stream->context_id;

    if (stream->server_context_id != stream->context_id) {
        shoal_eager_stream_close_context(stream);
    }
    stream->server_context_id = stream->context_id;
    return start_setup_step(stream, SHOAL_EAGER_SERVICE "CreateContext", &callbacks, &message.base,
                            error);
}

static void on_status(shoal_call *, void *context, shoal_message *message)
{
    shoal_eager_stream *stream = context;
    const Shoal__Tf__GetStatusResponse *status = message->proto;
    const Shoal__Tf__DeviceAttributes *device =
        find_cpu_device(status->device_attributes, status->n_device_attributes);
    if (device != nullptr) {
        snprintf(stream->device, sizeof stream->device, "%s", device->name);
    }
}

static void on_status_end(shoal_call *, void *context, const shoal_error *status)
{
    finish_setup_step(context, status, create_context);
}

static shoal_code request_status(shoal_eager_stream *stream, shoal_error *error)
{
    static const shoal_call_callbacks callbacks = {.type =
                                                       &shoal__tf__get_status_response__descriptor,
                                                   .on_message = on_status,
                                                   .on_end = on_status_end};
    static const Shoal__Tf__GetStatusRequest message = SHOAL__TF__GET_STATUS_REQUEST__INIT;
    SHOAL_TRY(ensure_channel(stream, error));
    return start_setup_step(stream, GET_STATUS, &callbacks, &message.base, error);
}

void shoal_eager_stream_connect(shoal_eager_stream *stream)
{
    finish_setup_step(stream, &(shoal_error){SHOAL_OK, ""},
                      stream->has_context ? open_stream : request_status);
}
