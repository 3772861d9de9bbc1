/* The job's clock, on which all of the driver's timeouts run. It starts at 0, and excludes the time
 * for which the job is suspended:
 *
 *  - A tick is due every heartbeat interval, so a much longer gap between two events means that the
 *    driver was suspended.
 *  - If every agent and member falls silent while their connections stay open, they were suspended
 *    and the driver was not, as when Slurm suspends a job that was started from a login node. The
 *    loss of their hosts ends the connections instead.
 *  - If they may outlive their driver, it may also be the driver that is cut off. The clock then
 *    stays stopped for `driver_timeout_ms`, even if their connections end. The same holds for a
 *    new driver that no peer has reached yet. */
#ifndef SHOAL_DRIVER_JOB_CLOCK_H
#define SHOAL_DRIVER_JOB_CLOCK_H

#include "driver/job/job_state.h"

/* Advances `job->now_ms` to the caller's time `monotonic_ms`. */
void shoal_job_clock_advance(shoal_job *job, uint64_t monotonic_ms);

/* The same, for a message from an agent or member, which ends a suspension. */
void shoal_job_clock_advance_on_message(shoal_job *job, uint64_t monotonic_ms);

/* Returns the caller's time at which to check for the job's clock to have reached `at_ms`. */
uint64_t shoal_job_clock_to_monotonic_ms(const shoal_job *job, uint64_t at_ms);

#endif
