#include "launch/agent/agent_main.h"

#include <signal.h>

#include "base/log.h"
#include "launch/agent/supervisor.h"
#include "launch/logs/log_writer.h"
#include "launch/util/main_loop.h"
#include "launch/util/signals.h"

typedef struct agent_process {
    shoal_agent *agent; /* nullptr after the agent has ended. */
    shoal_log_writer logs;
    shoal_error status;
    int user_signal_flags;
    int stop_signal;
} agent_process;

static void on_output(void *context, const shoal_log_stream_id *stream, const char *data,
                      size_t size)
{
    agent_process *self = context;
    shoal_error error;
    if (shoal_log_writer_append(&self->logs, stream, data, size, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
    }
}

static void on_agent_end(void *context, const shoal_error *status)
{
    agent_process *self = context;
    self->agent = nullptr;
    self->status = *status;
}

static void on_stop_signal(void *context, int signal)
{
    agent_process *self = context;
    if (self->agent != nullptr) {
        self->stop_signal = signal;
        shoal_agent_withdraw(self->agent, signal);
    }
}

static void on_user_signal(void *context, int signal)
{
    agent_process *self = context;
    if (self->agent != nullptr) {
        shoal_agent_signal(self->agent, signal | self->user_signal_flags);
    }
}

static void on_job_control(void *context, int signal)
{
    agent_process *self = context;
    if (self->agent != nullptr) {
        shoal_agent_set_suspended(self->agent, signal == SIGTSTP);
    }
}

shoal_code shoal_agent_run(const shoal_agent_options *options, const char *log_directory,
                           shoal_signal_policy signal_policy, int *stop_signal, shoal_error *error)
{
    uv_loop_t loop;
    SHOAL_TRY(shoal_main_loop_open(&loop, error));
    bool has_scheduler = signal_policy == SHOAL_FORWARD_SCHEDULER_SIGNALS;
    agent_process self = {
        .logs = {.directory = log_directory, .bytes_max = SHOAL_LOG_BYTES_DEFAULT},
        .user_signal_flags = has_scheduler ? SHOAL_SIGNAL_UNLESS_BROADCAST : 0};
    shoal_signal_watcher signals = {.on_stop = on_stop_signal,
                                    .on_user_signal = on_user_signal,
                                    .on_job_control = has_scheduler ? on_job_control : nullptr,
                                    .context = &self};
    shoal_signal_watcher_open(&signals, &loop);
    shoal_supervisor_prepare_parent();

    shoal_agent_options agent_options = *options;
    agent_options.on_output = log_directory != nullptr ? on_output : nullptr;
    agent_options.log_directory = log_directory != nullptr ? log_directory : options->log_directory;
    agent_options.on_end = on_agent_end;
    agent_options.context = &self;
    /* On failure the error is left in `self.status`, and the loop has nothing to run. */
    (void)shoal_agent_open(&loop, &agent_options, &self.agent, &self.status);
    uv_run(&loop, UV_RUN_DEFAULT);

    shoal_kill_descendants();
    shoal_log_writer_close(&self.logs);
    shoal_signal_watcher_close(&signals);
    shoal_main_loop_close(&loop);
    if (stop_signal != nullptr) {
        *stop_signal = self.stop_signal;
    }
    return self.status.code == SHOAL_OK ? SHOAL_OK : shoal_error_copy(error, &self.status);
}
