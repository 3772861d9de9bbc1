#include "group/control/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "rpc/tls/policy.h"

/* Returns `requested` or, if that is nullptr, the environment variable `name`. An empty string
 * yields nullptr. */
static const char *get_option_or_env(const char *requested, const char *name)
{
    const char *text = requested != nullptr ? requested : getenv(name);
    return text != nullptr && text[0] != '\0' ? text : nullptr;
}

/* Leaves `*value` unchanged if the variable `name` is not set. */
static shoal_code read_env_number(const char *name, uint32_t *value, shoal_error *error)
{
    const char *text = get_option_or_env(nullptr, name);
    if (text == nullptr) {
        return SHOAL_OK;
    }
    char *end;
    unsigned long long number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end != '\0' || number > UINT32_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%s is \"%s\", which is not an unsigned 32-bit integer", name, text);
    }
    *value = (uint32_t)number;
    return SHOAL_OK;
}

static shoal_code read_identity(shoal_group_options *options, shoal_error *error)
{
    if (options->role != nullptr) {
        return SHOAL_OK;
    }
    options->role = get_option_or_env(nullptr, "SHOAL_ROLE");
    if (options->role == nullptr) {
        options->role = "worker";
    }
    if (options->task_index == 0) {
        SHOAL_TRY(read_env_number("RANK", &options->task_index, error));
        SHOAL_TRY(read_env_number("SHOAL_TASK_INDEX", &options->task_index, error));
    }
    return options->attempt == 0 ? read_env_number("SHOAL_ATTEMPT", &options->attempt, error)
                                 : SHOAL_OK;
}

/* Fails under another launcher, where each task would otherwise silently train on its own. */
static shoal_code check_standalone(shoal_error *error)
{
    uint32_t world_size = 1;
    SHOAL_TRY(read_env_number("WORLD_SIZE", &world_size, error));
    if (world_size > 1) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "WORLD_SIZE is %u, but there is no driver: start the program with "
                          "`shoal run`, or pass a driver's address and secret",
                          world_size);
    }
    return SHOAL_OK;
}

shoal_code shoal_settings_read(const shoal_group_options *requested, shoal_settings *out,
                               shoal_error *error)
{
    shoal_group_options options = requested != nullptr ? *requested : (shoal_group_options){};
    options.driver = get_option_or_env(options.driver, "SHOAL_DRIVER");
    options.secret = get_option_or_env(options.secret, "SHOAL_SECRET");
    options.interface = get_option_or_env(options.interface, "SHOAL_INTERFACE");
    options.transport = get_option_or_env(options.transport, "SHOAL_TRANSPORT");

    bool tcp = options.transport != nullptr && strcasecmp(options.transport, "tcp") == 0;
    if (options.transport != nullptr && !tcp && strcasecmp(options.transport, "auto") != 0) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "the transport (SHOAL_TRANSPORT) is \"%s\", and must be \"auto\" or \"tcp\"",
            options.transport);
    }
    if (options.driver != nullptr && options.secret == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "joining the driver at %s requires the job's secret (SHOAL_SECRET)",
                          options.driver);
    }
    SHOAL_TRY(shoal_encryption_check_environment(error));
    SHOAL_TRY(options.driver != nullptr ? read_identity(&options, error) : check_standalone(error));
    *out = (shoal_settings){options, !tcp};
    return SHOAL_OK;
}
