#include "launch/agent/task_command.h"

#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu_limit.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/text.h"
#include "control/driver_location.h"
#include "launch/agent/process.h"
#include "launch/agent/proxy_exemption.h"
#include "launch/job/log_stream_id.h"
#include "rpc/tls/job_servers.h"
#include "rpc/tls/policy.h"

/* The kernel limits an environment entry to 128 KiB. 256 bytes are left for the rest of
 * TF_CONFIG. */
constexpr size_t CLUSTER_BYTES_MAX = 128 * SHOAL_KIB - 256;

static bool is_training_role(const char *name)
{
    return strcmp(name, "chief") == 0 || strcmp(name, "worker") == 0 || strcmp(name, "ps") == 0;
}

/* Returns whether role `name` appears in the TF_CONFIG of `own_role`. TensorFlow's strategies
 * reject unknown roles and wait indefinitely for an evaluator. So if the job has a training role,
 * any other role that runs the program is visible only to itself. */
static bool is_visible(const shoal_job_config *config, const char *name, const char *own_role)
{
    const shoal_role_config *role = shoal_job_config_find_role(config, name);
    if (is_training_role(name) || strcmp(name, own_role) == 0 || (role != nullptr && role->serve)) {
        return true;
    }
    for (size_t i = 0; i < config->n_roles; i++) {
        if (is_training_role(config->roles[i]->name)) {
            return false;
        }
    }
    return strcmp(name, "evaluator") != 0;
}

/* Returns the "cluster" object of TF_CONFIG for `own_role`, or nullptr if allocation fails. The
 * caller frees it. */
static char *serialize_cluster(const shoal_task_context *task_context, const char *own_role)
{
    json_t *cluster = json_object();
    int failed = 0;
    for (size_t i = 0; task_context->cluster != nullptr && i < task_context->cluster->n_roles;
         i++) {
        const Shoal__Cluster__Role *role = task_context->cluster->roles[i];
        if (is_visible(task_context->config, role->name, own_role)) {
            json_t *addresses = json_array();
            for (size_t j = 0; j < role->n_addresses; j++) {
                failed |= json_array_append_new(addresses, json_string(role->addresses[j]));
            }
            failed |= json_object_set_new(cluster, role->name, addresses);
        }
    }
    char *text = failed ? nullptr : json_dumps(cluster, JSON_COMPACT);
    json_decref(cluster);
    return text;
}

/* Returns whether the task is a server whose chief runs the program, and so may have no server. A
 * Session's master must not wait for such a chief. See server/cluster_spec.h. */
static bool serves_chief_program(const shoal_job_config *config, const Shoal__Start *start)
{
    const shoal_role_config *chief = shoal_job_config_find_role(config, "chief");
    return start->serve && chief != nullptr && !chief->serve;
}

static void set_tf_config(shoal_string_list *environment, const shoal_task_context *task_context,
                          const Shoal__Start *start)
{
    shoal_cluster_json_cache *cluster = task_context->cluster_cache;
    if (cluster->json == nullptr || strcmp(cluster->role, start->role) != 0) {
        shoal_cluster_json_cache_clear(cluster);
        snprintf(cluster->role, sizeof cluster->role, "%s", start->role);
        cluster->json = serialize_cluster(task_context, start->role);
    }
    if (cluster->json == nullptr) {
        environment->allocation_failed = true;
    } else if (strlen(cluster->json) <= CLUSTER_BYTES_MAX) {
        /* Role names contain no characters that need JSON escaping. */
        shoal_string_list_set_env(
            environment, "TF_CONFIG={\"cluster\":%s,\"task\":{\"type\":\"%s\",\"index\":%u}%s}",
            cluster->json, start->role, start->task_index,
            serves_chief_program(task_context->config, start) ? ",\"client_job\":\"chief\"" : "");
    } else {
        shoal_string_list_unset_env(environment, "TF_CONFIG");
        if (start->slot == 0) {
            shoal_log(SHOAL_LOG_WARNING, "the cluster is too large for TF_CONFIG, which is unset");
        }
    }
}

