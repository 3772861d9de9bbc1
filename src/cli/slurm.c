/* The hidden commands through which the Slurm backend starts its agents. See
 * launch/backends/slurm/slurm.c. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/option_parsers.h"
#include "launch/agent/agent_main.h"
#include "launch/agent/process.h"
#include "launch/backends/slurm/distribution.h"
#include "launch/backends/slurm/gres.h"
#include "launch/backends/slurm/variables.h"
#include "launch/job/job_record.h"

constexpr uint64_t CONNECT_TIMEOUT_MS = 60000;

static shoal_code read_variable(const char *name, shoal_option_parser *parse, void *field,
                                shoal_error *error)
{
    const char *text = getenv(name);
    if (text == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "Slurm has not set %s", name);
    }
    shoal_code code = parse(text, field, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "%s", name);
    }
    return code;
}

static shoal_code parse_list(const char *text, void *field, shoal_error *error)
{
    return shoal_slurm_list_parse(text, field, error);
}

/* Returns whether srun must request the allocation's GPUs. Otherwise the step inherits the job's
 * request, and --gpus-per-task would give each agent the GPUs of a single task. But a step that
 * requests GPUs needs one on every node, and inherits no other GRES. */
static bool must_request_gpus(const shoal_slurm_gres *gres)
{
    for (size_t node = 0; node < gres->gpus.count; node++) {
        if (gres->gpus.items[node] == 0) {
            return false;
        }
    }
    const char *per_task = getenv("SLURM_TRES_PER_TASK");
    bool has_gpus_per_task = getenv("SLURM_GPUS_PER_TASK") != nullptr ||
                             (per_task != nullptr && strstr(per_task, "gpu") != nullptr);
    return gres->gpus.count > 0 && (has_gpus_per_task || !gres->has_other_gres);
}

/* Adds srun's options for all of `gpus`. Only a step that does not overlap with others can get
 * different numbers of GPUs on different nodes. */
static void add_gpu_arguments(shoal_string_list *arguments, const shoal_slurm_list *gpus)
{
    for (size_t node = 1; node < gpus->count; node++) {
        if (gpus->items[node] != gpus->items[0]) {
            shoal_string_list_add_format(arguments, "--gpus=%" PRIu64, shoal_slurm_list_sum(gpus));
            return;
        }
    }
    shoal_string_list_add_format(arguments, "--gpus-per-node=%u", gpus->items[0]);
    shoal_string_list_add(arguments, "--overlap");
}

/* Replaces this process with srun. Returns only on failure. */
static shoal_code exec_srun(const char *driver, const shoal_slurm_list *slot_counts,
                            uint32_t cpus_per_task, const shoal_slurm_gres *gres,
                            shoal_error *error)
{
    static char *const srun[] = {
        "srun",       "--ntasks-per-node=1", "--cpu-bind=none",
        "--mpi=none", "--no-kill",           "--kill-on-bad-exit=0",
        "--wait=0",   "--export=ALL",        "--input=none",
    };
    shoal_string_list arguments = {};
    shoal_string_list_add_all(&arguments, srun, SHOAL_COUNT_OF(srun));
    shoal_string_list_add_format(&arguments, "--nodes=%zu", slot_counts->count);
    shoal_string_list_add_format(&arguments, "--ntasks=%zu", slot_counts->count);
    bool requests_gpus = must_request_gpus(gres);
    if (requests_gpus) {
        add_gpu_arguments(&arguments, &gres->gpus);
    } else {
        shoal_string_list_add(&arguments, "--overlap");
    }
    shoal_string_list_add(&arguments, shoal_get_executable_path());
    shoal_string_list_add(&arguments, "slurm-agent");
    shoal_string_list_add_format(&arguments, "--cpus=%u", cpus_per_task);
    shoal_string_list_add(&arguments, driver);
    for (size_t node = 0; node < slot_counts->count; node++) {
        shoal_string_list_add_format(&arguments, "%u", slot_counts->items[node]);
    }

    shoal_code code = shoal_string_list_check(&arguments, error);
    if (code == SHOAL_OK) {
        shoal_slurm_variables_hide(requests_gpus);
        execvp(srun[0], arguments.items);
        code = shoal_fail_errno(error, errno, "cannot run 'srun'");
    }
    shoal_string_list_free(&arguments);
    return code;
}

static shoal_code start_agents(const char *driver, const shoal_slurm_resource_request *request,
                               shoal_error *error)
{
    shoal_slurm_allocation allocation;
    SHOAL_TRY(read_variable("SLURM_JOB_CPUS_PER_NODE", parse_list, &allocation.cpus, error));
    if (read_variable("SLURM_TASKS_PER_NODE", parse_list, &allocation.task_limits, nullptr) !=
        SHOAL_OK) {
        allocation.task_limits.count = 0;
    }
    shoal_slurm_gres gres;
    if (shoal_slurm_gres_query(allocation.cpus.count, &gres, error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "cannot count the allocation's GPUs: %s", error->message);
        gres = (shoal_slurm_gres){};
    }
    allocation.gpus = gres.gpus;

    shoal_slurm_list slot_counts;
    SHOAL_TRY(shoal_slurm_distribute_tasks(request, &allocation, &slot_counts, error));
    return exec_srun(driver, &slot_counts, request->cpus_per_task, &gres, error);
}

