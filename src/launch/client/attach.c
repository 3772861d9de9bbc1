#include "launch/client/attach.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "launch/client/control_client.h"
#include "launch/client/submitter_voucher.h"
#include "launch/logs/line_merger.h"
#include "launch/logs/log_client.h"
#include "launch/logs/log_writer.h"

constexpr int POLL_INTERVAL_MS = 1000;

/* A tunnel to a node that is lost stays open, and only a request through it shows that. */
constexpr uint64_t TUNNEL_PROBE_INTERVAL_MS = 30000;

typedef struct attachment {
    shoal_job_record *job;
    bool is_detached;
    uint64_t driver_timeout_ms;
    int signal; /* The signal that stopped the job, or 0. */
    shoal_line_merger merger;
    shoal_log_writer logs;
    json_t *read_offsets;                          /* See shoal_log_client_options. */
    char read_address[SHOAL_HOST_PORT_TEXT_BYTES]; /* Of the log service that was last read. */
    bool has_complete_logs;
    uint64_t probe_at_ms; /* When to probe the tunnel, if there is one. */
    shoal_submitter_voucher *voucher;
    char voucher_driver_address[SHOAL_HOST_PORT_TEXT_BYTES];
} attachment;

static void on_output(void *context, const shoal_log_stream_id *stream, const char *data,
                      size_t size_bytes)
{
    attachment *self = context;
    if (!self->is_detached) {
        shoal_line_merger_add(&self->merger, stream, data, size_bytes);
    }
    shoal_error error;
    if (shoal_log_writer_append(&self->logs, stream, data, size_bytes, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
    }
}

static void on_tick(void *context, uint64_t now_ms)
{
    attachment *self = context;
    shoal_line_merger_display_partial_lines(&self->merger, now_ms);
    if (now_ms >= self->probe_at_ms) {
        /* If the driver does not respond, the backend closes the tunnel, and so ends the read. */
        (void)shoal_control_has_job_ended(self->job);
        self->probe_at_ms = shoal_now_ms() + TUNNEL_PROBE_INTERVAL_MS;
    }
}

static void stop_job(void *context, int signal)
{
    attachment *self = context;
    self->signal = signal;
    shoal_log(SHOAL_LOG_INFO, "stopping job %s", self->job->id);
    shoal_error error;
    if (shoal_control_stop(self->job, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_ERROR, "%s", error.message);
    }
}

static volatile sig_atomic_t caught_signal;

static void catch_signal(int signal_number)
{
    caught_signal = signal_number;
}

static void set_stop_signal_handler(void (*handler)(int))
{
    signal(SIGINT, handler);
    signal(SIGTERM, handler);
}

/* Queries the job's status. Handles stop signals meanwhile, since the log client is not running to
 * do so. A signal may also abort the query, which is therefore repeated after stopping the job. */
static shoal_code poll_status(attachment *self, json_t **status, shoal_error *error)
{
    if (!self->is_detached && self->signal == 0) {
        set_stop_signal_handler(catch_signal);
    }
    if (caught_signal == 0) {
        shoal_code code = shoal_control_get_status(self->job, status, error);
        if (caught_signal == 0) {
            return code;
        }
        if (code == SHOAL_OK) {
            json_decref(*status);
        }
    }
    set_stop_signal_handler(SIG_DFL);
    stop_job(self, caught_signal);
    caught_signal = 0;
    return shoal_control_get_status(self->job, status, error);
}

/* Starts this host's voucher, or restarts it if the driver has moved. */
static void update_voucher(attachment *self)
{
    if (self->job->driver_address[0] == '\0' ||
        strcmp(self->voucher_driver_address, self->job->driver_address) == 0) {
        return;
    }
    memcpy(self->voucher_driver_address, self->job->driver_address, SHOAL_HOST_PORT_TEXT_BYTES);
    shoal_submitter_voucher_stop(self->voucher);
    self->voucher = nullptr;
    shoal_error error;
    if (shoal_submitter_voucher_start(self->job, &self->voucher, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "the job's servers will refuse this host: %s", error.message);
    }
}

/* Streams the logs until they end or the connection is lost. A direct address is read only once,
 * since a restarted driver has a new one. A tunnel may fail while its driver continues. */
static void read_logs(attachment *self)
{
    if (self->has_complete_logs) {
        return;
    }
    bool has_tunnel = shoal_control_open_tunnel(self->job);
    update_voucher(self);
    const char *address = self->job->log_service_address;
    if (address[0] == '\0' || (!has_tunnel && strcmp(self->read_address, address) == 0)) {
        return;
    }
    memcpy(self->read_address, address, sizeof self->read_address);
    const shoal_log_client_options options = {.follow = true,
                                              .read_offsets = self->read_offsets,
                                              .on_output = on_output,
                                              .on_tick = on_tick,
                                              .on_interrupt =
                                                  self->is_detached ? nullptr : stop_job,
                                              .context = self};
    self->probe_at_ms = has_tunnel ? shoal_now_ms() + TUNNEL_PROBE_INTERVAL_MS : UINT64_MAX;
    shoal_status_save_driver_deadline(self->job, 0);
    shoal_error error;
    self->has_complete_logs = shoal_log_client_read(self->job, &options, &error) == SHOAL_OK;
    shoal_line_merger_flush(&self->merger);
    if (!self->has_complete_logs) {
        shoal_status_save_driver_deadline(self->job, shoal_wall_ms() + self->driver_timeout_ms);
        shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
    }
}

/* Streams the logs and polls the status until the job has ended. */
static shoal_code follow_job(attachment *self, int *exit_status, shoal_error *error)
{
    for (;;) {
        read_logs(self);
        json_t *status;
        SHOAL_TRY(poll_status(self, &status, error));
        bool has_ended = shoal_status_has_ended(status);
        bool has_failed = has_ended && !shoal_status_has_state(status, "succeeded");
        *exit_status = json_object_get(status, "exit_status") != nullptr
                           ? (int)shoal_status_get_number(status, "exit_status")
                           : has_failed;
        if (self->signal != 0 && shoal_status_has_state(status, "stopped")) {
            *exit_status = 128 + self->signal;
        }
        if (has_ended) {
            read_logs(self);
        }
        if (has_failed && !self->has_complete_logs) {
            shoal_log(SHOAL_LOG_ERROR, "job %s ended: %s", self->job->id,
                      shoal_status_get_string(status, "message"));
        }
        json_decref(status);
        if (has_ended) {
            shoal_control_release(self->job);
            return SHOAL_OK;
        }
        poll(nullptr, 0, POLL_INTERVAL_MS);
    }
}

int shoal_attach(const shoal_job_config *config, shoal_job_record *job)
{
    char directory[PATH_MAX];
    attachment self = {
        .job = job,
        .read_offsets = json_object(),
        .is_detached = config->detach,
        .driver_timeout_ms = config->driver_timeout_ms,
        .merger = {.write = shoal_line_merger_write_blocking, .no_prefix = config->no_prefix},
        .logs = {.directory = shoal_job_record_get_path(job, SHOAL_LOGS_DIRECTORY, directory),
                 .bytes_max = config->log_bytes_max},
    };
    int exit_status = 0;
    shoal_error error;
    if (shoal_make_directories(directory, SHOAL_JOB_DIRECTORY_MODE, &error) != SHOAL_OK ||
        follow_job(&self, &exit_status, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_ERROR, "%s", error.message);
        exit_status = EXIT_FAILURE;
    }
    shoal_submitter_voucher_stop(self.voucher);
    shoal_log_writer_close(&self.logs);
    json_decref(self.read_offsets);
    return exit_status;
}

void shoal_attach_in_background(const shoal_job_config *config, shoal_job_record *job)
{
    pid_t follower = fork();
    if (follower < 0) {
        shoal_log(SHOAL_LOG_WARNING, "the logs of job %s will not be kept here: %s", job->id,
                  strerror(errno));
    } else if (follower == 0) {
        setsid();
        shoal_redirect_stdio_to_null();
        _exit(shoal_attach(config, job));
    }
}
