/* `shoal run` with a backend whose driver uses a different job directory from the owner's, as on
 * YARN:
 *
 *     launch_remote_driver REMOTE_DIRECTORY [OPTIONS] -- PROGRAM [ARG...] */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/job_options.h"
#include "launch/client/attach.h"
#include "launch/launcher.h"

static shoal_code open_remote(shoal_launch_context *launch, void **, shoal_error *error)
{
    return shoal_launcher_start_agent(launch, shoal_job_config_count_tasks(launch->config), error);
}

static shoal_code submit_job(const shoal_job_config *config, const char *remote_directory,
                             shoal_job_record *job, shoal_error *error)
{
    static const shoal_backend backend = {.slot_supply = SHOAL_SLOTS_STATIC,
                                          .default_listen_address = "127.0.0.1:0",
                                          .serves_logs = true,
                                          .open = open_remote};
    shoal_job_record remote = *job;
    snprintf(remote.directory, sizeof remote.directory, "%s", remote_directory);
    int ready[2];
    if (pipe2(ready, O_CLOEXEC) != 0) {
        abort();
    }
    if (fork() == 0) {
        setsid();
        exit(shoal_launcher_run(config, &remote, &backend,
                                &(shoal_launcher_options){.ready_fd = ready[1]}));
    }
    close(ready[1]);
    if (read(ready[0], &(char){}, 1) != 1) {
        abort();
    }
    SHOAL_TRY(shoal_job_record_load(remote_directory, &remote, error));
    memcpy(job->driver_address, remote.driver_address, sizeof job->driver_address);
    memcpy(job->log_service_address, remote.log_service_address, sizeof job->log_service_address);
    return shoal_job_record_save(job, error);
}

int main(int, char **argv)
{
    extern const shoal_command shoal_run_command;
    shoal_job_settings settings;
    shoal_job_settings_init(&settings);
    size_t count = shoal_command_parse(&shoal_run_command, argv + 2, &settings);

    shoal_job_record job;
    shoal_job_record_init(&job, "remote", "remote");
    settings.config.id = job.id;
    shoal_error error;
    if (shoal_job_settings_build_config(&settings, argv + 2, count, &error) != SHOAL_OK ||
        shoal_job_record_create(&job, nullptr, &error) != SHOAL_OK ||
        submit_job(&settings.config, argv[1], &job, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    int status = shoal_attach(&settings.config, &job);
    shoal_job_settings_free(&settings);
    return status;
}
