/* The Slurm backend. The driver runs in `shoal run`, which starts this chain of commands:
 *
 *     salloc ...           only if not already inside an allocation
 *     shoal slurm-step     distributes the tasks over the nodes, and execs srun
 *     srun ...
 *     shoal slurm-agent    once on each node
 *
 * The hidden commands are in cli/slurm.c. The secret is passed in the environment. The chain
 * outlives `shoal run` until the agents exit, so a driver that takes over has nothing to start or
 * release. */
#include <stdlib.h>

#include "launch/agent/process.h"
#include "launch/backends/agent_command.h"
#include "launch/util/string_list.h"

static bool is_in_allocation(void)
{
    const char *id = getenv("SLURM_JOB_ID");
    return id != nullptr && *id != '\0';
}

/* Sums the task counts of all roles. Slurm's tasks are homogeneous, so each resource is the maximum
 * over the roles. */
static shoal_role_config merge_roles(const shoal_job_config *config)
{
    shoal_role_config merged = SHOAL__JOB_CONFIG__ROLE__INIT;
    for (size_t i = 0; i < config->n_roles; i++) {
        const shoal_role_config *role = config->roles[i];
        merged.min_count += role->min_count;
        merged.count += shoal_role_config_count_tasks(role);
        merged.memory_bytes = shoal_max(merged.memory_bytes, role->memory_bytes);
        merged.cpus = (uint32_t)shoal_max(merged.cpus, role->cpus);
        merged.gpus = (uint32_t)shoal_max(merged.gpus, role->gpus);
    }
    return merged;
}

static void add_salloc_arguments(shoal_string_list *arguments, const shoal_job_config *config,
                                 const shoal_role_config *merged)
{
    shoal_string_list_add(arguments, "salloc");
    shoal_string_list_add(arguments, "--no-kill"); /* Survive the loss of a node. */
    shoal_string_list_add_format(arguments, "--job-name=%s", config->name);
    shoal_string_list_add_format(arguments, "--ntasks=%u", merged->count);
    if (merged->cpus > 0) {
        shoal_string_list_add_format(arguments, "--cpus-per-task=%u", merged->cpus);
    }
    if (merged->gpus > 0) {
        shoal_string_list_add_format(arguments, "--gpus-per-task=%u", merged->gpus);
    }
    if (merged->memory_bytes > 0) {
        shoal_string_list_add_format(
            arguments, "--mem-per-cpu=%zuM",
            shoal_divide_up(merged->memory_bytes, shoal_max(merged->cpus, 1) * SHOAL_MIB));
    }
    if (config->queue[0] != '\0') {
        shoal_string_list_add_format(arguments, "--partition=%s", config->queue);
    }
    shoal_string_list_add_all(arguments, config->submit_options, config->n_submit_options);
}

static int compare_gpus_descending(const void *left, const void *right)
{
    uint32_t left_gpus = ((const shoal_role_config *)left)->gpus;
    uint32_t right_gpus = ((const shoal_role_config *)right)->gpus;
    return (left_gpus < right_gpus) - (left_gpus > right_gpus);
}

/* Lists the GPUs of each task in the order in which the driver assigns slots: the minimum of each
 * role, from the largest request down, and then the optional tasks. */
static void add_task_gpus_argument(shoal_string_list *arguments, const shoal_job_config *config)
{
    shoal_role_config roles[SHOAL_ROLES_MAX];
    for (size_t i = 0; i < config->n_roles; i++) {
        roles[i] = *config->roles[i];
    }
    qsort(roles, config->n_roles, sizeof *roles, compare_gpus_descending);

    char list[2 * sizeof ",4294967295(x4294967295)" * SHOAL_ROLES_MAX] = "";
    size_t length = 0;
    for (int is_optional = 0; is_optional <= 1; is_optional++) {
        for (const shoal_role_config *role = roles; role < roles + config->n_roles; role++) {
            uint32_t count = is_optional ? shoal_role_config_count_tasks(role) - role->min_count
                                         : role->min_count;
            if (count > 0) {
                length += (size_t)snprintf(list + length, sizeof list - length, "%s%u(x%u)",
                                           length > 0 ? "," : "", role->gpus, count);
            }
        }
    }
    shoal_string_list_add_format(arguments, "--task-gpus=%s", list);
}

static void build_arguments(shoal_string_list *arguments, const shoal_launch_context *launch)
{
    shoal_role_config merged = merge_roles(launch->config);
    if (!is_in_allocation()) {
        add_salloc_arguments(arguments, launch->config, &merged);
    }
    shoal_string_list_add(arguments, shoal_get_executable_path());
    shoal_string_list_add(arguments, "slurm-step");
    shoal_string_list_add(arguments, shoal_driver_service_get_address(launch->driver));
    shoal_string_list_add_format(arguments, "--min-tasks=%u", merged.min_count);
    shoal_string_list_add_format(arguments, "--tasks=%u", merged.count);
    shoal_string_list_add_format(arguments, "--cpus=%u", merged.cpus);
    add_task_gpus_argument(arguments, launch->config);
}

static shoal_code open_slurm(shoal_launch_context *launch, void **state, shoal_error *error)
{
    if (shoal_driver_service_count_agents(launch->driver) > 0) {
        return SHOAL_OK;
    }
    shoal_string_list arguments = {};
    build_arguments(&arguments, launch);
    const shoal_agent_command_options options = {
        .arguments = &arguments,
        .start_failure = "Slurm did not start the job's agents",
        .exit_failure = "Slurm terminated the job's agents"};
    shoal_code code = shoal_agent_command_open(launch, &options, state, error);
    shoal_string_list_free(&arguments);
    return code;
}

static shoal_code check_config(const shoal_job_config *config, shoal_error *error)
{
    for (size_t i = 0; i < config->n_submit_options; i++) {
        if (config->submit_options[i][0] != '-') {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "--submit-option: '%s' is not an option like --time=1:00:00",
                              config->submit_options[i]);
        }
    }
    if (is_in_allocation() && shoal_job_config_needs_scheduler(config)) {
        shoal_log(SHOAL_LOG_WARNING, "--queue and --submit-option have no effect "
                                     "inside an allocation");
    }
    return SHOAL_OK;
}

const shoal_backend shoal_slurm_backend = {
    .name = "slurm",
    .slot_supply = SHOAL_SLOTS_STATIC,
    .default_listen_address = ":0",
    .check = check_config,
    .open = open_slurm,
    .on_agent_joined = shoal_agent_command_on_joined,
    .close = shoal_agent_command_close,
};