/* Tells Shoal's client which servers Shoal starts for the job, and so must prove its secret. */
static void set_server_ports(shoal_string_list *environment, const shoal_task_context *task_context)
{
    char *text = nullptr;
    size_t text_bytes;
    FILE *stream = open_memstream(&text, &text_bytes);
    const Shoal__Cluster *cluster = task_context->cluster;
    for (size_t i = 0; stream != nullptr && cluster != nullptr && i < cluster->n_roles; i++) {
        const Shoal__Cluster__Role *role = cluster->roles[i];
        const shoal_role_config *config =
            shoal_job_config_find_role(task_context->config, role->name);
        bool is_server = config != nullptr && config->serve;
        for (size_t j = 0; is_server && j < role->n_addresses; j++) {
            const char *separator = strrchr(role->addresses[j], ':');
            fprintf(stream, "%s,", separator != nullptr ? separator + 1 : "");
        }
    }
    if (stream == nullptr || fclose(stream) != 0 || text == nullptr) {
        environment->allocation_failed = true;
    } else {
        shoal_string_list_set_env(environment, SHOAL_SERVER_PORTS_VARIABLE "=,%s", text);
    }
    free(text);
}

void shoal_cluster_json_cache_clear(shoal_cluster_json_cache *cache)
{
    free(cache->json);
    cache->json = nullptr;
}

/* Sets the variables that torchrun would. For a task outside the group it unsets them, since they
 * may be inherited from an enclosing job.
 *
 * A task that sees only its own GPUs is described as a node with one process, like a container, so
 * that `cuda:LOCAL_RANK` is its first device. */
static void set_torchrun_variables(shoal_string_list *environment, const shoal_job_config *config,
                                   const Shoal__Start *start, bool has_own_gpus)
{
    const struct {
        const char *name;
        uint32_t value;
    } numbers[] = {
        {"RANK", start->rank},
        {"WORLD_SIZE", start->world_size},
        {"LOCAL_RANK", has_own_gpus ? 0 : start->local_rank},
        {"LOCAL_WORLD_SIZE", has_own_gpus ? 1 : start->local_world_size},
        {"GROUP_RANK", has_own_gpus ? start->rank : start->group_rank},
        {"GROUP_WORLD_SIZE", has_own_gpus ? start->world_size : start->group_world_size},
        {"SHOAL_LOCAL_RANK", start->local_rank},
        {"ROLE_RANK", start->task_index},
        {"ROLE_WORLD_SIZE", start->role_size},
        {"MASTER_PORT", start->master_port},
        {"TORCHELASTIC_RESTART_COUNT", start->attempt},
        {"TORCHELASTIC_MAX_RESTARTS", start->restarts},
    };
    const char *const strings[][2] = {
        {"MASTER_ADDR", start->master_address},
        {"ROLE_NAME", start->role},
        {"TORCHELASTIC_RUN_ID", config->id},
        {"TORCHELASTIC_USE_AGENT_STORE", "False"}, /* Makes rank 0 start the store. */
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(numbers); i++) {
        shoal_string_list_unset_env(environment, numbers[i].name);
        if (start->world_size > 0) {
            shoal_string_list_add_format(environment, "%s=%u", numbers[i].name, numbers[i].value);
        }
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(strings); i++) {
        shoal_string_list_unset_env(environment, strings[i][0]);
        if (start->world_size > 0) {
            shoal_string_list_add_format(environment, "%s=%s", strings[i][0], strings[i][1]);
        }
    }
}

/* Sets the file to which PyTorch's @record writes an exception. As under torchrun, it is beside the
 * attempt's logs, and the value is empty if this host keeps none. */
static void set_error_file(shoal_string_list *environment, const char *log_directory,
                           const Shoal__Start *start)
{
    char directory[PATH_MAX];
    if (start->world_size == 0) {
        shoal_string_list_unset_env(environment, "TORCHELASTIC_ERROR_FILE");
    } else if (log_directory == nullptr || realpath(log_directory, directory) == nullptr) {
        shoal_string_list_set_env(environment, "TORCHELASTIC_ERROR_FILE=");
    } else {
        shoal_log_stream_id stream = {
            .task_index = start->task_index, .attempt = start->attempt, .is_stderr = true};
        snprintf(stream.role, sizeof stream.role, "%s", start->role);
        char name[SHOAL_LOG_FILE_NAME_BYTES];
        shoal_string_list_set_env(environment,
                                  "TORCHELASTIC_ERROR_FILE=%s/%s" SHOAL_ERROR_FILE_SUFFIX,
                                  directory, shoal_log_stream_format_name(&stream, name));
    }
}

