/* The driver's gRPC methods. Converts the authenticated streams of members, agents and the job's
 * owner into events of the job's state machine, and its actions into messages. */
#include <signal.h>
#include <stdlib.h>

#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "control/auth_server.h"
#include "driver/job/job_state.h"
#include "driver/service/service_state.h"
#include "proto/control.pb-c.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

/* Limits for clients that are not yet authenticated. */
constexpr size_t HANDSHAKE_BYTES_MAX = 64 * SHOAL_KIB;
constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 30000;
constexpr uint32_t CALLS_PER_CONNECTION_MAX = 8;

/* An agent stops reading its tasks' output while this much is unacknowledged. */
constexpr uint64_t OUTPUT_WINDOW_BYTES = SHOAL_MIB;

/* ---- Stream lifetime ---- */

/* Creates the stream for an authenticated `call`. If that fails, cancels `call` and returns
 * nullptr. */
static shoal_driver_stream *create_stream(shoal_driver_service *service, shoal_call *call,
                                          const shoal_call_callbacks *callbacks)
{
    shoal_driver_stream *stream = malloc(sizeof *stream);
    if (stream == nullptr) {
        shoal_call_abandon(call);
        return nullptr;
    }
    *stream = (shoal_driver_stream){.service = service, .call = call};
    DL_APPEND(service->streams, stream);
    shoal_call_set_callbacks(call, callbacks, stream);
    return stream;
}

/* Returns whether the client of `call` is on another host than the driver. */
static bool is_remote(const shoal_call *call)
{
    shoal_address local = shoal_socket_get_local_address(shoal_call_get_socket(call));
    shoal_address peer = shoal_socket_get_peer_address(shoal_call_get_socket(call));
    return shoal_address_get_port(&peer) != 0 && !shoal_address_is_loopback(&peer) &&
           !shoal_address_is_same_host(&local, &peer);
}

static void handle_disconnect(shoal_driver_stream *stream)
{
    shoal_driver_service *service = stream->service;
    if (stream->member != nullptr) {
        shoal_job_on_member_disconnect(service->job, shoal_now_ms(), stream->member);
    } else if (stream->agent != nullptr) {
        shoal_job_on_agent_disconnect(service->job, shoal_now_ms(), stream->agent);
    } else if (stream->server != nullptr) {
        shoal_job_on_server_disconnect(stream->server);
        stream->server = nullptr;
    }
    shoal_driver_service_schedule(service);
}

static void on_half_close(shoal_call *, void *context)
{
    handle_disconnect(context);
}

static void on_end(shoal_call *, void *context, const shoal_error *)
{
    shoal_driver_stream *stream = context;
    handle_disconnect(stream);
    shoal_outbox_cancel_stream(&stream->service->outbox, stream);
    shoal_vouching_remove_stream(stream->voucher);
    DL_DELETE(stream->service->streams, stream);
    free(stream);
}

/* ---- Members ---- */

static void on_member_message(shoal_call *, void *context, shoal_message *received)
{
    shoal_driver_stream *stream = context;
    shoal_driver_service *service = stream->service;
    if (stream->member != nullptr) {
        const Shoal__FromMember *message = received->proto;
        shoal_job_on_member_message(service->job, shoal_now_ms(), stream->member, message);
        /* These change the state without any action. */
        service->outbox.is_stale |=
            service->store != nullptr &&
            (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_COVERAGE ||
             message->message_case == SHOAL__FROM_MEMBER__MESSAGE_RESUMABLE);
    }
    shoal_driver_service_schedule(service);
}

static void on_join(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_member__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_member_message,
                                                   .on_half_close = on_half_close,
                                                   .on_end = on_end};
    shoal_driver_service *service = context;
    shoal_driver_stream *stream = create_stream(service, call, &callbacks);
    if (stream == nullptr) {
        return;
    }
    const Shoal__Join *join = ((const Shoal__FromMember *)envelope)->join;
    shoal_error error;
    if (shoal_commit_check_peer_term(service, join->term) &&
        shoal_job_on_member_join(service->job, shoal_now_ms(), join, stream, is_remote(call),
                                 &stream->member, &error) != SHOAL_OK) {
        shoal_stream_dismiss(stream, &error);
    }
    shoal_driver_service_schedule(service);
}

