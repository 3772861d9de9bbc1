#include "launch/launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "launch/agent/agent.h"
#include "launch/agent/supervisor.h"
#include "launch/job/job_status.h"
#include "launch/logs/console.h"
#include "launch/logs/line_merger.h"
#include "launch/logs/log_service.h"
#include "launch/logs/log_writer.h"
#include "launch/result_log.h"
#include "launch/util/host_address.h"
#include "launch/util/main_loop.h"
#include "launch/util/signals.h"

typedef struct launcher {
    shoal_launch_context launch;
    const shoal_backend *backend;
    const shoal_launcher_options *options;
    void *backend_state;
    shoal_agent *agent;             /* The in-process agent, or nullptr. */
    shoal_log_service *log_service; /* nullptr unless the backend has `serves_logs`. */
    shoal_signal_watcher signals;

    shoal_console *console;
    bool detached;
    bool is_console_full;
    shoal_terminal_input *terminal; /* nullptr unless local tasks read the launcher's terminal. */
    shoal_line_merger merger;
    uv_timer_t partial_line_timer;
    shoal_log_writer logs;
    char log_directory[PATH_MAX];

    bool got_stop_signal;
    bool got_hangup;
    shoal_job_result result;
} launcher;

static launcher *get_launcher(shoal_launch_context *launch)
{
    return SHOAL_CONTAINER_OF(launch, launcher, launch);
}

static bool is_takeover(const launcher *self)
{
    return self->launch.store != nullptr && self->launch.store->previous_record != nullptr;
}

/* ---- Output ---- */

static void write_console(void *context, int fd, const char *data, size_t size_bytes)
{
    const launcher *self = context;
    shoal_console_write(self->console, fd, data, size_bytes);
}

static void on_output(void *context, const shoal_log_stream_id *stream, const char *data,
                      size_t size)
{
    launcher *self = context;
    if (!self->detached) {
        shoal_line_merger_add(&self->merger, stream, data, size);
    }
    shoal_error error;
    if (shoal_log_writer_append(&self->logs, stream, data, size, &error) != SHOAL_OK) {
        shoal_launcher_log(&self->launch, SHOAL_LOG_WARNING, "%s", error.message);
    }
}

static void on_task_output(void *context, const shoal_log_stream_id *stream, const char *data,
                           size_t size_bytes)
{
    const launcher *self = context;
    if (self->terminal != nullptr) {
        shoal_terminal_input_observe_output(self->terminal, data, size_bytes);
    }
    on_output(context, stream, data, size_bytes);
}

static void on_partial_line_timer(uv_timer_t *timer)
{
    launcher *self = timer->data;
    /* While output is paused, the rest of a line may be waiting in the task's pipe. */
    if (!self->is_console_full) {
        shoal_line_merger_display_partial_lines(&self->merger, uv_now(timer->loop));
    }
}

static void on_line_entered(void *context)
{
    launcher *self = context;
    shoal_line_merger_end_terminal_line(&self->merger);
}

static void on_remote_output(void *context, const Shoal__Output *output)
{
    shoal_log_stream_id stream = shoal_log_stream_from_output(output);
    const launcher *self = context;
    size_t size_bytes = output->data.len;
    size_t written_bytes =
        self->launch.config->driver_timeout_ms > 0
            ? shoal_log_writer_count_written(&self->logs, &stream, output->offset, size_bytes)
            : 0;
    if (size_bytes == 0) {
        on_output(context, &stream, nullptr, 0);
    } else if (written_bytes < size_bytes) {
        on_task_output(context, &stream, (const char *)output->data.data + written_bytes,
                       size_bytes - written_bytes);
    }
}

void shoal_launcher_relay_output(shoal_launch_context *launch, const char *data, size_t size_bytes)
{
    on_output(get_launcher(launch), &shoal_launcher_log_stream, data, size_bytes);
}

void shoal_launcher_log(shoal_launch_context *launch, shoal_log_level level, const char *format,
                        ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *line = shoal_log_format_line(level, format, arguments);
    va_end(arguments);
    if (line != nullptr) {
        shoal_launcher_relay_output(launch, line, strlen(line));
        free(line);
    }
}

static void on_console_backpressure(void *context, bool is_full)
{
    launcher *self = context;
    self->is_console_full = is_full;
    if (self->agent != nullptr) {
        shoal_agent_set_output_paused(self->agent, is_full);
    }
    if (self->launch.driver != nullptr) {
        shoal_driver_service_pause_output(self->launch.driver, is_full);
    }
}

