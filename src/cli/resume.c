/* shoal resume. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/detach.h"
#include "cli/option_parsers.h"
#include "launch/client/control_client.h"
#include "launch/client/resume.h"

typedef struct resume_settings {
    bool detach;
    char listen[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_job_record job;
} resume_settings;

static int report_failure(const shoal_job_record *job, shoal_error *error)
{
    shoal_error_prefix(error, "cannot resume job %s", job->id);
    return shoal_command_report_error(error);
}

static int run_launcher(void *context, int ready_fd)
{
    resume_settings *settings = context;
    int exit_status;
    shoal_error error;
    return shoal_resume_run(&settings->job, settings->listen,
                            &(shoal_launcher_options){.ready_fd = ready_fd}, &exit_status,
                            &error) == SHOAL_OK
               ? exit_status
               : report_failure(&settings->job, &error);
}

static int run_resume(const shoal_command *command, char **arguments)
{
    resume_settings settings = {};
    shoal_command_parse(command, arguments, &settings);
    signal(SIGXFSZ, SIG_IGN); /* A write past RLIMIT_FSIZE then fails as on a full disk. */
    if (settings.detach) {
        closefrom(STDERR_FILENO + 1); /* The job must not keep its caller's pipes open. */
    }
    shoal_error error;
    if (shoal_control_find_job(arguments[0], &settings.job, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    if (shoal_control_prepare_takeover(&settings.job, &error) != SHOAL_OK) {
        return report_failure(&settings.job, &error);
    }
    if (!settings.detach) {
        return run_launcher(&settings, -1);
    }
    bool is_ready;
    if (shoal_detach_launcher(run_launcher, &settings, &is_ready, &error) != SHOAL_OK) {
        return report_failure(&settings.job, &error);
    }
    if (is_ready) {
        printf("%s\n", settings.job.id);
    }
    return is_ready ? 0 : SHOAL_EXIT_FAILURE;
}

const shoal_command shoal_resume_command = {
    .name = "resume",
    .operands = "JOB",
    .operands_min = 1,
    .operands_max = 1,
    .summary = "Start a new driver for a job that lost its own",
    .description =
        "Takes over a job with --listen or on Slurm whose 'shoal run' has died or is "
        "frozen, within the job's --driver-timeout. Its tasks keep running. Then shows "
        "their output and exits as 'shoal run' does. On YARN and Kubernetes a new driver "
        "starts by itself.",
    .options =
        (const shoal_option[]){
            {"--detach", nullptr, shoal_option_parse_flag, offsetof(resume_settings, detach),
             "Print the job's id and return, leaving the job to run.", nullptr},
            {"--listen", "ADDRESS", shoal_option_parse_listen, offsetof(resume_settings, listen),
             "Listen on HOST, HOST:PORT or PORT; by default where the last driver did, if "
             "possible.",
             nullptr},
            {},
        },
    .examples = (const shoal_example[]){{"By name", "shoal resume train.py"}, {}},
    .run = run_resume,
};