/* ---- Agents ---- */

static void acknowledge_output(shoal_driver_stream *stream)
{
    if (stream->unacknowledged_bytes > 0 && !stream->service->output_paused) {
        Shoal__OutputAck ack = SHOAL__OUTPUT_ACK__INIT;
        ack.size_bytes = stream->unacknowledged_bytes;
        stream->unacknowledged_bytes = 0;
        shoal_call_send(stream->call, &SHOAL_TO_AGENT(OUTPUT_ACK, output_ack, &ack).base);
    }
}

void shoal_streams_acknowledge_output(shoal_driver_service *service)
{
    for (shoal_driver_stream *stream = service->streams; stream != nullptr; stream = stream->next) {
        acknowledge_output(stream);
    }
}

static void handle_output(shoal_driver_stream *stream, const Shoal__Output *output)
{
    shoal_driver_service *service = stream->service;
    if (shoal_commit_is_deposed(service)) {
        return; /* The agent sends it to the successor. */
    }
    const shoal_role *role = shoal_job_find_role(service->job, output->role);
    if (service->callbacks.on_output != nullptr && role != nullptr &&
        output->task_index < role->task_count &&
        output->attempt < role->tasks[output->task_index].start_count) {
        service->callbacks.on_output(service->context, output);
    }
    if (!service->is_closed) {
        stream->unacknowledged_bytes += output->data.len;
        acknowledge_output(stream);
    }
}

static void on_agent_message(shoal_call *, void *context, shoal_message *received)
{
    shoal_driver_stream *stream = context;
    shoal_driver_service *service = stream->service;
    const Shoal__FromAgent *message = received->proto;
    if (message->message_case == SHOAL__FROM_AGENT__MESSAGE_OWNER_REPLY) {
        shoal_vouching_handle_reply(stream->voucher, message->owner_reply);
    } else if (stream->agent != nullptr) {
        shoal_job_on_agent_message(service->job, shoal_now_ms(), stream->agent, message);
        if (message->message_case == SHOAL__FROM_AGENT__MESSAGE_OUTPUT) {
            handle_output(stream, message->output);
        }
    }
    shoal_driver_service_schedule(service);
}

/* The job waits for as long as all of its agents are silent, since they may be suspended. TCP
 * detects that a host is lost instead: the kernel of a suspended agent still acknowledges probes.
 * The longer timeout lets the job report the loss first if other agents are alive. */
static void enable_host_loss_detection(const shoal_driver_service *service, const shoal_call *call)
{
    uint64_t timeout_ms = service->job->config.spec.heartbeat_timeout_ms;
    shoal_socket_set_keepalive(shoal_call_get_socket(call), timeout_ms);
    shoal_socket_set_user_timeout(shoal_call_get_socket(call), 2 * timeout_ms);
}

static void on_offer(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_agent__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_agent_message,
                                                   .on_half_close = on_half_close,
                                                   .on_end = on_end};
    shoal_driver_service *service = context;
    shoal_driver_stream *stream = create_stream(service, call, &callbacks);
    if (stream == nullptr) {
        return;
    }
    const Shoal__Offer *offer = ((const Shoal__FromAgent *)envelope)->offer;
    Shoal__Accept accept = SHOAL__ACCEPT__INIT;
    accept.program = service->program;
    accept.output_window_bytes = OUTPUT_WINDOW_BYTES;
    shoal_error error;
    stream->is_agent = true;
    if (shoal_commit_check_peer_term(service, offer->term) &&
        shoal_job_on_agent_offer(service->job, shoal_now_ms(), offer, &accept, stream,
                                 is_remote(call), &stream->agent, &error) != SHOAL_OK) {
        shoal_stream_dismiss(stream, &error);
    } else if (stream->agent != nullptr) { /* The job may already have ended the stream. */
        enable_host_loss_detection(service, call);
        stream->voucher = shoal_vouching_add_agent(&service->vouching, call, offer);
        shoal_driver_service_queue_agent_joined(service, offer->name);
    }
    shoal_driver_service_schedule(service);
}