/* EPIPE ends the job, as in any pipeline. Other errors do not: if the terminal was closed, the job
 * either gets SIGHUP or is meant to survive it. */
static void on_console_error(void *context, int error_number)
{
    launcher *self = context;
    shoal_error error;
    shoal_fail_errno(&error, error_number, "cannot write the job's output");
    if (error_number != EPIPE || self->got_hangup) {
        shoal_launcher_log(&self->launch, SHOAL_LOG_WARNING,
                           "%s; it is still written to the log files", error.message);
    } else if (self->launch.driver != nullptr) {
        shoal_driver_service_fail(self->launch.driver, &error);
    }
}

/* ---- Job events ---- */

static void on_notice(void *context, shoal_log_level level, const char *text)
{
    launcher *self = context;
    shoal_launcher_log(&self->launch, level, "%s", text);
}

static void on_missing_slots(void *context, const char *role, uint32_t count)
{
    const launcher *self = context;
    if (self->backend_state != nullptr && self->backend->request_slots != nullptr) {
        self->backend->request_slots(self->backend_state, role, count);
    }
}

static void on_agent_joined(void *context, const char *name)
{
    const launcher *self = context;
    if (self->backend_state != nullptr && self->backend->on_agent_joined != nullptr) {
        self->backend->on_agent_joined(self->backend_state, name);
    }
}

static void on_agent_departed(void *context, const char *name)
{
    const launcher *self = context;
    if (self->backend_state != nullptr && self->backend->on_agent_left != nullptr) {
        self->backend->on_agent_left(self->backend_state, name);
    }
}

static void close_driver(launcher *self)
{
    shoal_driver_service_close(self->launch.driver);
    self->launch.driver = nullptr;
    if (self->agent != nullptr) {
        shoal_agent_close(self->agent);
    }
}

void shoal_launcher_finish_logs(shoal_launch_context *launch)
{
    const launcher *self = get_launcher(launch);
    if (self->log_service != nullptr) {
        shoal_log_service_finish(self->log_service);
    }
}

static void on_job_ended(void *context, const shoal_job_result *result)
{
    launcher *self = context;
    self->result = *result;
    /* The driver has written this status, unless the disk is full. */
    char *status = shoal_driver_service_serialize_status(self->launch.driver);
    shoal_status_save_from_driver(self->launch.job, status);
    free(status);
    close_driver(self);
    /* The log service keeps the loop running, so the result must be logged now for its clients to
     * receive it. */
    if (self->log_service != nullptr) {
        shoal_launcher_log_result(&self->launch, &self->result);
    }
    if (self->backend_state != nullptr) {
        self->backend->close(self->backend_state, &self->result);
        self->backend_state = nullptr;
    } else {
        shoal_launcher_finish_logs(&self->launch);
    }
}

/* Exits without touching the job's files or processes, which are another driver's. */
[[noreturn]] static void abandon_job(void *context, const shoal_error *cause)
{
    launcher *self = context;
    if (self->terminal != nullptr) {
        shoal_terminal_input_close(self->terminal);
    }
    shoal_line_merger_flush(&self->merger);
    shoal_console_close(self->console, true);
    shoal_log(SHOAL_LOG_ERROR, "job %s: %s", self->launch.job->id, cause->message);
    _exit(EXIT_FAILURE);
}

static void on_stop_signal(void *context, int signal)
{
    launcher *self = context;
    if (signal == SIGTERM && self->backend->replaces_driver && self->launch.store != nullptr) {
        abandon_job(self,
                    &(shoal_error){SHOAL_CANCELLED,
                                   "the driver got SIGTERM, and leaves the job to its successor"});
    }
    /* A dropped login session must not end a job that runs on other hosts. */
    if (signal == SIGHUP && self->launch.store != nullptr && self->launch.driver != nullptr) {
        self->got_hangup = true;
        shoal_driver_service_mark_replaceable(self->launch.driver);
        shoal_launcher_log(&self->launch, SHOAL_LOG_INFO,
                           "job %s continues after SIGHUP; 'shoal resume %s' returns to it",
                           self->launch.job->id, self->launch.job->id);
        return;
    }
    self->got_stop_signal = true;
    if (self->launch.driver != nullptr) {
        shoal_driver_service_stop(self->launch.driver, signal);
    }
}

static void on_user_signal(void *context, int signal)
{
    const launcher *self = context;
    if (self->launch.driver != nullptr) {
        shoal_driver_service_signal(self->launch.driver, signal);
    }
}