static int run_step(const shoal_command *command, char **arguments)
{
    shoal_slurm_resource_request request = {};
    shoal_command_parse(command, arguments, &request);
    shoal_error error;
    start_agents(arguments[0], &request, &error);
    return shoal_command_report_error(&error);
}

/* Formats the address at which to connect to a driver that listens on `listen_address`. A wildcard
 * is replaced by the address of the node that runs srun, where the driver also runs. */
static shoal_code resolve_driver_address(const char *listen_address,
                                         char out[SHOAL_HOST_PORT_TEXT_BYTES], shoal_error *error)
{
    shoal_address address;
    SHOAL_TRY(shoal_address_parse(listen_address, &address, error));
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    const char *host = shoal_address_format_host(&address, text);
    if (shoal_address_is_wildcard(&address)) {
        SHOAL_TRY(
            read_variable("SLURM_LAUNCH_NODE_IPADDR", shoal_option_parse_string, &host, error));
    }
    shoal_host_port_format(host, shoal_address_get_port(&address), out);
    return SHOAL_OK;
}

/* Sets SLURM_CPUS_PER_TASK for the tasks. Without --cpus (`requested_cpus` is 0) it is the
 * allocation's value, limited to a slot's part of the node, and is also the default of
 * OMP_NUM_THREADS. */
static void export_cpus_per_task(uint32_t requested_cpus, uint32_t slot_count)
{
    uint32_t cpus = requested_cpus;
    if (requested_cpus == 0) {
        uint32_t node_cpus;
        if (read_variable("SLURM_CPUS_PER_TASK", shoal_option_parse_count, &cpus, nullptr) !=
            SHOAL_OK) {
            return;
        }
        if (read_variable("SLURM_CPUS_ON_NODE", shoal_option_parse_count, &node_cpus, nullptr) ==
            SHOAL_OK) {
            cpus = (uint32_t)shoal_max(shoal_min(cpus, node_cpus / slot_count), 1);
        }
    }
    char text[sizeof "4294967295"];
    snprintf(text, sizeof text, "%u", cpus);
    setenv("SLURM_CPUS_PER_TASK", text, 1);
    if (requested_cpus == 0) {
        setenv("OMP_NUM_THREADS", text, 0);
    }
}

static shoal_code run_node_agent(const char *listen_address, char **slot_counts, size_t node_count,
                                 uint32_t cpus_per_task, shoal_error *error)
{
    char driver[SHOAL_HOST_PORT_TEXT_BYTES];
    char secret[SHOAL_SECRET_BYTES_MAX + 1];
    shoal_agent_options options = {.driver_address = driver,
                                   .secret = secret,
                                   .encryption = shoal_encryption_read_environment(),
                                   .interface = getenv("SHOAL_INTERFACE"),
                                   .connect_timeout_ms = CONNECT_TIMEOUT_MS};
    uint32_t node;
    SHOAL_TRY(read_variable("SLURM_NODEID", shoal_option_parse_count, &node, error));
    SHOAL_TRY(shoal_option_parse_count(node < node_count ? slot_counts[node] : "0",
                                       &options.slot_count, error));
    if (options.slot_count == 0) {
        return SHOAL_OK;
    }
    SHOAL_TRY(read_variable("SLURMD_NODENAME", shoal_option_parse_string, &options.name, error));
    SHOAL_TRY(resolve_driver_address(listen_address, driver, error));
    SHOAL_TRY(shoal_secret_read_environment(secret, error));
    options.host_name = options.name;
    shoal_slurm_variables_restore();
    export_cpus_per_task(cpus_per_task, options.slot_count);

    /* Depending on its process tracker, Slurm signals either the agent or every process. */
    return shoal_agent_run(&options, nullptr, SHOAL_FORWARD_SCHEDULER_SIGNALS, nullptr, error);
}

static int run_agent(const shoal_command *command, char **arguments)
{
    uint32_t cpus_per_task = 0;
    size_t count = shoal_command_parse(command, arguments, &cpus_per_task);
    shoal_error error;
    return run_node_agent(arguments[0], arguments + 1, count - 1, cpus_per_task, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

const shoal_command shoal_slurm_step_command = {
    .name = "slurm-step",
    .operands = "ADDRESS",
    .operands_min = 1,
    .operands_max = 1,
    .description = "Starts an agent on each node of this allocation.",
    .options =
        (const shoal_option[]){
            {"--min-tasks", "N", shoal_option_parse_count,
             offsetof(shoal_slurm_resource_request, min_tasks), "The minimum number of slots.",
             nullptr},
            {"--tasks", "N", shoal_option_parse_count,
             offsetof(shoal_slurm_resource_request, max_tasks), "The maximum number of slots.",
             nullptr},
            {"--cpus", "N", shoal_option_parse_count,
             offsetof(shoal_slurm_resource_request, cpus_per_task), "The CPUs per slot.", nullptr},
            {"--task-gpus", "LIST", parse_list, offsetof(shoal_slurm_resource_request, task_gpus),
             "The GPUs of each task, such as 2,1(x4).", nullptr},
            {},
        },
    .run = run_step,
};

const shoal_command shoal_slurm_agent_command = {
    .name = "slurm-agent",
    .operands = "ADDRESS SLOTS...",
    .operands_min = 2,
    .operands_max = SIZE_MAX,
    .description = "Runs this node's agent. SLOTS has one slot count per node.",
    .options =
        (const shoal_option[]){
            {"--cpus", "N", shoal_option_parse_count, 0, "The CPUs per slot.", nullptr},
            {},
        },
    .run = run_agent,
};
