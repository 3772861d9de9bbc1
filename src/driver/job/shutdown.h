/* The stopping phase: from the moment that the job's result is decided until its last task exits.
 */
#ifndef SHOAL_DRIVER_JOB_SHUTDOWN_H
#define SHOAL_DRIVER_JOB_SHUTDOWN_H

#include "driver/job/job_state.h"

/* Each sets the job's result and enters SHOAL_PHASE_STOPPING, unless the result is already set.
 * shoal_shutdown_fail_with_latest reports `latest_failure`, with SHOAL_ABORTED. */
void shoal_shutdown_succeed(shoal_job *job);
void shoal_shutdown_fail(shoal_job *job, shoal_code code, const char *format, ...)
    SHOAL_PRINTF(3, 4);
void shoal_shutdown_fail_with_latest(shoal_job *job);

/* Fails the job with SHOAL_DATA_LOSS because no member has the state. If a program's own error was
 * the cause, the message leads with that. */
void shoal_shutdown_fail_with_lost_state(shoal_job *job);

/* Fails the job with `code` because nobody took over the work in which `member` failed. */
void shoal_shutdown_fail_with_uncovered(shoal_job *job, shoal_code code,
                                        const shoal_member_record *member);

/* Stops the job on request, with `signal`. A second request escalates to SIGKILL. */
void shoal_shutdown_stop(shoal_job *job, int signal);

/* Runs in SHOAL_PHASE_STOPPING: signals the tasks, and ends the job once none is running. */
void shoal_shutdown_advance(shoal_job *job);

/* Rejects pending and future joins with SHOAL_CANCELLED, because the group's work is complete. */
void shoal_shutdown_reject_joins(shoal_job *job);

#endif
