#include "server/cluster_spec.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>
#include <openssl/evp.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/worker.pb-c.h"
#include "rpc/protobuf/unpack.h"

#define WHITE_SPACE " \t\r\n"

static const char *skip_preamble(const char *text)
{
    text = shoal_skip_prefix(text, SHOAL_BYTE_ORDER_MARK);
    return text + strspn(text, WHITE_SPACE);
}

static shoal_code parse_json(const char *text, json_t **out, shoal_error *error)
{
    json_error_t json_error;
    errno = 0; /* Jansson reports most allocation failures as syntax errors. */
    *out = json_loads(text, JSON_REJECT_DUPLICATES, &json_error);
    if (*out == nullptr && errno == ENOMEM) {
        return shoal_fail_memory(error, "a cluster spec");
    }
    if (*out == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster spec is not JSON: %s (line %d, column %d)", json_error.text,
                          json_error.line, json_error.column);
    }
    return SHOAL_OK;
}

/* Accepts the standard and the URL-safe alphabet, and ignores white space and padding. `decoded` is
 * zeroed, and has space for strlen(`text`) + 3 bytes. */
static bool decode_base64(const char *text, char *decoded)
{
    while (text[strspn(text, WHITE_SPACE "=")] != '\0') {
        unsigned char quantum[] = {'A', 'A', 'A', 'A'};
        size_t digit_count = 0;
        for (; *text != '\0' && digit_count < sizeof quantum; text++) {
            if (strchr(WHITE_SPACE "=", *text) == nullptr) {
                quantum[digit_count++] = *text == '-' ? '+' : *text == '_' ? '/' : *text;
            }
        }
        if (digit_count == 1 ||
            EVP_DecodeBlock((unsigned char *)decoded, quantum, sizeof quantum) != 3) {
            return false;
        }
        decoded += 3;
    }
    return true;
}

static shoal_code parse_base64(const char *text, json_t **out, shoal_error *error)
{
    char *decoded = calloc(1, strlen(text) + 3);
    if (decoded == nullptr) {
        return shoal_fail_memory(error, "a cluster spec");
    }
    shoal_code code;
    if (decode_base64(text, decoded) && *skip_preamble(decoded) == '{') {
        code = parse_json(skip_preamble(decoded), out, error);
    } else {
        code = shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster spec is neither a JSON object nor base64 of one: \"%.60s\"",
                          text);
    }
    free(decoded);
    return code;
}

static bool parse_task_index(const char *text, int32_t *out)
{
    char *end;
    errno = 0;
    long value = strtol(text, &end, 10);
    *out = (int32_t)value;
    return errno == 0 && end != text && *end == '\0' && value >= 0 && value <= INT32_MAX;
}

static shoal_code add_task(Shoal__Tf__JobDef *job, int32_t index, const json_t *address,
                           shoal_proto_arena *arena, shoal_error *error)
{
    if (!json_is_string(address)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "task %d of the job \"%s\" must be a string such as \"host:2222\"", index,
                          job->name);
    }
    Shoal__Tf__JobDef__TasksEntry *task = shoal_proto_arena_allocate(arena, sizeof *task);
    if (task == nullptr) {
        return shoal_fail_memory(error, "a cluster");
    }
    shoal__tf__job_def__tasks_entry__init(task);
    task->key = index;
    task->value = (char *)json_string_value(address);
    job->tasks[job->n_tasks++] = task;
    return SHOAL_OK;
}

static shoal_code read_tasks(Shoal__Tf__JobDef *job, json_t *tasks, shoal_proto_arena *arena,
                             shoal_error *error)
{
    if (!json_is_array(tasks) && !json_is_object(tasks)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the job \"%s\" must be a list of addresses, or a map of them by task "
                          "index",
                          job->name);
    }
    size_t count = json_array_size(tasks) + json_object_size(tasks);
    job->tasks = shoal_proto_arena_allocate(arena, count * sizeof *job->tasks);
    if (job->tasks == nullptr) {
        return shoal_fail_memory(error, "a cluster");
    }
    for (size_t i = 0; i < json_array_size(tasks); i++) {
        SHOAL_TRY(add_task(job, (int32_t)i, json_array_get(tasks, i), arena, error));
    }
    const char *key;
    json_t *address;
    json_object_foreach(tasks, key, address)
    {
        int32_t index;
        if (!parse_task_index(key, &index)) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "\"%s\" in the job \"%s\" is not a task index", key, job->name);
        }
        SHOAL_TRY(add_task(job, index, address, arena, error));
    }
    return SHOAL_OK;
}

