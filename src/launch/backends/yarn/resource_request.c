#include "launch/backends/yarn/resource_request.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "driver/job/restart.h"

constexpr size_t PRIORITY_DIGITS_MAX = 9;

static const struct {
    const char *name;
    bool has_value;
} options[] = {
    {"node-label", true},   {"priority", true},       {"tags", true},
    {"file-systems", true}, {"cluster-grows", false},
};

size_t shoal_yarn_get_memory_mib(const shoal_role_config *role)
{
    return shoal_divide_up(role->memory_bytes, SHOAL_MIB);
}

const char *shoal_yarn_format_request(const shoal_role_config *role, uint32_t count,
                                      char text[SHOAL_YARN_REQUEST_BYTES])
{
    snprintf(text, SHOAL_YARN_REQUEST_BYTES, "%s,%u,%zu,%zu,%u", role->name, count,
             shoal_yarn_get_memory_mib(role), shoal_max(role->cpus, 1), role->gpus);
    return text;
}

/* Returns the value in `option` if it has the form "NAME=VALUE" or "NAME", and otherwise nullptr.
 * Leading dashes, as in Slurm's options, are ignored. */
static const char *match_option(const char *option, const char *name)
{
    option += strspn(option, "-");
    size_t length = strcspn(option, "=");
    if (length != strlen(name) || strncmp(option, name, length) != 0) {
        return nullptr;
    }
    return option + length + (option[length] == '=');
}

const char *shoal_yarn_get_option(const shoal_job_config *config, const char *name)
{
    const char *value = nullptr;
    for (size_t i = config->n_submit_options; i > 0 && value == nullptr; i--) {
        value = match_option(config->submit_options[i - 1], name);
    }
    return value;
}

static bool is_valid_option(const char *option)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(options); i++) {
        const char *value = match_option(option, options[i].name);
        if (value != nullptr) {
            return (value[0] != '\0') == options[i].has_value;
        }
    }
    return false;
}

shoal_code shoal_yarn_check_options(const shoal_job_config *config, shoal_error *error)
{
    for (size_t i = 0; i < config->n_submit_options; i++) {
        if (!is_valid_option(config->submit_options[i])) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "--submit-option: YARN takes node-label=LABEL, priority=N, tags=A,B, "
                              "file-systems=URI,URI and cluster-grows, not '%s'",
                              config->submit_options[i]);
        }
    }
    const char *priority = shoal_yarn_get_option(config, "priority");
    if (priority != nullptr && (priority[strspn(priority, "0123456789")] != '\0' ||
                                strlen(priority) > PRIORITY_DIGITS_MAX)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--submit-option: '%s' is not a priority like 5", priority);
    }
    return SHOAL_OK;
}

void shoal_yarn_add_submit_arguments(const shoal_job_config *config, shoal_string_list *arguments)
{
    shoal_string_list_add_format(arguments, "name=%s", config->name);
    shoal_string_list_add_format(arguments, "start-timeout-ms=%" PRIu64, config->start_timeout_ms);
    shoal_string_list_add_format(arguments, "failure-reset-ms=%" PRIu64, SHOAL_RESTART_RESET_MS);
    if (config->queue[0] != '\0') {
        shoal_string_list_add_format(arguments, "queue=%s", config->queue);
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(options); i++) {
        const char *value = shoal_yarn_get_option(config, options[i].name);
        if (value != nullptr) {
            shoal_string_list_add_format(arguments, "%s=%s", options[i].name, value);
        }
    }
    for (size_t i = 0; i < config->n_roles; i++) {
        char request[SHOAL_YARN_REQUEST_BYTES];
        shoal_yarn_format_request(config->roles[i], config->roles[i]->min_count, request);
        shoal_string_list_add_format(arguments, "request=%s", request);
    }
}
