#include "launch/backends/agent_command.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/agent/process.h"
#include "launch/launcher.h"

/* Time for the command to exit unprompted, after the agents exit at the end of the job. */
constexpr uint64_t EXIT_TIMEOUT_MS = 5000;

/* Time for it to release its resources after SIGTERM. */
constexpr uint64_t GRACE_MS = 5000;

/* Time for the driver to process the agents' last messages after the command has exited. */
constexpr uint64_t FAILURE_DELAY_MS = 100;

typedef struct agent_command {
    shoal_launch_context *launch;
    shoal_agent_command_options options;
    shoal_process *process; /* nullptr after it has exited. */
    uv_timer_t timer;
    bool had_agents;
    bool is_closed;
} agent_command;

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void free_if_done(agent_command *self)
{
    if (self->is_closed && self->process == nullptr) {
        uv_close((uv_handle_t *)&self->timer, on_closed);
    }
}

static void on_output(void *context, bool, const char *data, size_t size_bytes)
{
    const agent_command *self = context;
    shoal_launcher_relay_output(self->launch, data, size_bytes);
}

/* This runs after a delay, so that a more specific error from an agent takes precedence. */
static void on_failure_timer(uv_timer_t *timer)
{
    const agent_command *self = timer->data;
    shoal_error cause;
    shoal_error_set(&cause, SHOAL_UNAVAILABLE, "%s",
                    self->had_agents ? self->options.exit_failure : self->options.start_failure);
    shoal_driver_service_fail(self->launch->driver, &cause);
}

static void on_process_close(void *context, shoal_exit_info)
{
    agent_command *self = context;
    self->process = nullptr;
    if (!self->is_closed && (!self->had_agents || self->options.exit_failure != nullptr)) {
        uv_timer_start(&self->timer, on_failure_timer, FAILURE_DELAY_MS, 0);
    }
    free_if_done(self);
}

static shoal_code start_process(agent_command *self, shoal_error *error)
{
    static const shoal_process_callbacks callbacks = {.on_output = on_output,
                                                      .on_close = on_process_close};
    const shoal_job_config *config = self->launch->config;
    shoal_string_list environment = {};
    shoal_string_list_inherit_env(&environment);
    shoal_string_list_set_env(&environment, "SHOAL_SECRET=%s", self->launch->job->secret);
    shoal_string_list_set_env(&environment, SHOAL_ENCRYPTION_VARIABLE "=%s",
                              shoal_encryption_get_name(config->encryption));

    shoal_code code = shoal_string_list_check(&environment, error);
    if (code == SHOAL_OK) {
        bool gets_stdin = self->options.gets_stdin;
        shoal_program program = {
            .arguments = self->options.arguments->items,
            .environment = environment.items,
            .shares_stdin = gets_stdin && !isatty(STDIN_FILENO),
            .terminal = gets_stdin ? shoal_launcher_relay_terminal(self->launch) : nullptr,
            .grace_ms = GRACE_MS,
            .may_be_released = config->driver_timeout_ms > 0};
        code = shoal_process_start(self->launch->loop, &program, &callbacks, self, &self->process,
                                   error);
    }
    shoal_string_list_free(&environment);
    return code;
}

shoal_code shoal_agent_command_open(shoal_launch_context *launch,
                                    const shoal_agent_command_options *options, void **state,
                                    shoal_error *error)
{
    SHOAL_TRY(shoal_string_list_check(options->arguments, error));
    agent_command *self = malloc(sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "the command of the job's agents");
    }
    *self = (agent_command){.launch = launch, .options = *options};
    uv_timer_init(launch->loop, &self->timer);
    self->timer.data = self;
    *state = self;
    return start_process(self, error);
}

void shoal_agent_command_on_joined(void *state, const char *name)
{
    agent_command *self = state;
    const char *own_name = self->options.agent_name;
    if (self->had_agents || (own_name != nullptr && strcmp(name, own_name) != 0)) {
        return;
    }
    self->had_agents = true;
    if (self->process != nullptr && self->launch->config->driver_timeout_ms > 0) {
        shoal_process_signal(self->process, SHOAL_SUPERVISOR_RELEASE);
    }
}

static void on_exit_timeout(uv_timer_t *timer)
{
    const agent_command *self = timer->data;
    shoal_process_signal(self->process, SIGTERM);
    shoal_process_kill_after(self->process, GRACE_MS);
}

void shoal_agent_command_close(void *state, const shoal_job_result *)
{
    agent_command *self = state;
    self->is_closed = true;
    uv_timer_start(&self->timer, on_exit_timeout, self->had_agents ? EXIT_TIMEOUT_MS : 0, 0);
    free_if_done(self);
}