/* ---- The job's owner ---- */

/* With `is_held`, replies only once the effect of the command is stored. */
static void reply_with_status(shoal_driver_stream *stream, bool is_held)
{
    Shoal__Reply reply = SHOAL__REPLY__INIT;
    reply.status = shoal_driver_service_serialize_status(stream->service);
    if (reply.status != nullptr && is_held) {
        shoal_stream_send_message(stream, &SHOAL_TO_OWNER(REPLY, reply, &reply).base);
        shoal_stream_send_status(stream, &(shoal_error){});
    } else if (reply.status != nullptr) {
        shoal_call_reply(stream->call, &SHOAL_TO_OWNER(REPLY, reply, &reply).base);
    } else {
        shoal_call_fail(stream->call, SHOAL_RESOURCE_EXHAUSTED, "no memory for the job's status");
    }
    free(reply.status);
    stream->awaits_end = false;
}

void shoal_streams_reply_to_waiters(shoal_driver_service *service)
{
    for (shoal_driver_stream *stream = service->streams; stream != nullptr; stream = stream->next) {
        if (stream->awaits_end) {
            reply_with_status(stream, false);
        }
    }
}

static shoal_code run_command(shoal_driver_stream *stream, const Shoal__Command *command,
                              shoal_error *error)
{
    shoal_driver_service *service = stream->service;
    switch (command->verb) {
    case SHOAL__COMMAND__VERB__STATUS:
        return SHOAL_OK;
    case SHOAL__COMMAND__VERB__SCALE:
        return shoal_job_scale(service->job, shoal_now_ms(), command->size, error);
    case SHOAL__COMMAND__VERB__STOP:
        shoal_job_stop(service->job, shoal_now_ms(), SIGTERM);
        stream->awaits_end = !service->has_ended;
        return SHOAL_OK;
    case SHOAL__COMMAND__VERB__WAIT:
        stream->awaits_end = !service->has_ended;
        return SHOAL_OK;
    default:
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "unknown Command.verb %d", command->verb);
    }
}

static void on_owner_message(shoal_call *call, void *, shoal_message *received)
{
    shoal_call_fail(call, SHOAL_INVALID_ARGUMENT,
                    "protocol error: unexpected message '%s' after the command",
                    shoal_envelope_get_field_name(received->proto));
}

static void on_command(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_owner__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_owner_message,
                                                   .on_end = on_end};
    shoal_driver_service *service = context;
    shoal_driver_stream *stream = create_stream(service, call, &callbacks);
    if (stream == nullptr) {
        return;
    }
    shoal_error error;
    const Shoal__Command *command = ((const Shoal__FromOwner *)envelope)->command;
    if (shoal_commit_is_deposed(service)) {
        shoal_call_finish(call, &(shoal_error){SHOAL_UNAVAILABLE, "the driver has been replaced"});
    } else if (run_command(stream, command, &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
    } else if (!stream->awaits_end) {
        reply_with_status(stream, command->verb == SHOAL__COMMAND__VERB__SCALE);
    }
    shoal_driver_service_schedule(service);
}

/* ---- Servers and vouchers ---- */

static void on_vouching_open(shoal_call *call, void *context, const void *envelope)
{
    shoal_driver_service *service = context;
    /* A detached agent cannot vouch for its host, so the client must try again. */
    for (const shoal_agent_record *agent = service->job->state.agents; agent != nullptr;
         agent = agent->next) {
        if (agent->stream == nullptr) {
            shoal_call_fail(call, SHOAL_UNAVAILABLE, "the driver is waiting for its agents");
            return;
        }
    }
    shoal_vouching_adopt_call(&service->vouching, call,
                              ((const Shoal__FromVouchingClient *)envelope)->open);
}

