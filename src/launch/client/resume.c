#include "launch/client/resume.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launch/backends/registry.h"
#include "launch/job/record_directory.h"
#include "launch/job/staging.h"

/* A live driver updates its files more often than this. */
constexpr uint64_t ACTIVITY_GAP_MS_MAX = 2000;

bool shoal_resume_is_supported(const shoal_job_record *job)
{
    char path[PATH_MAX];
    return access(shoal_job_record_get_path(job, SHOAL_CONFIG_FILE, path), F_OK) == 0;
}

bool shoal_resume_infer_state(const shoal_job_record *job, json_t *status, bool is_dead)
{
    shoal_job_config *config;
    if (shoal_record_directory_load_config(job, &config, nullptr) != SHOAL_OK) {
        return false;
    }
    uint64_t timeout_ms = config->driver_timeout_ms;
    shoal_job_config_free(config);
    uint64_t active_ms = shoal_max((uint64_t)shoal_status_get_number(status, "updated_ms"),
                                   shoal_record_directory_get_used_ms(job));
    uint64_t missing_ms = shoal_saturating_subtract(shoal_wall_ms(), active_ms);
    if (!is_dead && missing_ms < ACTIVITY_GAP_MS_MAX) {
        return false;
    }
    if (missing_ms >= timeout_ms + ACTIVITY_GAP_MS_MAX) {
        if (is_dead) {
            shoal_status_set_state(status, "lost",
                                   "the launcher died before the job had ended, and no driver took "
                                   "over within --driver-timeout");
        }
        return is_dead;
    }
    char advice[64];
    snprintf(advice, sizeof advice, "; 'shoal resume %s' starts a new one", job->id);
    shoal_status_set_driverless(status, shoal_saturating_subtract(timeout_ms, missing_ms), advice);
    return true;
}

/* Tasks on the job's host could not reach a driver on this one. */
static shoal_code check_host(const shoal_job_record *job, const char *host, shoal_error *error)
{
    shoal_address address;
    if (strcmp(host, job->host) != 0 &&
        shoal_address_parse(job->driver_address, &address, nullptr) == SHOAL_OK &&
        shoal_address_is_loopback(&address)) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "it uses loopback addresses, so its driver must run on %s", job->host);
    }
    return SHOAL_OK;
}

static shoal_code take_over(shoal_job_record *job, const shoal_job_config *config,
                            shoal_launcher_options options, int *exit_status, shoal_error *error)
{
    const shoal_backend *backend = shoal_backend_find(config->backend);
    if (backend == nullptr || backend->open == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "its backend '%s' cannot run a driver here", config->backend);
    }
    if (job->secret[0] == '\0') {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "cannot read %s/" SHOAL_SECRET_FILE,
                          job->directory);
    }
    char host[sizeof job->host] = "";
    gethostname(host, sizeof host - 1);
    SHOAL_TRY(check_host(job, host, error));
    SHOAL_TRY(shoal_record_directory_check(job, error));
    shoal_directory_store store;
    SHOAL_TRY(shoal_record_directory_open_store(job, config, &store, error));

    memcpy(job->host, host, sizeof host);
    options.store = &store.base;
    *exit_status = shoal_launcher_run(config, job, backend, &options);
    shoal_record_directory_retire(job, &store.base);
    shoal_directory_store_close(&store);
    shoal_staging_remove(job);
    return SHOAL_OK;
}

shoal_code shoal_resume_run(shoal_job_record *job, const char *listen,
                            const shoal_launcher_options *options, int *exit_status,
                            shoal_error *error)
{
    shoal_job_config *saved;
    SHOAL_TRY(shoal_record_directory_load_config(job, &saved, error));
    shoal_job_config config = *saved;
    config.detach = options->ready_fd >= 0;
    if (listen[0] != '\0') {
        config.listen = (char *)listen;
    }
    shoal_launcher_options adjusted = *options;
    adjusted.may_move = listen[0] == '\0';
    shoal_code code = take_over(job, &config, adjusted, exit_status, error);
    shoal_job_config_free(saved);
    return code;
}