static shoal_code read_jobs(Shoal__Tf__ClusterDef *cluster, json_t *jobs, shoal_proto_arena *arena,
                            shoal_error *error)
{
    size_t count = json_object_size(jobs);
    if (count == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the cluster spec has no jobs");
    }
    Shoal__Tf__JobDef *job = shoal_proto_arena_allocate(arena, count * sizeof *job);
    cluster->job = shoal_proto_arena_allocate(arena, count * sizeof *cluster->job);
    if (job == nullptr || cluster->job == nullptr) {
        return shoal_fail_memory(error, "a cluster");
    }
    const char *name;
    json_t *tasks;
    json_object_foreach(jobs, name, tasks)
    {
        shoal__tf__job_def__init(job);
        job->name = (char *)name;
        SHOAL_TRY(read_tasks(job, tasks, arena, error));
        cluster->job[cluster->n_job++] = job++;
    }
    return SHOAL_OK;
}

static shoal_code choose_job(Shoal__Tf__ServerDef *server, const char *task_job, shoal_error *error)
{
    server->job_name = (char *)task_job;
    if (server->job_name == nullptr && server->cluster->n_job == 1) {
        server->job_name = server->cluster->job[0]->name;
    }
    if (server->job_name == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster has %zu jobs, so the server needs a job name (--job-name)",
                          server->cluster->n_job);
    }
    return SHOAL_OK;
}

/* Sets `server->task_index` from TF_CONFIG's `task` object, which may be nullptr, or else to the
 * index of the job's only task. */
static shoal_code choose_index(Shoal__Tf__ServerDef *server, const json_t *task, shoal_error *error)
{
    const json_t *index = json_object_get(task, "index");
    if (index != nullptr) {
        /* TensorFlow accepts the index as a string, and templates often generate one. */
        if (json_is_string(index) &&
            parse_task_index(json_string_value(index), &server->task_index)) {
            return SHOAL_OK;
        }
        double number = json_is_number(index) ? json_number_value(index) : -1;
        if (number < 0 || number > INT32_MAX || number != (int32_t)number) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the task's \"index\" must be a non-negative integer");
        }
        server->task_index = (int32_t)number;
        return SHOAL_OK;
    }
    for (size_t i = 0; i < server->cluster->n_job; i++) {
        const Shoal__Tf__JobDef *job = server->cluster->job[i];
        if (strcmp(job->name, server->job_name) != 0 || job->n_tasks == 0) {
            continue;
        }
        if (job->n_tasks > 1) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the job \"%s\" has %zu tasks, so the server needs a task index "
                              "(--task-index)",
                              job->name, job->n_tasks);
        }
        server->task_index = job->tasks[0]->key;
        return SHOAL_OK;
    }
    server->task_index = 0; /* The job does not exist, which shoal_server_new reports. */
    return SHOAL_OK;
}

/* The strings in `server` are borrowed from `spec` and `config`. */
static shoal_code read_server(Shoal__Tf__ServerDef *server, json_t *spec, const json_t *config,
                              shoal_proto_arena *arena, shoal_error *error)
{
    json_t *jobs = json_object_get(spec, "cluster");
    const json_t *task = json_object_get(config, "task");
    if (json_is_object(jobs)) {
        task = json_object_get(spec, "task") != nullptr ? json_object_get(spec, "task") : task;
        const char *protocol = json_string_value(json_object_get(spec, "rpc_layer"));
        server->protocol = protocol != nullptr ? (char *)protocol : server->protocol;
    } else {
        jobs = spec;
    }
    SHOAL_TRY(read_jobs(server->cluster, jobs, arena, error));
    const char *task_job = json_string_value(json_object_get(task, "type"));
    if (server->job_name == nullptr) {
        SHOAL_TRY(choose_job(server, task_job, error));
    }
    if (task_job != nullptr && strcmp(task_job, server->job_name) != 0) {
        task = nullptr; /* Its index refers to a different job. */
    }
    return server->task_index < 0 ? choose_index(server, task, error) : SHOAL_OK;
}