static void on_server_message(shoal_call *call, void *context, shoal_message *received)
{
    shoal_driver_stream *stream = context;
    const Shoal__FromServer *message = received->proto;
    if (stream->server != nullptr && message->message_case == SHOAL__FROM_SERVER__MESSAGE_REPORT) {
        shoal_call_send(
            call,
            &SHOAL_TO_SERVER(TABLE, table, &(Shoal__ShardTable)SHOAL__SHARD_TABLE__INIT).base);
        shoal_job_on_server_report(stream->service->job, shoal_now_ms(), stream->server,
                                   message->report);
    }
    shoal_driver_service_schedule(stream->service);
}

static void on_server_open(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_server__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_server_message,
                                                   .on_half_close = on_half_close,
                                                   .on_end = on_end};
    shoal_driver_service *service = context;
    shoal_driver_stream *stream = create_stream(service, call, &callbacks);
    shoal_error error;
    if (stream != nullptr &&
        shoal_job_on_server_open(service->job, shoal_now_ms(),
                                 ((const Shoal__FromServer *)envelope)->open, stream,
                                 &stream->server, &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
    }
    shoal_driver_service_schedule(service);
}

/* ---- All streams ---- */

/* Returns whether `message` tells its receiver nothing about the job's state. */
static bool is_stateless(const ProtobufCMessage *message)
{
    return message->descriptor == &shoal__to_agent__descriptor &&
           ((const Shoal__ToAgent *)message)->message_case == SHOAL__TO_AGENT__MESSAGE_HEARTBEAT;
}

void shoal_streams_send(void *, void *stream, const ProtobufCMessage *message)
{
    shoal_driver_stream *receiver = stream;
    if (receiver != nullptr && is_stateless(message)) {
        shoal_call_send(receiver->call, message);
    } else if (receiver != nullptr) {
        shoal_stream_send_message(receiver, message);
    }
}

static void clear_records(shoal_driver_stream *stream)
{
    shoal_vouching_remove_stream(stream->voucher);
    stream->voucher = nullptr;
    stream->member = nullptr;
    stream->agent = nullptr;
    stream->server = nullptr;
}

void shoal_streams_end(void *, void *stream, const shoal_error *status)
{
    if (stream != nullptr) {
        clear_records(stream);
        shoal_stream_dismiss(stream, status);
    }
}

void shoal_streams_detach(void *, void *stream)
{
    shoal_driver_stream *detached = stream;
    clear_records(detached);
    shoal_call_fail(detached->call, SHOAL_UNAVAILABLE, "the driver expects a new connection");
}

shoal_code shoal_streams_serve(shoal_driver_service *service, uv_loop_t *loop, shoal_error *error)
{
    static const shoal_auth_method methods[] = {
        {&shoal_member_protocol, on_join},        {&shoal_agent_protocol, on_offer},
        {&shoal_owner_protocol, on_command},      {&shoal_vouching_protocol, on_vouching_open},
        {&shoal_shards_protocol, on_server_open},
    };
    const shoal_auth_server_options options = {.methods = methods,
                                               .method_count = SHOAL_COUNT_OF(methods),
                                               .context = service,
                                               .secret = service->secret,
                                               .encryption = service->encryption,
                                               .handshake_bytes_max = HANDSHAKE_BYTES_MAX,
                                               .handshake_timeout_ms = HANDSHAKE_TIMEOUT_MS,
                                               .calls_max = CALLS_PER_CONNECTION_MAX};
    return shoal_auth_server_new(loop, &options, &service->rpc, error);
}

void shoal_streams_abandon(shoal_driver_service *service)
{
    for (shoal_driver_stream *stream = service->streams; stream != nullptr; stream = stream->next) {
        shoal_call_fail(stream->call, SHOAL_UNAVAILABLE, "the driver has shut down");
        shoal_call_abandon(stream->call);
        stream->voucher = nullptr;
    }
    shoal_vouching_close(&service->vouching);
}

void shoal_streams_free(shoal_driver_service *service)
{
    for (shoal_driver_stream *stream = service->streams, *next; stream != nullptr; stream = next) {
        next = stream->next;
        free(stream);
    }
}
