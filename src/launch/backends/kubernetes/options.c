#include "launch/backends/kubernetes/options.h"

#include <string.h>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

static const char *const VALUE_OPTIONS[] = {"namespace", "context", "pod-template",
                                            "driver-service-account"};

/* Returns the value in `option` if that is "NAME=VALUE" or "NAME", and otherwise nullptr. */
static const char *match_option(const char *option, const char *name)
{
    option = shoal_skip_prefix(option, "--");
    if (!shoal_starts_with(option, name)) {
        return nullptr;
    }
    const char *rest = option + strlen(name);
    return rest[0] == '\0' ? rest : (rest[0] == '=' ? rest + 1 : nullptr);
}

const char *shoal_kubernetes_get_option(const shoal_job_config *config, const char *name)
{
    const char *value = nullptr;
    for (size_t i = config->n_submit_options; i > 0 && value == nullptr; i--) {
        value = match_option(config->submit_options[i - 1], name);
    }
    return value;
}

static bool is_valid_option(const char *option)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(VALUE_OPTIONS); i++) {
        const char *value = match_option(option, VALUE_OPTIONS[i]);
        if (value != nullptr) {
            return value[0] != '\0';
        }
    }
    return strcmp(shoal_skip_prefix(option, "--"), "dry-run") == 0;
}

static bool is_valid_image(const char *image)
{
    return image[strspn(image, SHOAL_LETTERS "0123456789._-/:@+[]")] == '\0';
}

/* Checks the option `name`, whose value is the name of a Kubernetes object. */
static shoal_code check_object_name(const shoal_job_config *config, const char *name,
                                    shoal_error *error)
{
    const char *value = shoal_kubernetes_get_option(config, name);
    if (value != nullptr &&
        value[strspn(value, "abcdefghijklmnopqrstuvwxyz0123456789-.")] != '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--submit-option %s='%s' may contain only a-z, 0-9, '-' and '.'", name,
                          value);
    }
    return SHOAL_OK;
}

shoal_code shoal_kubernetes_check_config(const shoal_job_config *config, shoal_error *error)
{
    if (config->image[0] == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--on kubernetes needs --image, an image with Shoal and the program");
    }
    if (!is_valid_image(config->image)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "--image '%s' is not the name of an image",
                          config->image);
    }
    if (config->listen[0] != '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--listen does not apply to --on kubernetes, whose driver is a pod");
    }
    for (size_t i = 0; i < config->n_submit_options; i++) {
        if (!is_valid_option(config->submit_options[i])) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "invalid --submit-option '%s'; Kubernetes takes namespace=NAME, "
                              "context=NAME, pod-template=FILE, driver-service-account=NAME and "
                              "dry-run",
                              config->submit_options[i]);
        }
    }
    SHOAL_TRY(check_object_name(config, "namespace", error));
    SHOAL_TRY(check_object_name(config, "driver-service-account", error));
    if (config->queue[0] != '\0') {
        shoal_log(SHOAL_LOG_WARNING, "--queue has no effect on Kubernetes; --submit-option "
                                     "namespace=NAME selects a namespace");
    }
    return SHOAL_OK;
}
