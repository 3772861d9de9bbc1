/* Builds a job configuration from the parsed options of `shoal run` and `shoal up`. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/user.h"
#include "cli/job_options.h"
#include "cli/option_parsers.h"
#include "launch/backends/registry.h"
#include "launch/job/staging.h"
#include "launch/logs/log_writer.h"

constexpr uint32_t DEFAULT_RESTARTS = 3;
constexpr uint32_t DEFAULT_REPLICAS = 2;

constexpr uint32_t RESTARTS_UNSET = UINT32_MAX;

#define FAIL_USAGE(error, ...) shoal_fail(error, SHOAL_INVALID_ARGUMENT, __VA_ARGS__)

void shoal_job_settings_init(shoal_job_settings *settings)
{
    *settings = (shoal_job_settings){.config = SHOAL__JOB_CONFIG__INIT, .restarts = RESTARTS_UNSET};
    shoal_job_config *config = &settings->config;
    config->backend = "local";
    config->roles = settings->role_list;
    config->listen = settings->listen;
    config->working_directory = settings->working_directory;
    config->heartbeat_timeout_ms = SHOAL_HEARTBEAT_TIMEOUT_MS;
    config->timeout_ms = SHOAL_TIMEOUT_MS;
    config->start_timeout_ms = SHOAL_START_TIMEOUT_MS;
    config->grace_ms = SHOAL_GRACE_MS;
    config->driver_timeout_ms = SHOAL_DRIVER_TIMEOUT_MS;
    config->log_bytes_max = SHOAL_LOG_BYTES_DEFAULT;
}

void shoal_job_settings_free(shoal_job_settings *settings)
{
    shoal_string_list *lists[] = {&settings->roles,          &settings->servers,
                                  &settings->memory,         &settings->cpus,
                                  &settings->gpus,           &settings->environment,
                                  &settings->files,          &settings->archives,
                                  &settings->submit_options, &settings->serve_arguments};
    for (size_t i = 0; i < SHOAL_COUNT_OF(lists); i++) {
        shoal_string_list_free(lists[i]);
    }
}

/* Adds the role that `text` describes as "NAME=N" or "NAME=MIN:MAX". Modifies `text`, and keeps a
 * pointer into it. */
static shoal_code add_role(shoal_job_settings *settings, char *text, bool serve, shoal_error *error)
{
    shoal_job_config *config = &settings->config;
    if (strchr(text, '=') == nullptr) {
        return FAIL_USAGE(error, "'%s' has no task count; specify one as in %s=2", text, text);
    }
    const char *name = strsep(&text, "=");
    if (config->n_roles == SHOAL_ROLES_MAX || strlen(name) > SHOAL_ROLE_BYTES_MAX) {
        return FAIL_USAGE(
            error,
            "cannot add role '%.64s': a job has at most %d roles, with names of at most %d bytes",
            name, SHOAL_ROLES_MAX, SHOAL_ROLE_BYTES_MAX);
    }
    shoal_role_config *role = &settings->role_items[config->n_roles];
    config->roles[config->n_roles++] = role;
    shoal__job_config__role__init(role);
    role->name = (char *)name;
    role->serve = serve;

    if (isdigit((unsigned char)text[0]) && strchr(text, '-') != nullptr) {
        return FAIL_USAGE(error, "'%s' is not a number of tasks; a range is written like 2:4",
                          text);
    }
    const char *minimum = strsep(&text, ":");
    if (shoal_option_parse_count(minimum, &role->min_count, error) != SHOAL_OK ||
        shoal_option_parse_count(text != nullptr ? text : minimum, &role->count, error) !=
            SHOAL_OK) {
        shoal_error_prefix(error, "the number of %s tasks", name);
        return SHOAL_INVALID_ARGUMENT;
    }
    if (text != nullptr && (serve || strcmp(name, "worker") != 0)) {
        return FAIL_USAGE(error, "only workers that run the program can have a range, not %s",
                          name);
    }
    config->elastic |= text != nullptr;
    return SHOAL_OK;
}

static shoal_code add_roles(shoal_job_settings *settings, shoal_error *error)
{
    shoal_job_config *config = &settings->config;
    if (config->n_program > 0 && settings->roles.count == 0) {
        /* If the workers are servers, the program runs as their chief. */
        bool workers_serve = false;
        for (size_t i = 0; i < settings->servers.count; i++) {
            workers_serve |= shoal_starts_with(settings->servers.items[i], "worker=");
        }
        SHOAL_TRY(shoal_option_parse_list(workers_serve ? "chief=1" : "worker=1", &settings->roles,
                                          error));
    }
    for (size_t i = 0; i < settings->roles.count; i++) {
        SHOAL_TRY(add_role(settings, settings->roles.items[i], false, error));
    }
    for (size_t i = 0; i < settings->servers.count; i++) {
        SHOAL_TRY(add_role(settings, settings->servers.items[i], true, error));
    }
    if (config->n_roles == 0) {
        return FAIL_USAGE(error, "the job has no tasks; use --serve NAME=N");
    }
    for (size_t i = 0; i < config->n_roles; i++) {
        shoal_role_config *role = config->roles[i];
        uint32_t default_restarts = role->serve || config->elastic ? DEFAULT_RESTARTS : 0;
        role->restarts =
            settings->restarts != RESTARTS_UNSET ? settings->restarts : default_restarts;
    }
    return SHOAL_OK;
}

