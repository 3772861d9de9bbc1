/* The backends without a scheduler: "local" runs all tasks on this host, and "hosts" accepts agents
 * that the user starts. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "launch/agent/process.h"
#include "launch/backends/agent_command.h"
#include "launch/launcher.h"

/* Checks that this host has GPUs for all tasks. */
static shoal_code check_gpus(const shoal_job_config *config, shoal_error *error)
{
    uint64_t gpu_count = shoal_job_config_count_gpus(config);
    shoal_gpu_pool pool;
    shoal_gpu_pool_discover(&pool);
    bool is_listed =
        shoal_job_config_get_gpu_pool(config, &pool) || getenv(SHOAL_GPU_VARIABLE) != nullptr;
    if (gpu_count > pool.count) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "--gpus: the job needs %" PRIu64 " %s, but %s %u", gpu_count,
                          gpu_count == 1 ? "GPU" : "GPUs",
                          is_listed ? SHOAL_GPU_VARIABLE " lists" : "this host has", pool.count);
    }
    return SHOAL_OK;
}

static shoal_code check_config(const shoal_job_config *config, shoal_error *error)
{
    if (config->listen[0] != '\0' && config->n_files + config->n_archives > 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--file and --archive cannot ship files to agents that you start; copy "
                          "the files to their hosts");
    }
    if (shoal_job_config_needs_scheduler(config)) {
        shoal_log(SHOAL_LOG_WARNING, "--queue and --submit-option are requests "
                                     "to a scheduler, and have no effect without --on");
    }
    return SHOAL_OK;
}

static shoal_code check_local_config(const shoal_job_config *config, shoal_error *error)
{
    SHOAL_TRY(check_gpus(config, error));
    return check_config(config, error);
}

static shoal_code open_local(shoal_launch_context *launch, void **, shoal_error *error)
{
    return shoal_launcher_start_agent(launch, shoal_job_config_count_tasks(launch->config), error);
}

/* Quotes `text` as one shell word. `out` must have room for 4 * strlen(text) + 3 bytes. */
static void quote_for_shell(const char *text, char *out)
{
    bool is_plain = strpbrk(text, " \t\n!\"#$&'()*;<>?[\\]`{|}") == nullptr;
    out = stpcpy(out, is_plain ? "" : "'");
    for (; *text != '\0'; text++) {
        out = stpcpy(out, *text == '\'' ? "'\\''" : (char[]){*text, '\0'});
    }
    stpcpy(out, is_plain ? "" : "'");
}

/* Starts the agent of --here in a process of its own, so that its tasks outlive the launcher. */
static shoal_code start_local_agent(shoal_launch_context *launch, void **state, shoal_error *error)
{
    static const char AGENT_NAME[] = "--here";
    if (shoal_driver_service_has_agent(launch->driver, AGENT_NAME)) {
        return SHOAL_OK;
    }
    char logs[PATH_MAX];
    shoal_string_list arguments = {};
    shoal_string_list_add(&arguments, shoal_get_executable_path());
    shoal_string_list_add(&arguments, "local-agent");
    shoal_string_list_add_format(&arguments, "--name=%s", AGENT_NAME);
    shoal_string_list_add_format(&arguments, "-n%u", launch->config->local_slots);
    shoal_string_list_add(&arguments, launch->job->driver_address);
    shoal_string_list_add(&arguments,
                          shoal_job_record_get_path(launch->job, SHOAL_LOGS_DIRECTORY, logs));
    const shoal_agent_command_options options = {.arguments = &arguments,
                                                 .agent_name = AGENT_NAME,
                                                 .gets_stdin = true,
                                                 .start_failure =
                                                     "the agent of --here did not start"};
    shoal_code code = shoal_agent_command_open(launch, &options, state, error);
    shoal_string_list_free(&arguments);
    return code;
}

static shoal_code open_hosts(shoal_launch_context *launch, void **state, shoal_error *error)
{
    char path[PATH_MAX];
    char quoted_path[4 * PATH_MAX];
    char quoted_driver[4 * SHOAL_HOST_PORT_TEXT_BYTES];
    quote_for_shell(shoal_job_record_get_path(launch->job, SHOAL_SECRET_FILE, path), quoted_path);
    quote_for_shell(launch->job->driver_address, quoted_driver);
    shoal_launcher_log(launch, SHOAL_LOG_INFO,
                       "to offer K slots, run this on a host that has the secret file:\n"
                       "    shoal agent %s -n K --secret-file %s",
                       quoted_driver, quoted_path);
    return launch->config->local_slots > 0 ? start_local_agent(launch, state, error) : SHOAL_OK;
}

const shoal_backend shoal_local_backend = {
    .name = "local",
    .slot_supply = SHOAL_SLOTS_STATIC,
    .default_listen_address = "127.0.0.1:0",
    .ends_with_driver = true,
    .check = check_local_config,
    .open = open_local,
};

const shoal_backend shoal_hosts_backend = {
    .name = "hosts",
    .is_implicit = true,
    .slot_supply = SHOAL_SLOTS_DYNAMIC,
    .default_listen_address = ":0",
    .check = check_config,
    .open = open_hosts,
    .on_agent_joined = shoal_agent_command_on_joined,
    .close = shoal_agent_command_close,
};
