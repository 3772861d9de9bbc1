/* The hidden commands that YARN runs in a job's containers. See launch/backends/yarn/submit.c. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/option_parsers.h"
#include "launch/agent/agent_main.h"
#include "launch/backends/yarn/application_master.h"
#include "launch/backends/yarn/bundle.h"
#include "launch/backends/yarn/record_store.h"
#include "launch/launcher.h"

constexpr uint64_t CONNECT_TIMEOUT_MS = 60000;

static shoal_code read_variable(const char *name, const char **out, shoal_error *error)
{
    *out = getenv(name);
    return *out != nullptr
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_FAILED_PRECONDITION, "YARN has not set %s", name);
}

/* Runs the launcher. The job directory is the container's log directory, so that YARN retains the
 * events and the report. */
static shoal_code run_launcher(const char *log_directory, shoal_job_config **config,
                               int *exit_status, shoal_error *error)
{
    shoal_job_record job;
    shoal_job_record_init(&job, "", "yarn");
    SHOAL_TRY(shoal_bundle_read(config, job.secret, error));
    snprintf(job.id, sizeof job.id, "%s", (*config)->id);
    snprintf(job.name, sizeof job.name, "%s", (*config)->name);
    snprintf(job.directory, sizeof job.directory, "%s", log_directory);

    const char *host;
    SHOAL_TRY(read_variable("NM_HOST", &host, error));
    char listen[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_backend backend = shoal_yarn_master_backend;
    backend.default_listen_address = shoal_host_port_format(host, 0, listen);

    shoal_launcher_options options = {};
    shoal_yarn_record_store store = {};
    if ((*config)->driver_timeout_ms > 0) {
        SHOAL_TRY(shoal_yarn_record_store_open(&store, *config, &job, error));
        options.store = &store.base;
    }
    /* Detaches the launcher, so that task output is not duplicated in this container's stdout. */
    options.ready_fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
    *exit_status = shoal_launcher_run(*config, &job, &backend, &options);
    free(store.base.previous_record);
    return SHOAL_OK;
}

static int run_master(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    shoal_job_config *config = nullptr;
    int exit_status = 0;
    shoal_error error;
    shoal_code code = run_launcher(arguments[0], &config, &exit_status, &error);
    shoal_job_config_free(config);
    return code == SHOAL_OK ? exit_status : shoal_command_report_error(&error);
}

static shoal_code run_container_agent(char **arguments, shoal_job_config **config, int *signal,
                                      shoal_error *error)
{
    char secret[SHOAL_SECRET_BYTES_MAX + 1];
    SHOAL_TRY(shoal_bundle_read(config, secret, error));
    uint32_t role;
    SHOAL_TRY(shoal_option_parse_count(arguments[0], &role, error));
    if (role >= (*config)->n_roles) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the job has no role %u", role);
    }
    shoal_agent_options options = {.secret = secret,
                                   .slot_count = 1,
                                   .has_scheduled_gpus = true,
                                   .role = (*config)->roles[role]->name,
                                   .connect_timeout_ms = CONNECT_TIMEOUT_MS};
    SHOAL_TRY(shoal_bundle_unpack(*config, error));
    SHOAL_TRY(read_variable("SHOAL_DRIVER", &options.driver_address, error));
    SHOAL_TRY(read_variable("CONTAINER_ID", &options.name, error));
    SHOAL_TRY(read_variable("NM_HOST", &options.host_name, error));
    shoal_string_list environment = {.items = (*config)->environment,
                                     .count = (*config)->n_environment};
    options.interface = shoal_string_list_get_env(&environment, "SHOAL_INTERFACE");
    return shoal_agent_run(&options, arguments[1], SHOAL_FORWARD_USER_SIGNALS, signal, error);
}

static int run_agent(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    shoal_job_config *config = nullptr;
    shoal_error error;
    int signal = 0;
    shoal_code code = run_container_agent(arguments, &config, &signal, &error);
    shoal_job_config_free(config);
    if (code != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    /* If a killed container exits with 0, YARN discards the reason, such as its memory limit. */
    return signal != 0 ? 128 + signal : 0;
}

const shoal_command shoal_yarn_master_command = {
    .name = "yarn-master",
    .operands = "LOG_DIRECTORY",
    .operands_min = 1,
    .operands_max = 1,
    .description = "Runs the job's driver as its ApplicationMaster.",
    .run = run_master,
};

const shoal_command shoal_yarn_agent_command = {
    .name = "yarn-agent",
    .operands = "ROLE LOG_DIRECTORY",
    .operands_min = 2,
    .operands_max = 2,
    .description = "Runs this container's agent. ROLE is an index into the job's roles.",
    .run = run_agent,
};