static shoal_code add_spares(shoal_job_settings *settings, shoal_error *error)
{
    if (settings->spare_count == 0) {
        return SHOAL_OK;
    }
    if (!settings->config.elastic) {
        return FAIL_USAGE(error, "--spares needs an elastic job: give -n a range, such as 2:4, or "
                                 "4:4 for a constant size");
    }
    shoal_job_config_find_role(&settings->config, "worker")->spare_count = settings->spare_count;
    return SHOAL_OK;
}

static bool uses_tensorflow_engine(const shoal_string_list *serve_arguments)
{
    bool is_selected = false;
    for (size_t i = 0; i < serve_arguments->count; i++) {
        if (shoal_starts_with(serve_arguments->items[i], "--engine=")) {
            is_selected = strcmp(serve_arguments->items[i], "--engine=tensorflow") == 0;
        }
    }
    return is_selected;
}

static shoal_code add_replicas(shoal_job_settings *settings, shoal_error *error)
{
    shoal_role_config *ps = shoal_job_config_find_role(&settings->config, "ps");
    uint32_t server_count = ps != nullptr && ps->serve ? ps->count : 0;
    bool is_native = !uses_tensorflow_engine(&settings->serve_arguments);
    uint32_t count = settings->replica_count;
    if (count > 1 && count > server_count) {
        return FAIL_USAGE(
            error,
            "--replicas %u needs at least %u ps tasks started with --serve, and the job has %u",
            count, count, server_count);
    }
    if (count > 1 && !is_native) {
        return FAIL_USAGE(error, "--replicas %u needs the native engine, not --engine tensorflow",
                          count);
    }
    if (server_count > 1 && is_native) {
        ps->replica_count = count != 0 ? count : DEFAULT_REPLICAS;
    }
    return SHOAL_OK;
}

static shoal_code parse_memory(const char *text, void *field, shoal_error *error)
{
    SHOAL_TRY(shoal_option_parse_size(text, field, error));
    return *(uint64_t *)field >= SHOAL_MIB
               ? SHOAL_OK
               : FAIL_USAGE(error, "'%s' is less than 1M; give a unit, as in 512M or 2G", text);
}

typedef struct resource_option {
    const char *option;
    const shoal_string_list *requests;
    shoal_option_parser *parse;
    size_t offset; /* Of the field in shoal_role_config. */
} resource_option;

/* Parses "[ROLE=]AMOUNT" into the named role, or into all roles if none is named. */
static shoal_code apply_request(shoal_job_config *config, const resource_option *resource,
                                const char *text, shoal_error *error)
{
    const char *equals = strchr(text, '=');
    size_t length = equals != nullptr ? (size_t)(equals - text) : 0;
    bool matched = false;
    for (size_t i = 0; i < config->n_roles; i++) {
        const char *name = config->roles[i]->name;
        if (equals == nullptr || (strlen(name) == length && strncmp(name, text, length) == 0)) {
            matched = true;
            SHOAL_TRY(resource->parse(equals != nullptr ? equals + 1 : text,
                                      (char *)config->roles[i] + resource->offset, error));
        }
    }
    return matched ? SHOAL_OK : FAIL_USAGE(error, "the job has no role '%.*s'", (int)length, text);
}

/* Applies the general amounts first, so that per-role amounts override them regardless of their
 * order on the command line. */
static shoal_code apply_requests(shoal_job_config *config, const resource_option *resource,
                                 shoal_error *error)
{
    for (int names_role = 0; names_role <= 1; names_role++) {
        for (size_t i = 0; i < resource->requests->count; i++) {
            const char *text = resource->requests->items[i];
            if ((strchr(text, '=') != nullptr) == names_role &&
                apply_request(config, resource, text, error) != SHOAL_OK) {
                shoal_error_prefix(error, "%s", resource->option);
                return SHOAL_INVALID_ARGUMENT;
            }
        }
    }
    return SHOAL_OK;
}

static shoal_code add_resources(shoal_job_settings *settings, shoal_error *error)
{
    const resource_option resources[] = {
        {"--memory", &settings->memory, parse_memory, offsetof(shoal_role_config, memory_bytes)},
        {"--cpus", &settings->cpus, shoal_option_parse_count, offsetof(shoal_role_config, cpus)},
        {"--gpus", &settings->gpus, shoal_option_parse_count, offsetof(shoal_role_config, gpus)},
    };
    for (size_t i = 0; i < settings->config.n_roles; i++) {
        settings->config.roles[i]->memory_bytes = settings->backend->default_memory_bytes;
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(resources); i++) {
        SHOAL_TRY(apply_requests(&settings->config, &resources[i], error));
    }
    return SHOAL_OK;
}

/* Returns the default job name: a script or jar among the arguments, which is more informative than
 * its interpreter, or else the program. */
