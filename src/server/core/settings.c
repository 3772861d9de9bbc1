#include "server/core/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "rpc/protobuf/unpack.h"
#include "rpc/tls/job_servers.h"

static const char *const engine_names[] = {
    [SHOAL_ENGINE_AUTO] = "auto",
    [SHOAL_ENGINE_NATIVE] = "native",
    [SHOAL_ENGINE_TENSORFLOW] = "tensorflow",
};

const char *shoal_engine_name(shoal_engine engine)
{
    return (size_t)engine < SHOAL_COUNT_OF(engine_names) ? engine_names[engine] : "unknown";
}

shoal_code shoal_engine_parse(const char *name, shoal_engine *out, shoal_error *error)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(engine_names); i++) {
        if (strcasecmp(name, engine_names[i]) == 0) {
            *out = (shoal_engine)i;
            return SHOAL_OK;
        }
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "\"%s\" is not an engine; choose auto, native or tensorflow", name);
}

/* TensorFlow's grammar for the job component of a device name. */
static bool is_valid_job_name(const char *name)
{
    return strspn(name, SHOAL_LETTERS) > 0 &&
           name[strspn(name, SHOAL_LETTERS "0123456789_")] == '\0';
}

static shoal_code fail_unknown_task(const shoal_cluster *cluster,
                                    const Shoal__Tf__ServerDef *definition, shoal_error *error)
{
    const char *case_variant = nullptr;
    for (size_t i = 0; i < cluster->task_count; i++) {
        const char *job = cluster->tasks[i].job;
        if (strcmp(job, definition->job_name) == 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the job \"%s\" has no task %d", job,
                              definition->task_index);
        }
        case_variant = strcasecmp(job, definition->job_name) == 0 ? job : case_variant;
    }
    if (case_variant != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster has no job \"%s\", but has \"%s\"", definition->job_name,
                          case_variant);
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the cluster has no job \"%s\"",
                      definition->job_name);
}

static shoal_code read_definition(shoal_server_settings *settings,
                                  const Shoal__Tf__ServerDef *definition, shoal_error *error)
{
    if (definition->protocol[0] != '\0' && strcmp(definition->protocol, "grpc") != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the protocol must be \"grpc\", not \"%s\"", definition->protocol);
    }
    SHOAL_TRY(shoal_cluster_new(definition->cluster, &settings->cluster, error));
    if (settings->cluster->task_count == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the cluster has no tasks");
    }
    const shoal_cluster_task *task = settings->task =
        shoal_cluster_find_task(settings->cluster, definition->job_name, definition->task_index);
    if (task == nullptr) {
        return fail_unknown_task(settings->cluster, definition, error);
    }
    if (!is_valid_job_name(task->job) || task->index < 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "/job:%s/task:%d cannot name a device: a job's name is a letter and then "
                          "letters, digits and underscores, and a task's index is 0 or more",
                          task->job, task->index);
    }
    if (definition->port < 0 || definition->port > UINT16_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "ServerDef.port %d is outside 0 to 65535",
                          definition->port);
    }
    settings->listen_port = (uint16_t)definition->port;
    return SHOAL_OK;
}

static shoal_code copy_definition(shoal_server_settings *settings, const void *definition,
                                  size_t size_bytes, shoal_error *error)
{
    if (definition == nullptr || size_bytes == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the ServerDef is empty");
    }
    settings->definition = malloc(size_bytes);
    if (settings->definition == nullptr) {
        return shoal_fail_memory(error, "a server's definition");
    }
    memcpy(settings->definition, definition, size_bytes);
    settings->definition_bytes = size_bytes;

    shoal_proto_arena arena = {};
    Shoal__Tf__ServerDef *unpacked;
    shoal_code code = shoal_proto_unpack(&shoal__tf__server_def__descriptor, definition, size_bytes,
                                         &arena, &unpacked, error);
    if (code == SHOAL_OK) {
        code = read_definition(settings, unpacked, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

/* An agent sets all three variables. A driver without agents has no SHOAL_JOB, and no vouchers. */
static void read_job_environment(shoal_server_settings *settings)
{
    const char *driver_address = getenv("SHOAL_DRIVER");
    settings->has_secret = shoal_job_servers_read_secret(&settings->job_secret);
    settings->encryption = shoal_encryption_read_environment();
    if (getenv("SHOAL_JOB") != nullptr && driver_address != nullptr && settings->has_secret) {
        snprintf(settings->driver_address, sizeof settings->driver_address, "%s", driver_address);
    }
}

bool shoal_server_settings_is_in_job(const shoal_server_settings *settings)
{
    return settings->driver_address[0] != '\0';
}

shoal_code shoal_server_settings_init(shoal_server_settings *settings, const void *definition,
                                      size_t size_bytes, const shoal_server_options *options,
                                      shoal_error *error)
{
    *settings = (shoal_server_settings){};
    SHOAL_TRY(copy_definition(settings, definition, size_bytes, error));
    SHOAL_TRY(shoal_encryption_check_environment(error));
    read_job_environment(settings);

    /* In a job, a host of the cluster is admitted through its voucher, never by address. */
    static const shoal_cluster empty_cluster;
    const shoal_cluster *trusted_cluster =
        shoal_server_settings_is_in_job(settings) ? &empty_cluster : settings->cluster;
    SHOAL_TRY(shoal_address_allowlist_init(&settings->address_allowlist, trusted_cluster,
                                           options->allow, options->allow_count, error));
    SHOAL_TRY(shoal_host_port_parse(settings->task->address, -1, &settings->address, error));
    if (settings->listen_port == 0) {
        settings->listen_port = settings->address.port;
    }
    SHOAL_TRY(shoal_path_allowlist_new(options->allow_dirs, options->allow_dir_count,
                                       &settings->path_allowlist, error));
    if ((size_t)options->engine >= SHOAL_COUNT_OF(engine_names)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%d is not an engine", options->engine);
    }
    settings->engine = options->engine;
    return SHOAL_OK;
}

void shoal_server_settings_clear(shoal_server_settings *settings)
{
    free(settings->libtensorflow);
    shoal_path_allowlist_free(settings->path_allowlist);
    shoal_user_allowlist_clear(&settings->user_allowlist);
    shoal_address_allowlist_clear(&settings->address_allowlist);
    shoal_cluster_free(settings->cluster);
    free(settings->definition);
}

static shoal_code read_number(const char *variable, uint32_t *out, shoal_error *error)
{
    const char *text = getenv(variable);
    char *end = nullptr;
    unsigned long value = text != nullptr ? strtoul(text, &end, 10) : 0;
    if (end == text || *end != '\0' || value > INT32_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s must be a number, not \"%s\"",
                          variable, text != nullptr ? text : "");
    }
    *out = (uint32_t)value;
    return SHOAL_OK;
}

shoal_code shoal_server_settings_read_replication(shoal_server_settings *settings,
                                                  shoal_error *error)
{
    if (getenv(SHOAL_LISTEN_FD_VARIABLE) == nullptr || !shoal_server_settings_is_in_job(settings)) {
        return SHOAL_OK;
    }
    uint32_t fd;
    SHOAL_TRY(read_number(SHOAL_LISTEN_FD_VARIABLE, &fd, error));
    SHOAL_TRY(read_number("SHOAL_ATTEMPT", &settings->attempt, error));
    settings->listen_fd = (int)fd;
    return read_number(SHOAL_REPLICAS_VARIABLE, &settings->replica_count, error);
}
