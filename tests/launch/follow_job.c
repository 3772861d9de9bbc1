/* Follows a running job, as the process that submitted it to a remote driver does:
 *
 *     launch_follow_job JOB_DIRECTORY */
#include "cli/command.h"
#include "launch/client/attach.h"

int main(int, char **argv)
{
    shoal_job_record job;
    shoal_error error;
    if (shoal_job_record_load(argv[1], &job, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    shoal_job_config config = SHOAL__JOB_CONFIG__INIT;
    config.detach = true;
    return shoal_attach(&config, &job);
}