/* Returns the default of OMP_NUM_THREADS, or 0 if OpenMP's own is right. OpenMP counts the CPUs in
 * the affinity mask, which reflects neither a quota nor the size of a YARN container. */
static size_t choose_thread_count(const shoal_task_context *task_context, const char *role_name)
{
    const shoal_job_config *config = task_context->config;
    const shoal_role_config *role = shoal_job_config_find_role(config, role_name);
    if (role != nullptr && role->cpus > 0) {
        return role->cpus;
    }
    if (task_context->slot_count > 1 || strcmp(config->backend, "yarn") == 0) {
        return 1;
    }
    return isinf(shoal_get_cpu_quota()) ? 0 : shoal_get_cpu_count();
}

/* Returns the largest size of the job's group: the chief and the workers that run the program. */
static uint32_t get_max_group_size(const shoal_job_config *config)
{
    uint32_t size = 0;
    for (size_t i = 0; i < config->n_roles; i++) {
        const shoal_role_config *role = config->roles[i];
        if (!role->serve &&
            (strcmp(role->name, "chief") == 0 || strcmp(role->name, "worker") == 0)) {
            size += role->count;
        }
    }
    return size;
}

static void set_default(shoal_string_list *environment, const char *name, const char *value)
{
    if (shoal_string_list_get_env(environment, name) == nullptr) {
        shoal_string_list_add_format(environment, "%s=%s", name, value);
    }
}

static uint32_t get_replica_count(const shoal_job_config *config)
{
    const shoal_role_config *ps = shoal_job_config_find_role(config, "ps");
    return ps != nullptr ? ps->replica_count : 0;
}

bool shoal_task_has_held_socket(const shoal_job_config *config, const Shoal__Start *start)
{
    return get_replica_count(config) > 1 && strcmp(start->role, "ps") == 0;
}

static void set_replication_variables(shoal_string_list *environment,
                                      const shoal_job_config *config, const Shoal__Start *start)
{
    shoal_string_list_unset_env(environment, SHOAL_REPLICAS_VARIABLE);
    shoal_string_list_unset_env(environment, SHOAL_LISTEN_FD_VARIABLE);
    if (get_replica_count(config) > 1) {
        shoal_string_list_set_env(environment, SHOAL_REPLICAS_VARIABLE "=%u",
                                  get_replica_count(config));
        /* ClusterCoordinator repeats a step that a ps's death interrupted, up to this often in all.
         */
        set_default(environment, "TF_COORDINATOR_IGNORE_TRANSIENT_PS_FAILURES", "100000");
    }
    if (shoal_task_has_held_socket(config, start)) {
        shoal_string_list_set_env(environment, SHOAL_LISTEN_FD_VARIABLE "=%d", SHOAL_INHERITED_FD);
    }
}

static bool is_python(const char *program)
{
    return shoal_starts_with(basename(program), "python");
}

static void add_shipped_libraries(shoal_string_list *environment)
{
    const char *shipped = getenv(SHOAL_SHIPPED_LIBRARIES);
    if (shipped != nullptr) {
        const char *user_path = shoal_string_list_get_env(environment, "LD_LIBRARY_PATH");
        bool has_user_path = user_path != nullptr && user_path[0] != '\0';
        shoal_string_list_set_env(environment, "LD_LIBRARY_PATH=%s%s%s",
                                  has_user_path ? user_path : "", has_user_path ? ":" : "",
                                  shipped);
        shoal_string_list_unset_env(environment, SHOAL_SHIPPED_LIBRARIES);
    }
}

