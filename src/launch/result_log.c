#include "launch/result_log.h"

#include <string.h>

#include "launch/launcher.h"

constexpr int TAIL_LINES = 20;

/* Logs the last TAIL_LINES lines of a failed task's stderr. */
static void log_stderr_tail(shoal_launch_context *launch, const char *tail)
{
    const char *start = tail + strlen(tail);
    for (int line_count = 0; start > tail && line_count < TAIL_LINES;
         line_count += start[0] == '\n') {
        start--;
    }
    start += strspn(start, "\n");
    if (*start != '\0') {
        shoal_launcher_log(launch, SHOAL_LOG_INFO, "the end of its stderr:");
    }
    while (*start != '\0') {
        int length = (int)strcspn(start, "\n");
        shoal_launcher_log(launch, SHOAL_LOG_INFO, "  | %.*s", length, start);
        start += length + (start[length] == '\n');
    }
}

/* Logs the last and first task failures. If the job's error message already describes one of them,
 * only its stderr is logged, and before the other. */
static void log_failures(shoal_launch_context *launch, const shoal_job_result *result)
{
    const shoal_failure *failures[] = {&result->final_failure, &result->first_failure};
    for (size_t i = 0; i < SHOAL_COUNT_OF(failures); i++) {
        if (failures[i]->exit_status != 0 &&
            strstr(result->error.message, failures[i]->summary) != nullptr) {
            log_stderr_tail(launch, failures[i]->stderr_tail);
            failures[i] = nullptr;
        }
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(failures); i++) {
        if (failures[i] != nullptr && failures[i]->exit_status != 0) {
            shoal_launcher_log(launch, SHOAL_LOG_INFO, "the %s failure: %s",
                               i == 0 ? "last" : "first", failures[i]->summary);
            log_stderr_tail(launch, failures[i]->stderr_tail);
        }
    }
}

void shoal_launcher_log_result(shoal_launch_context *launch, const shoal_job_result *result)
{
    const shoal_job_record *job = launch->job;
    if (result->error.code == SHOAL_CANCELLED) {
        shoal_launcher_log(launch, SHOAL_LOG_INFO, "job %s: %s", job->id, result->error.message);
    } else if (result->error.code != SHOAL_OK) {
        shoal_launcher_log(launch, SHOAL_LOG_ERROR, "job %s failed: %s", job->id,
                           result->error.message);
        log_failures(launch, result);
    }
}
