/* Streams a job's log files to each subscriber in passes. A pass reads every file from the
 * subscriber's offset to its current end, and suspends while the call is congested. A timer starts
 * further passes for a subscriber that follows the logs. The first pass that starts after the job
 * has ended is the last, and is followed by the final status. */
#include "launch/logs/log_service.h"

#include <jansson.h>
#include <stdlib.h>
#include <utlist.h>

#include "control/auth_server.h"
#include "driver/monitor/event_writer.h"
#include "launch/logs/log_reader.h"
#include "launch/util/host_address.h"
#include "proto/log_service.pb-c.h"
#include "rpc/net/listener.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 10000;
constexpr size_t HANDSHAKE_BYTES_MAX = 1024;

/* How long subscribers may take to read the remaining logs after the job has ended. */
constexpr uint64_t FINISH_TIMEOUT_MS = 30000;

typedef enum subscriber_state {
    SUBSCRIBER_IDLE,
    SUBSCRIBER_IN_PASS,
    SUBSCRIBER_DONE,
} subscriber_state;

/* An authenticated call. */
typedef struct subscriber {
    struct subscriber *prev;
    struct subscriber *next;
    shoal_log_service *log_service;
    shoal_call *call;
    subscriber_state state;
    bool follows;
    bool pass_is_final; /* The current pass started after the job had ended. */
    shoal_log_reader logs;
} subscriber;

struct shoal_log_service {
    const shoal_job_record *job;
    shoal_log_service_options options;
    uint64_t file_id_mask; /* Random, so that the files of two drivers have different ids. */
    shoal_listener *listener;
    shoal_auth_server *server;
    uv_timer_t timer;
    subscriber *subscribers;
    bool was_followed;           /* A subscriber has requested to follow the output. */
    uint64_t finish_deadline_ms; /* 0 while the job runs. */
};

static void send_status(const subscriber *reader)
{
    char path[PATH_MAX];
    json_t *status = json_load_file(
        shoal_job_record_get_path(reader->log_service->job, SHOAL_STATUS_FILE, path), 0, nullptr);
    char *json = json_dumps(status, JSON_COMPACT);
    if (json != nullptr) {
        shoal_call_send(reader->call, &SHOAL_TO_READER(STATUS, status, json).base);
    }
    free(json);
    json_decref(status);
}

static void end_pass(subscriber *reader)
{
    reader->state = SUBSCRIBER_IDLE;
    if (reader->pass_is_final) {
        send_status(reader);
    }
    if (reader->pass_is_final || !reader->follows) {
        reader->state = SUBSCRIBER_DONE;
        shoal_call_finish(reader->call, nullptr);
    }
}

/* Starts a pass if none is in progress, and sends until it ends or the call is congested. */
static void send_pending_logs(subscriber *reader)
{
    if (reader->state == SUBSCRIBER_IDLE) {
        shoal_error error;
        if (shoal_log_reader_begin_pass(&reader->logs, &error) != SHOAL_OK) {
            reader->state = SUBSCRIBER_DONE;
            shoal_call_finish(reader->call, &error);
            return;
        }
        reader->state = SUBSCRIBER_IN_PASS;
        reader->pass_is_final = reader->log_service->finish_deadline_ms != 0;
    }
    while (reader->state == SUBSCRIBER_IN_PASS && !shoal_call_is_congested(reader->call)) {
        shoal_log_chunk chunk;
        if (!shoal_log_reader_next(&reader->logs, &chunk)) {
            end_pass(reader);
            return;
        }
        Shoal__Output output =
            shoal_log_stream_to_output(chunk.stream, chunk.data, chunk.size_bytes);
        output.file_id = chunk.file_id ^ reader->log_service->file_id_mask;
        output.offset = chunk.offset;
        shoal_call_send(reader->call, &SHOAL_TO_READER(OUTPUT, output, &output).base);
    }
}

static void on_unexpected_message(shoal_call *call, void *context, shoal_message *message)
{
    subscriber *reader = context;
    reader->state = SUBSCRIBER_DONE;
    shoal_call_fail(call, SHOAL_INVALID_ARGUMENT,
                    "protocol error: unexpected message '%s' after the request",
                    shoal_envelope_get_field_name(message->proto));
}

static void on_drained(shoal_call *, void *context)
{
    send_pending_logs(context);
}

static void remove_subscriber(shoal_log_service *log_service, subscriber *reader)
{
    DL_DELETE(log_service->subscribers, reader);
    shoal_log_reader_close(&reader->logs);
    free(reader);
}

static void on_end(shoal_call *, void *context, const shoal_error *)
{
    subscriber *reader = context;
    remove_subscriber(reader->log_service, reader);
}