static const char *get_default_name(const shoal_job_config *config)
{
    for (size_t i = 1; i < config->n_program; i++) {
        const char *extension = strrchr(config->program[i], '.');
        if (extension != nullptr && (!strcmp(extension, ".py") || !strcmp(extension, ".jar"))) {
            return basename(config->program[i]);
        }
    }
    return config->n_program > 0 ? basename(config->program[0]) : "servers";
}

static shoal_code set_name(shoal_job_settings *settings, shoal_error *error)
{
    shoal_job_config *config = &settings->config;
    if (config->name[0] == '\0') {
        snprintf(settings->name, sizeof settings->name, "%s", get_default_name(config));
        for (char *c = settings->name; *c != '\0'; c++) {
            *c = isprint((unsigned char)*c) ? *c : '_';
        }
        config->name = settings->name;
        return SHOAL_OK;
    }

    json_t *text = json_string(config->name);
    bool is_valid = text != nullptr && strlen(config->name) <= SHOAL_JOB_NAME_BYTES_MAX;
    json_decref(text);
    for (const char *c = config->name; *c != '\0'; c++) {
        is_valid &= !iscntrl((unsigned char)*c);
    }
    return is_valid ? SHOAL_OK
                    : FAIL_USAGE(error, "--name must be one line of UTF-8, of at most %d bytes",
                                 SHOAL_JOB_NAME_BYTES_MAX);
}

static shoal_code select_backend(shoal_job_settings *settings, shoal_error *error)
{
    shoal_job_config *config = &settings->config;
    if (strcmp(config->backend, "local") == 0 && config->listen[0] != '\0') {
        config->backend = "hosts";
    } else if (config->local_slots > 0 || settings->secret_file != nullptr) {
        return FAIL_USAGE(error,
                          "--here and --secret-file are for a job with --listen and no --on");
    }
    if (config->local_slots > SHOAL_TASKS_MAX) {
        return FAIL_USAGE(error, "--here must be at most %d slots", SHOAL_TASKS_MAX);
    }
    settings->backend = shoal_backend_find(config->backend);
    return settings->backend != nullptr
               ? SHOAL_OK
               : FAIL_USAGE(error, "unknown backend '%s'", config->backend);
}

/* A cluster manager may run the servers under an account of its own. The submitting user is then
 * not their owner, and needs to be allowed by name. */
static shoal_code allow_submitting_user(shoal_job_settings *settings, shoal_error *error)
{
    char name[SHOAL_USER_NAME_BYTES];
    if (shoal_user_get_name(geteuid(), name)) {
        shoal_string_list_add_format(&settings->serve_arguments, "--allow-user=%s", name);
    }
    return shoal_string_list_check(&settings->serve_arguments, error);
}

static void borrow_items(const shoal_string_list *list, char ***items, size_t *count)
{
    *items = list->items;
    *count = list->count;
}

shoal_code shoal_job_settings_build_config(shoal_job_settings *settings, char **program,
                                           size_t count, shoal_error *error)
{
    shoal_job_config *config = &settings->config;
    config->program = program;
    config->n_program = count;
    SHOAL_TRY(add_roles(settings, error));
    SHOAL_TRY(add_spares(settings, error));
    SHOAL_TRY(add_replicas(settings, error));
    SHOAL_TRY(set_name(settings, error));
    SHOAL_TRY(select_backend(settings, error));
    if (config->image[0] != '\0' && !settings->backend->uses_image) {
        return FAIL_USAGE(error, "--image is for a job with --on kubernetes");
    }
    if (settings->backend->ends_with_driver) {
        config->driver_timeout_ms = 0;
    }
    SHOAL_TRY(add_resources(settings, error));
    if (settings->backend->submit != nullptr) {
        SHOAL_TRY(allow_submitting_user(settings, error));
    }
    if (config->log_bytes_max < SHOAL_LOG_BYTES_MIN) {
        return FAIL_USAGE(error, "--log-limit must be at least %zuK",
                          SHOAL_LOG_BYTES_MIN / SHOAL_KIB);
    }
    /* Local tasks inherit the current directory, and tasks under a remote driver use their
     * container's. */
    bool forwards_directory = strcmp(config->backend, "local") != 0 && !settings->backend->submit;
    if (forwards_directory &&
        getcwd(settings->working_directory, sizeof settings->working_directory) == nullptr) {
        return shoal_fail_errno(error, errno, "cannot get the current directory");
    }

    borrow_items(&settings->environment, &config->environment, &config->n_environment);
    borrow_items(&settings->serve_arguments, &config->serve_arguments, &config->n_serve_arguments);
    borrow_items(&settings->files, &config->files, &config->n_files);
    borrow_items(&settings->archives, &config->archives, &config->n_archives);
    borrow_items(&settings->submit_options, &config->submit_options, &config->n_submit_options);

    shoal_job_spec spec = shoal_job_config_to_spec(config, settings->backend->slot_supply);
    SHOAL_TRY(shoal_job_spec_check(&spec, error));
    SHOAL_TRY(shoal_staging_check(config, error));
    return settings->backend->check != nullptr ? settings->backend->check(config, error) : SHOAL_OK;
}