static void on_agent_ended(void *context, const shoal_error *status)
{
    launcher *self = context;
    self->agent = nullptr;
    if (status->code != SHOAL_OK && self->launch.driver != nullptr) {
        shoal_driver_service_fail(self->launch.driver, status);
    }
}

const shoal_terminal_input *shoal_launcher_relay_terminal(shoal_launch_context *launch)
{
    launcher *self = get_launcher(launch);
    shoal_error terminal_error;
    if (!launch->config->detach && isatty(STDIN_FILENO) &&
        shoal_terminal_input_open(launch->loop, on_line_entered, self, &self->terminal,
                                  &terminal_error) != SHOAL_OK) {
        shoal_launcher_log(launch, SHOAL_LOG_WARNING, "%s", terminal_error.message);
    }
    return self->terminal;
}

shoal_code shoal_launcher_start_agent(shoal_launch_context *launch, uint32_t slot_count,
                                      shoal_error *error)
{
    launcher *self = get_launcher(launch);
    shoal_agent_options options = {
        .driver_address = launch->job->driver_address,
        .secret = launch->job->secret,
        .slot_count = slot_count,
        .connect_timeout_ms = launch->config->start_timeout_ms,
        .in_launcher = true,
        .log_directory = self->log_directory,
        /* Tasks run in a background process group, where reading the terminal would stop them. */
        .shares_stdin = !isatty(STDIN_FILENO),
        .terminal = shoal_launcher_relay_terminal(launch),
        .on_output = on_task_output,
        .on_end = on_agent_ended,
        .context = self,
    };
    return shoal_agent_open(launch->loop, &options, &self->agent, error);
}

/* ---- Startup ---- */

static shoal_code open_driver_at(launcher *self, const shoal_job_record *job, const char *listen,
                                 shoal_error *error)
{
    const shoal_job_config *config = self->launch.config;
    ProtobufCBinaryData packed;
    SHOAL_TRY(shoal_job_config_pack(config, &packed, error));
    shoal_job_spec spec = shoal_job_config_to_spec(config, self->backend->slot_supply);
    shoal_driver_service_options options = {
        .spec = &spec,
        .listen = listen,
        .secret = shoal_secret_from_text(job->secret),
        .encryption = config->encryption,
        .directory = job->directory,
        .program = packed.data,
        .program_bytes = packed.len,
        .store = self->launch.store,
        .callbacks = {.on_notice = on_notice,
                      .on_missing_slots = on_missing_slots,
                      .on_agent_joined = on_agent_joined,
                      .on_agent_departed = on_agent_departed,
                      .on_output = on_remote_output,
                      .on_ended = on_job_ended,
                      .on_deposed = abandon_job},
        .context = self,
    };
    shoal_code code =
        shoal_driver_service_open(self->launch.loop, &options, &self->launch.driver, error);
    free(packed.data);
    return code;
}

static shoal_code open_driver(launcher *self, const shoal_job_record *job, shoal_error *error)
{
    const char *listen = self->launch.config->listen;
    listen = listen[0] != '\0' ? listen : self->backend->default_listen_address;
    if (!self->options->may_move) {
        return open_driver_at(self, job, listen, error);
    }
    /* A frozen driver still holds its port, and its address may belong to another host. */
    shoal_host_port requested;
    SHOAL_TRY(shoal_host_port_parse(listen, 0, &requested, error));
    shoal_host_port previous = requested;
    (void)shoal_host_port_parse(job->driver_address, 0, &previous, nullptr);
    char text[SHOAL_HOST_PORT_TEXT_BYTES];
    if (open_driver_at(self, job, shoal_host_port_format(requested.host, previous.port, text),
                       error) == SHOAL_OK ||
        open_driver_at(self, job, shoal_host_port_format(requested.host, 0, text), error) ==
            SHOAL_OK) {
        return SHOAL_OK;
    }
    return open_driver_at(self, job, ":0", error);
}

static shoal_code start_job(launcher *self, shoal_job_record *job, shoal_error *error)
{
    const char *address = shoal_driver_service_get_address(self->launch.driver);
    shoal_host_get_reachable_address(address, job->driver_address);
    if (self->backend->serves_logs) {
        SHOAL_TRY(shoal_log_service_open(self->launch.loop, address, self->backend->log_service,
                                         job, &self->log_service, error));
    }
    shoal_code code = shoal_job_record_save(job, error);
    if (code != SHOAL_OK && !is_takeover(self)) {
        return code;
    }
    if (code != SHOAL_OK) {
        shoal_launcher_log(&self->launch, SHOAL_LOG_WARNING, "%s", error->message);
    }
    if (self->options->stops_job) {
        shoal_driver_service_stop(self->launch.driver, SIGTERM);
        return SHOAL_OK;
    }
    shoal_launcher_log(&self->launch, SHOAL_LOG_INFO, "job %s (%s) in %s", job->id, job->name,
                       job->directory);
    return self->backend->open(&self->launch, &self->backend_state, error);
}