static bool reject_all_streams(void *, const shoal_log_stream_id *)
{
    return false;
}

static void on_request(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_reader__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_unexpected_message,
                                                   .on_drained = on_drained,
                                                   .on_end = on_end};
    shoal_log_service *log_service = context;
    const Shoal__FromReader__Request *request = ((const Shoal__FromReader *)envelope)->request;
    subscriber *reader = malloc(sizeof *reader);
    if (reader == nullptr) {
        shoal_call_abandon(call);
        return;
    }
    *reader = (subscriber){.log_service = log_service,
                           .call = call,
                           .state = SUBSCRIBER_IDLE,
                           .follows = request->follow,
                           .logs.job = log_service->job,
                           .logs.filter = request->status_only ? reject_all_streams : nullptr};
    DL_APPEND(log_service->subscribers, reader);
    shoal_call_set_callbacks(call, &callbacks, reader);
    log_service->was_followed |= request->follow && !request->status_only;
    send_pending_logs(reader);
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void close_log_service(shoal_log_service *log_service)
{
    while (log_service->subscribers != nullptr) {
        shoal_call_abandon(log_service->subscribers->call);
        remove_subscriber(log_service, log_service->subscribers);
    }
    shoal_listener_close(log_service->listener);
    shoal_auth_server_close(log_service->server);
    uv_close((uv_handle_t *)&log_service->timer, on_closed);
}

static void on_tick(uv_timer_t *timer)
{
    shoal_log_service *log_service = timer->data;
    for (subscriber *reader = log_service->subscribers; reader != nullptr; reader = reader->next) {
        send_pending_logs(reader);
    }
    bool is_in_use = log_service->subscribers != nullptr ||
                     shoal_auth_server_has_handshakes(log_service->server) ||
                     !log_service->was_followed || log_service->options.retention_ms > 0;
    if (log_service->finish_deadline_ms != 0 &&
        (!is_in_use || uv_now(timer->loop) >= log_service->finish_deadline_ms)) {
        close_log_service(log_service);
    }
}

static void on_accept(void *context, int fd, const shoal_address *)
{
    const shoal_log_service *log_service = context;
    shoal_auth_server_adopt(log_service->server, fd);
}

static shoal_code start_listening(shoal_log_service *log_service, const char *driver_address,
                                  shoal_job_record *job, shoal_error *error)
{
    static const shoal_auth_method method = {&shoal_log_protocol, on_request};
    const shoal_auth_server_options options = {.methods = &method,
                                               .method_count = 1,
                                               .context = log_service,
                                               .secret = shoal_secret_from_text(job->secret),
                                               .handshake_bytes_max = HANDSHAKE_BYTES_MAX,
                                               .handshake_timeout_ms = HANDSHAKE_TIMEOUT_MS,
                                               .calls_max = 1};
    SHOAL_TRY(
        shoal_auth_server_new(log_service->timer.loop, &options, &log_service->server, error));

    shoal_address address;
    SHOAL_TRY(shoal_address_parse(driver_address, &address, error));
    shoal_address_set_port(&address, log_service->options.port);
    int fd;
    SHOAL_TRY(shoal_socket_listen(&address, &fd, error));
    address = shoal_socket_get_local_address(fd);
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_host_get_reachable_address(shoal_address_format(&address, text),
                                     job->log_service_address);
    return shoal_listener_new(log_service->timer.loop, fd, on_accept, log_service,
                              &log_service->listener, error);
}

shoal_code shoal_log_service_open(uv_loop_t *loop, const char *driver_address,
                                  shoal_log_service_options options, shoal_job_record *job,
                                  shoal_log_service **out, shoal_error *error)
{
    shoal_log_service *log_service = calloc(1, sizeof *log_service);
    if (log_service == nullptr) {
        return shoal_fail_memory(error, "the log service");
    }
    log_service->job = job;
    log_service->options = options;
    shoal_random_bytes(&log_service->file_id_mask, sizeof log_service->file_id_mask);
    uv_timer_init(loop, &log_service->timer);
    log_service->timer.data = log_service;
    shoal_code code = start_listening(log_service, driver_address, job, error);
    if (code != SHOAL_OK) {
        close_log_service(log_service);
        return code;
    }
    uv_timer_start(&log_service->timer, on_tick, SHOAL_LOG_PASS_INTERVAL_MS,
                   SHOAL_LOG_PASS_INTERVAL_MS);
    *out = log_service;
    return SHOAL_OK;
}

void shoal_log_service_finish(shoal_log_service *log_service)
{
    log_service->finish_deadline_ms =
        uv_now(log_service->timer.loop) +
        shoal_max(FINISH_TIMEOUT_MS, log_service->options.retention_ms);
}