/* Gives `server` default device filters that admit every job except `client_job`. */
static shoal_code exclude_client_job(Shoal__Tf__ServerDef *server, const char *client_job,
                                     shoal_proto_arena *arena, shoal_error *error)
{
    const Shoal__Tf__ClusterDef *cluster = server->cluster;
    Shoal__Tf__ConfigProto *config =
        shoal_proto_arena_allocate(arena, sizeof *config + cluster->n_job * sizeof(char *));
    if (config == nullptr) {
        return shoal_fail_memory(error, "a server's definition");
    }
    shoal__tf__config_proto__init(config);
    config->device_filters = (char **)(config + 1);
    for (size_t i = 0; i < cluster->n_job; i++) {
        const char *job = cluster->job[i]->name;
        if (strcmp(job, client_job) == 0) {
            continue;
        }
        char *filter = shoal_proto_arena_allocate(arena, sizeof "/job:" + strlen(job));
        if (filter == nullptr) {
            return shoal_fail_memory(error, "a server's definition");
        }
        stpcpy(stpcpy(filter, "/job:"), job);
        config->device_filters[config->n_device_filters++] = filter;
    }
    server->default_session_config = config;
    return SHOAL_OK;
}

static shoal_code create_server(const Shoal__Tf__ServerDef *server,
                                const shoal_server_options *options, shoal_proto_arena *arena,
                                shoal_server **out, shoal_error *error)
{
    uint8_t *bytes =
        shoal_proto_arena_allocate(arena, shoal__tf__server_def__get_packed_size(server));
    if (bytes == nullptr) {
        return shoal_fail_memory(error, "a server's definition");
    }
    return shoal_server_new(bytes, shoal__tf__server_def__pack(server, bytes), options, out, error);
}

static shoal_code parse_spec(const char *text, json_t **out, shoal_error *error)
{
    if (strnlen(text, SHOAL_CLUSTER_SPEC_BYTES_MAX + 1) > SHOAL_CLUSTER_SPEC_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster spec exceeds the limit of %zu bytes",
                          SHOAL_CLUSTER_SPEC_BYTES_MAX);
    }
    text = skip_preamble(text);
    if (*text == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the cluster spec is empty");
    }
    return *text == '{' ? parse_json(text, out, error) : parse_base64(text, out, error);
}

shoal_code shoal_server_new_from_spec(const shoal_cluster_spec *spec,
                                      const shoal_server_options *options, shoal_server **out,
                                      shoal_error *error)
{
    json_t *json;
    SHOAL_TRY(parse_spec(spec->text != nullptr ? spec->text : "", &json, error));
    json_t *config = spec->tf_config != nullptr
                         ? json_loads(skip_preamble(spec->tf_config), 0, nullptr)
                         : nullptr;

    Shoal__Tf__ClusterDef cluster = SHOAL__TF__CLUSTER_DEF__INIT;
    Shoal__Tf__ServerDef server = SHOAL__TF__SERVER_DEF__INIT;
    server.cluster = &cluster;
    server.job_name = (char *)spec->job_name;
    server.task_index = spec->task_index;
    server.protocol = "grpc";
    shoal_proto_arena arena = {};
    shoal_code code = read_server(&server, json, config, &arena, error);
    const char *client_job = json_string_value(json_object_get(config, "client_job"));
    if (code == SHOAL_OK && client_job != nullptr) {
        code = exclude_client_job(&server, client_job, &arena, error);
    }
    if (code == SHOAL_OK) {
        code = create_server(&server, options, &arena, out, error);
    }
    shoal_proto_arena_clear(&arena);
    json_decref(config);
    json_decref(json);
    return code;
}

shoal_code shoal_server_new_from_json(const char *cluster_spec, const char *job_name,
                                      int32_t task_index, const shoal_server_options *options,
                                      shoal_server **out, shoal_error *error)
{
    const shoal_cluster_spec spec = {
        .text = cluster_spec, .job_name = job_name, .task_index = task_index};
    return shoal_server_new_from_spec(&spec, options, out, error);
}