/* Redirects the standard streams to /dev/null and signals readiness on `ready_fd`. Otherwise a
 * reader of those streams would block until the job ends. */
static void detach_from_caller(launcher *self, int ready_fd)
{
    self->detached = true;
    shoal_console_flush(self->console);
    shoal_redirect_stdio_to_null();
    dprintf(ready_fd, "\n");
    close(ready_fd);
}

/* Records that the job could not start. After a failed takeover it is still running. */
static void save_start_failure(const launcher *self, const shoal_error *cause)
{
    if (is_takeover(self)) {
        shoal_log(SHOAL_LOG_ERROR, "cannot take over job %s: %s", self->launch.job->id,
                  cause->message);
        _exit(EXIT_FAILURE);
    }
    shoal_status_save_failed(self->launch.job, cause);
}

static void run_job(launcher *self, shoal_job_record *job)
{
    shoal_error error;
    if (open_driver(self, job, &error) != SHOAL_OK) {
        self->result = (shoal_job_result){.error = error, .exit_status = EXIT_FAILURE};
        save_start_failure(self, &error);
    } else if (start_job(self, job, &error) != SHOAL_OK) {
        shoal_driver_service_fail(self->launch.driver, &error);
    } else if (self->options->ready_fd >= 0) {
        detach_from_caller(self, self->options->ready_fd);
    }
    uv_timer_t *timer = &self->partial_line_timer;
    uv_timer_init(self->launch.loop, timer);
    timer->data = self;
    uv_unref((uv_handle_t *)timer);
    if (!self->detached) {
        uv_timer_start(timer, on_partial_line_timer, 0, SHOAL_PARTIAL_LINE_INTERVAL_MS);
    }
    uv_run(self->launch.loop, UV_RUN_DEFAULT);

    uv_close((uv_handle_t *)timer, nullptr);
    if (self->terminal != nullptr) {
        shoal_terminal_input_close(self->terminal);
    }
    shoal_kill_descendants();
    shoal_line_merger_flush(&self->merger);
    if (self->log_service == nullptr) {
        shoal_launcher_log_result(&self->launch, &self->result);
    }
    shoal_line_merger_flush(&self->merger);
    shoal_log_writer_close(&self->logs);
}

int shoal_launcher_run(const shoal_job_config *config, shoal_job_record *job,
                       const shoal_backend *backend, const shoal_launcher_options *options)
{
    uv_loop_t loop;
    launcher self = {
        .launch = {.loop = &loop,
                   .backend = backend,
                   .config = config,
                   .job = job,
                   .store = options->store},
        .backend = backend,
        .options = options,
        .detached = options->stops_job,
        .signals = {.on_stop = on_stop_signal, .on_user_signal = on_user_signal, .context = &self},
        .merger = {.write = write_console, .context = &self, .no_prefix = config->no_prefix},
        .logs = {.directory = self.log_directory,
                 .bytes_max = config->log_bytes_max,
                 .writes_in_place = options->store != nullptr},
    };
    shoal_supervisor_prepare_parent();
    shoal_job_record_get_path(job, SHOAL_LOGS_DIRECTORY, self.log_directory);

    shoal_error error;
    shoal_console_callbacks callbacks = {on_console_backpressure, on_console_error, &self};
    if (shoal_make_directories(self.log_directory, SHOAL_JOB_DIRECTORY_MODE, &error) != SHOAL_OK ||
        shoal_main_loop_open(&loop, &error) != SHOAL_OK ||
        shoal_console_open(&loop, callbacks, &self.console, &error) != SHOAL_OK) {
        save_start_failure(&self, &error);
        shoal_log(SHOAL_LOG_ERROR, "%s", error.message);
        return EXIT_FAILURE;
    }
    shoal_signal_watcher_open(&self.signals, &loop);
    run_job(&self, job);

    /* Restores default signal handling first, since closing the console may block on a slow
     * reader. */
    shoal_signal_watcher_close(&self.signals);
    shoal_console_close(self.console, self.got_stop_signal);
    shoal_main_loop_close(&loop);
    return self.result.exit_status;
}
