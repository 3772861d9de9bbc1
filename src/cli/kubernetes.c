/* The hidden commands that a job's pods run. See launch/backends/kubernetes/submit.c. */
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/option_parsers.h"
#include "launch/agent/agent_main.h"
#include "launch/backends/kubernetes/controller.h"
#include "launch/backends/kubernetes/manifest.h"
#include "launch/job/job_record.h"

#define LOG_DIRECTORY SHOAL_KUBERNETES_SCRATCH_DIRECTORY "/logs"

static shoal_code run_pod_agent(const shoal_kubernetes_bundle *bundle, char **arguments,
                                shoal_error *error)
{
    const shoal_job_config *config = bundle->config;
    uint32_t role_index;
    uint32_t index;
    SHOAL_TRY(shoal_option_parse_count(arguments[0], &role_index, error));
    SHOAL_TRY(shoal_option_parse_count(arguments[1], &index, error));
    if (role_index >= config->n_roles) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the job has no role %u", role_index);
    }
    SHOAL_TRY(shoal_kubernetes_bundle_unpack(bundle, error));
    SHOAL_TRY(shoal_make_directories(LOG_DIRECTORY, SHOAL_JOB_DIRECTORY_MODE, error));
    if (getpwuid(geteuid()) == nullptr) {
        setenv("USER", "shoal", false); /* PyTorch fails for a user without a name. */
    }

    char driver_address[SHOAL_HOST_PORT_TEXT_BYTES];
    snprintf(driver_address, sizeof driver_address, SHOAL_KUBERNETES_DRIVER_HOST ":%u", config->id,
             SHOAL_KUBERNETES_DRIVER_PORT);
    const shoal_string_list environment = {.items = config->environment,
                                           .count = config->n_environment};
    shoal_agent_options options = {
        .driver_address = driver_address,
        .secret = bundle->secret,
        .encryption = config->encryption,
        .slot_count = 1,
        .name = getenv(SHOAL_KUBERNETES_POD_VARIABLE),
        .host_name = getenv(SHOAL_KUBERNETES_POD_VARIABLE),
        .role = config->roles[role_index]->name,
        .interface = shoal_string_list_get_env(&environment, "SHOAL_INTERFACE"),
        .connect_timeout_ms = config->start_timeout_ms,
        .has_scheduled_gpus = true,
    };
    char host_name[SHOAL_KUBERNETES_NAME_BYTES];
    char dns_name[SHOAL_HOST_TEXT_BYTES];
    if (config->roles[role_index]->serve) {
        snprintf(dns_name, sizeof dns_name, "%s." SHOAL_KUBERNETES_NAME,
                 shoal_kubernetes_format_host_name(config, role_index, index, host_name),
                 config->id);
        options.stable_address =
            (shoal_stable_address){dns_name, SHOAL_KUBERNETES_SERVER_PORT, index};
    }
    return shoal_agent_run(&options, LOG_DIRECTORY, SHOAL_FORWARD_USER_SIGNALS, nullptr, error);
}

static int run_in_pod(const shoal_command *command, char **arguments)
{
    bool is_agent = shoal_command_parse(command, arguments, nullptr) > 0;
    shoal_kubernetes_bundle *bundle;
    shoal_error error;
    if (shoal_kubernetes_bundle_read(&bundle, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    shoal_code code = is_agent ? run_pod_agent(bundle, arguments, &error)
                               : shoal_kubernetes_run_driver(bundle, &error);
    shoal_kubernetes_bundle_free(bundle);
    return code == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

const shoal_command shoal_kubernetes_driver_command = {
    .name = "kubernetes-driver",
    .operands = "",
    .description = "Runs the job's driver in this pod.",
    .run = run_in_pod,
};

const shoal_command shoal_kubernetes_agent_command = {
    .name = "kubernetes-agent",
    .operands = "ROLE INDEX",
    .operands_min = 2,
    .operands_max = 2,
    .description = "Runs this pod's agent. ROLE is an index into the job's roles.",
    .run = run_in_pod,
};
