/* shoal scale, shoal stop and shoal prune. */
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/option_parsers.h"
#include "launch/client/control_client.h"
#include "launch/job/staging.h"

constexpr uint64_t PRUNE_AGE_DEFAULT_MS = UINT64_C(7) * 24 * 3600 * 1000;

static int run_scale(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    shoal_error error;
    uint32_t size;
    if (shoal_option_parse_count(arguments[1], &size, &error) != SHOAL_OK) {
        return shoal_command_report_usage_error(command, "%s", error.message);
    }
    shoal_job_record job;
    if (shoal_control_find_job(arguments[0], &job, &error) != SHOAL_OK ||
        shoal_control_scale(&job, size, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    shoal_log(SHOAL_LOG_INFO, "job %s is scaling to %u worker%s", job.id, size,
              size == 1 ? "" : "s");
    return 0;
}

static int run_stop(const shoal_command *command, char **arguments)
{
    size_t count = shoal_command_parse(command, arguments, nullptr);
    int status = 0;
    for (size_t i = 0; i < count; i++) {
        shoal_job_record job;
        shoal_error error;
        if (shoal_control_find_job(arguments[i], &job, &error) != SHOAL_OK ||
            shoal_control_stop(&job, &error) != SHOAL_OK) {
            status = shoal_command_report_error(&error);
        } else {
            shoal_log(SHOAL_LOG_INFO, "job %s has ended", job.id);
        }
    }
    return status;
}

typedef struct prune_settings {
    uint64_t age_ms;
    bool dry_run;
} prune_settings;

static shoal_code prune_job(void *context, shoal_job_record *job, shoal_error *error)
{
    const prune_settings *settings = context;
    json_t *status = nullptr;
    /* On failure `status` stays nullptr, so the job does not count as ended and is kept. */
    (void)shoal_control_get_status(job, &status, nullptr);
    double age_ms = (double)shoal_wall_ms() - shoal_status_get_number(status, "updated_ms");
    bool is_old = shoal_status_has_ended(status) && age_ms >= (double)settings->age_ms;
    json_decref(status);
    if (is_old && !settings->dry_run) {
        shoal_staging_remove(job); /* Left behind if the launcher was killed. */
        shoal_control_release(job);
        SHOAL_TRY(shoal_job_record_remove(job, error));
    }
    if (is_old) {
        printf("%s  %s\n", job->id, job->name);
    }
    return SHOAL_OK;
}

static int run_prune(const shoal_command *command, char **arguments)
{
    prune_settings settings = {.age_ms = PRUNE_AGE_DEFAULT_MS};
    shoal_command_parse(command, arguments, &settings);
    shoal_error error;
    return shoal_job_record_for_each(prune_job, &settings, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

const shoal_command shoal_scale_command = {
    .name = "scale",
    .operands = "JOB N",
    .operands_min = 2,
    .operands_max = 2,
    .summary = "Grow or shrink an elastic job",
    .description = "Sets the number of an elastic job's workers, within its MIN:MAX. Members enter "
                   "and leave at the group's next sync, so no step is lost.",
    .examples = (const shoal_example[]){{"Down to three workers", "shoal scale train.py 3"}, {}},
    .run = run_scale,
};

const shoal_command shoal_stop_command = {
    .name = "stop",
    .operands = "JOB...",
    .operands_min = 1,
    .operands_max = SIZE_MAX,
    .summary = "Stop a job",
    .description = "Sends SIGTERM to a job's tasks, and SIGKILL after its grace period. Returns "
                   "when they have all exited. Succeeds if the job has already ended.",
    .examples = (const shoal_example[]){{"By name", "shoal stop lab"}, {}},
    .run = run_stop,
};

const shoal_command shoal_prune_command = {
    .name = "prune",
    .summary = "Remove the files of old jobs",
    .description = "Removes the logs, events and report of jobs that have ended, and prints their "
                   "ids. Files that Shoal did not write are kept.",
    .options =
        (const shoal_option[]){
            {"--older-than", "TIME", shoal_option_parse_duration, offsetof(prune_settings, age_ms),
             "Only jobs that ended at least this long ago; 7d by default.", nullptr},
            {"--dry-run", nullptr, shoal_option_parse_flag, offsetof(prune_settings, dry_run),
             "Print the jobs, and remove nothing.", nullptr},
            {},
        },
    .examples = (const shoal_example[]){{"All that have ended", "shoal prune --older-than 0"}, {}},
    .run = run_prune,
};
