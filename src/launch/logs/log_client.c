#include "launch/logs/log_client.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "control/auth_client.h"
#include "launch/job/job_status.h"
#include "launch/logs/line_merger.h"
#include "launch/util/main_loop.h"
#include "launch/util/signals.h"
#include "proto/log_service.pb-c.h"
#include "rpc/oneof.h"

/* Bounds the handshake, or the whole call if only the status is requested. */
constexpr uint64_t RESPONSE_TIMEOUT_MS = 10000;

typedef struct log_client {
    const shoal_job_record *job;
    const shoal_log_client_options *options;
    json_t *initial_offsets; /* `options->read_offsets` before this read. */
    shoal_auth_client stream;
    shoal_signal_watcher signals;
    shoal_error error;
} log_client;

static shoal_code send_request(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    log_client *self = context;
    Shoal__FromReader__Request request = SHOAL__FROM_READER__REQUEST__INIT;
    request.proof = proof;
    request.follow = self->options->follow;
    request.status_only = self->options->on_output == nullptr;
    shoal_auth_client_send(&self->stream, &SHOAL_FROM_READER(REQUEST, request, &request).base);
    if (!request.status_only) {
        shoal_auth_client_set_timeout(&self->stream, 0);
    }
    return SHOAL_OK;
}

/* Marks `output` as read, and returns how many of its bytes already were. */
static size_t advance_offset(const log_client *self, const Shoal__Output *output)
{
    json_t *read_offsets = self->options->read_offsets;
    if (read_offsets == nullptr) {
        return 0;
    }
    char key[sizeof "0123456789abcdef"];
    snprintf(key, sizeof key, "%" PRIx64, output->file_id);
    uint64_t offset = (uint64_t)json_integer_value(json_object_get(self->initial_offsets, key));
    uint64_t end = shoal_max(offset, output->offset + output->data.len);
    json_object_set_new(read_offsets, key, json_integer((json_int_t)end));
    return shoal_min(shoal_saturating_subtract(offset, output->offset), output->data.len);
}

static shoal_code on_message(void *context, shoal_message *received, shoal_error *error)
{
    log_client *self = context;
    const Shoal__ToReader *message = received->proto;
    if (message->message_case == SHOAL__TO_READER__MESSAGE_STATUS) {
        shoal_status_save_from_driver(self->job, message->status);
        return SHOAL_OK;
    }
    if (message->message_case != SHOAL__TO_READER__MESSAGE_OUTPUT ||
        self->options->on_output == nullptr) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "protocol error: unexpected message '%s'",
                          shoal_envelope_get_field_name(&message->base));
    }

    const Shoal__Output *output = message->output;
    /* The role becomes part of a file name. */
    if (strchr(output->role, '/') != nullptr) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "protocol error: Output.role contains '/'");
    }
    shoal_log_stream_id stream_id = shoal_log_stream_from_output(output);
    size_t read_bytes = advance_offset(self, output);
    if (read_bytes < output->data.len) {
        self->options->on_output(self->options->context, &stream_id,
                                 (const char *)output->data.data + read_bytes,
                                 output->data.len - read_bytes);
    }
    return SHOAL_OK;
}

static void on_end(void *context, const shoal_error *status)
{
    log_client *self = context;
    self->error = *status;
}

/* Handles only the first signal. The watcher is closed, so a second one terminates the process. */
static void on_stop_signal(void *context, int signal)
{
    log_client *self = context;
    shoal_signal_watcher_close(&self->signals);
    self->signals.on_stop = nullptr;
    self->options->on_interrupt(self->options->context, signal);
}

static void on_tick_timer(uv_timer_t *timer)
{
    const log_client *self = timer->data;
    self->options->on_tick(self->options->context, uv_now(timer->loop));
}

/* Runs `loop` until the stream ends, and leaves the result in `self->error`. */
static void run_stream(log_client *self, uv_loop_t *loop)
{
    static const shoal_auth_client_callbacks callbacks = {send_request, on_message, on_end};
    const shoal_auth_client_options options = {.protocol = &shoal_log_protocol,
                                               .address = self->job->log_service_address,
                                               .secret = shoal_secret_from_text(self->job->secret),
                                               .encryption = self->job->encryption,
                                               .timeout_ms = RESPONSE_TIMEOUT_MS,
                                               .callbacks = &callbacks,
                                               .context = self};
    if (shoal_auth_client_open(&self->stream, loop, &options, &self->error) == SHOAL_OK) {
        uv_run(loop, UV_RUN_DEFAULT);
    }
}

shoal_code shoal_log_client_read(const shoal_job_record *job,
                                 const shoal_log_client_options *options, shoal_error *error)
{
    uv_loop_t loop;
    SHOAL_TRY(shoal_main_loop_open(&loop, error));
    log_client self = {
        .job = job, .options = options, .initial_offsets = json_copy(options->read_offsets)};
    if (options->on_interrupt != nullptr) {
        self.signals = (shoal_signal_watcher){.on_stop = on_stop_signal, .context = &self};
        shoal_signal_watcher_open(&self.signals, &loop);
    }
    uv_timer_t tick_timer = {.data = &self};
    uv_timer_init(&loop, &tick_timer);
    uv_unref((uv_handle_t *)&tick_timer);
    if (options->on_tick != nullptr) {
        uv_timer_start(&tick_timer, on_tick_timer, 0, SHOAL_PARTIAL_LINE_INTERVAL_MS);
    }
    run_stream(&self, &loop);
    uv_close((uv_handle_t *)&tick_timer, nullptr);
    if (self.signals.on_stop != nullptr) {
        shoal_signal_watcher_close(&self.signals);
    }
    shoal_main_loop_close(&loop);
    json_decref(self.initial_offsets);

    if (self.error.code == SHOAL_OK) {
        return SHOAL_OK;
    }
    shoal_error_prefix(&self.error, "cannot read the logs of job %s from %s", job->id,
                       job->log_service_address);
    return shoal_error_copy(error, &self.error);
}

void shoal_log_client_fetch_final_status(const shoal_job_record *job)
{
    if (job->log_service_address[0] != '\0') {
        (void)shoal_log_client_read(job, &(shoal_log_client_options){.follow = true}, nullptr);
    }
}
