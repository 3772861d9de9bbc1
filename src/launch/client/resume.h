/* A job whose driver is missing: its status, and taking it over in this process. It applies to jobs
 * with a record directory (launch/job/record_directory.h). */
#ifndef SHOAL_LAUNCH_CLIENT_RESUME_H
#define SHOAL_LAUNCH_CLIENT_RESUME_H

#include "launch/job/job_status.h"
#include "launch/launcher.h"

/* For a job whose driver has not responded, and which has no final status. If the job can outlive
 * its driver and that is missing, sets the state in `status` to "driverless" or, after the driver
 * timeout, to "lost", and returns true. `is_dead` is whether the driver is known to have exited. */
bool shoal_resume_infer_state(const shoal_job_record *job, json_t *status, bool is_dead);

/* Returns whether `job` has a record directory that was not retired. */
bool shoal_resume_is_supported(const shoal_job_record *job);

/* Becomes the driver of `job`, whether or not it has one, and runs it as shoal_launcher_run does.
 * Ignores `options->store`. `listen` is an address for the driver, or empty for the previous one.
 * Fails, without any effect on the job, if it cannot be taken over. */
[[nodiscard]] shoal_code shoal_resume_run(shoal_job_record *job, const char *listen,
                                          const shoal_launcher_options *options, int *exit_status,
                                          shoal_error *error);

#endif
