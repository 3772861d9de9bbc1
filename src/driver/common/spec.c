#include "driver/common/spec.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/limits.h"

/* Role names appear in file names and in TF_CONFIG. */
static const char ROLE_NAME_CHARACTERS[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

bool shoal_role_is_in_group(const shoal_role_spec *role)
{
    return !role->serve && (strcmp(role->name, "chief") == 0 || strcmp(role->name, "worker") == 0);
}

static shoal_code check_role(const shoal_job_spec *spec, uint32_t index, shoal_error *error)
{
    const shoal_role_spec *role = &spec->roles[index];
    if (role->name[0] == '\0' || role->name[strspn(role->name, ROLE_NAME_CHARACTERS)] != '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the role name \"%s\" must consist of letters, digits, _ and -",
                          role->name);
    }
    for (uint32_t i = 0; i < index; i++) {
        if (strcmp(spec->roles[i].name, role->name) == 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the role %s is specified twice",
                              role->name);
        }
    }
    if (role->min_count == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the role %s needs at least one task",
                          role->name);
    }
    if (role->min_count > role->count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the role %s has a minimum of %u, above its maximum of %u", role->name,
                          role->min_count, role->count);
    }
    bool may_vary = spec->elastic && !role->serve && strcmp(role->name, "worker") == 0;
    if (role->min_count < role->count && !may_vary) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the role %s cannot vary in size: only workers that run the program can",
                          role->name);
    }
    if (role->spare_count > 0 && !may_vary) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the role %s cannot have spares: only the workers of an elastic job can",
                          role->name);
    }
    return SHOAL_OK;
}

shoal_code shoal_job_spec_check(const shoal_job_spec *spec, shoal_error *error)
{
    if (spec->role_count == 0 || spec->role_count > SHOAL_ROLES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a job must have 1 to %u roles, not %u",
                          SHOAL_ROLES_MAX, spec->role_count);
    }
    size_t task_count = 0;
    size_t member_count = 0;
    for (uint32_t i = 0; i < spec->role_count; i++) {
        SHOAL_TRY(check_role(spec, i, error));
        task_count += (size_t)spec->roles[i].count + spec->roles[i].spare_count;
        member_count += shoal_role_is_in_group(&spec->roles[i]) ? spec->roles[i].count : 0;
    }
    if (member_count > SHOAL_MEMBERS_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%zu members exceed the limit of %d",
                          member_count, SHOAL_MEMBERS_MAX);
    }
    if (task_count > SHOAL_TASKS_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%zu tasks exceed the limit of %u",
                          task_count, SHOAL_TASKS_MAX);
    }
    if (spec->heartbeat_timeout_ms == 0 || spec->timeout_ms == 0 || spec->start_timeout_ms == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the heartbeat, call and start timeouts must be greater than zero");
    }
    uint64_t longest_ms = shoal_max(shoal_max(spec->heartbeat_timeout_ms, spec->timeout_ms),
                                    shoal_max(spec->start_timeout_ms, spec->grace_ms));
    longest_ms = shoal_max(longest_ms, spec->driver_timeout_ms);
    if (longest_ms > SHOAL_TIMEOUT_MS_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a timeout of %" PRIu64 " ms exceeds the limit of 100 years", longest_ms);
    }
    return SHOAL_OK;
}