static void build_environment(shoal_string_list *environment,
                              const shoal_task_context *task_context, const Shoal__Start *start)
{
    const shoal_job_config *config = task_context->config;
    shoal_string_list_inherit_env(environment);

    size_t thread_count = choose_thread_count(task_context, start->role);
    if (thread_count > 0) {
        char threads[24];
        snprintf(threads, sizeof threads, "%zu", thread_count);
        set_default(environment, "OMP_NUM_THREADS", threads);
    }
    const shoal_role_config *role = shoal_job_config_find_role(config, start->role);
    if (role != nullptr && role->memory_bytes > 0) {
        shoal_string_list_set_env(environment, SHOAL_MEMORY_LIMIT_VARIABLE "=%zu",
                                  (size_t)role->memory_bytes);
    }
    set_default(environment, "PYTHONUNBUFFERED", "1");
    set_default(environment, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if (start->serve && config->n_program > 0 && is_python(config->program[0])) {
        /* Servers look for libtensorflow in the program's Python environment. */
        set_default(environment, "SHOAL_PYTHON", config->program[0]);
    }
    bool has_own_gpus = task_context->gpus != nullptr && task_context->gpus[0] != '\0';
    if (serves_chief_program(config, start)) {
        /* Session.reset ignores the default device filters, and would wait for the chief. */
        set_default(environment, "GRPC_FAIL_FAST", "true");
    }
    set_torchrun_variables(environment, config, start, has_own_gpus);
    set_error_file(environment, task_context->log_directory, start);
    set_tf_config(environment, task_context, start);
    set_replication_variables(environment, config, start);
    set_server_ports(environment, task_context);
    for (size_t i = 0; i < config->n_environment; i++) {
        shoal_string_list_set_env(environment, "%s", config->environment[i]);
    }
    add_shipped_libraries(environment);
    if (task_context->gpus != nullptr) {
        shoal_string_list_set_env(environment, SHOAL_GPU_VARIABLE "=%s", task_context->gpus);
    }
    shoal_exempt_cluster_from_proxy(environment, task_context->cluster);

    shoal_string_list_set_env(environment, "SHOAL_JOB=%s", config->id);
    shoal_string_list_set_env(environment, "SHOAL_ROLE=%s", start->role);
    shoal_string_list_set_env(environment, "SHOAL_TASK_INDEX=%u", start->task_index);
    shoal_string_list_set_env(environment, "SHOAL_ATTEMPT=%u", start->attempt);
    shoal_string_list_set_env(environment, "SHOAL_SIZE_MAX=%u", get_max_group_size(config));
    shoal_string_list_set_env(environment, "SHOAL_ELASTIC=%d", config->elastic ? 1 : 0);
    shoal_string_list_set_env(environment, "SHOAL_DRIVER=%s", task_context->driver_address);
    shoal_string_list_unset_env(environment, SHOAL_DRIVER_FILE_VARIABLE);
    if (task_context->driver_file != nullptr) {
        shoal_string_list_add_format(environment, SHOAL_DRIVER_FILE_VARIABLE "=%s",
                                     task_context->driver_file);
    }
    shoal_string_list_set_env(environment, "SHOAL_SECRET=%s", task_context->secret);
    shoal_string_list_set_env(environment, SHOAL_ENCRYPTION_VARIABLE "=%s",
                              shoal_encryption_get_name(config->encryption));
    if (task_context->interface != nullptr) {
        shoal_string_list_set_env(environment, "SHOAL_INTERFACE=%s", task_context->interface);
    }
}

shoal_code shoal_task_command_build(const shoal_task_context *task_context,
                                    const Shoal__Start *start, shoal_task_command *out,
                                    shoal_error *error)
{
    const shoal_job_config *config = task_context->config;
    *out = (shoal_task_command){};
    if (start->serve) {
        shoal_string_list_add(&out->arguments, shoal_get_executable_path());
        shoal_string_list_add(&out->arguments, "serve");
        shoal_string_list_add_all(&out->arguments, config->serve_arguments,
                                  config->n_serve_arguments);
    } else if (config->n_program > 0) {
        shoal_string_list_add_all(&out->arguments, config->program, config->n_program);
    } else {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the job has no program");
    }
    build_environment(&out->environment, task_context, start);
    SHOAL_TRY(shoal_string_list_check(&out->arguments, error));
    return shoal_string_list_check(&out->environment, error);
}

void shoal_task_command_free(shoal_task_command *command)
{
    shoal_string_list_free(&command->arguments);
    shoal_string_list_free(&command->environment);
}
