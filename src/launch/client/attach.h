/* The client side of `shoal run` for a job with a remote driver. */
#ifndef SHOAL_LAUNCH_CLIENT_ATTACH_H
#define SHOAL_LAUNCH_CLIENT_ATTACH_H

#include "launch/job/job_config.h"
#include "launch/job/job_record.h"

/* Prints the job's output, copies its logs to `job->directory`, and stops the job on a stop signal.
 * Blocks until the job has ended, and returns its exit status. */
int shoal_attach(const shoal_job_config *config, shoal_job_record *job);

/* For a detached job: forks a process that only copies the logs and the final status, which would
 * otherwise be deleted with the driver's container. */
void shoal_attach_in_background(const shoal_job_config *config, shoal_job_record *job);

#endif
