/* Client of the driver's control service, with which a job's owner queries, scales and stops it.
 * If the driver does not respond, it falls back on the job directory and the job's backend.
 *
 * All functions block. They update the addresses in `job` if the backend reports new ones. */
#ifndef SHOAL_LAUNCH_CLIENT_CONTROL_CLIENT_H
#define SHOAL_LAUNCH_CLIENT_CONTROL_CLIENT_H

#include <jansson.h>

#include "launch/job/job_record.h"
#include "launch/job/job_status.h"

/* Sets `*status` to a new reference to the driver's current status, or else to the last one saved.
 * If the saved status is not final, its state becomes "driverless" while the job waits for a new
 * driver, "lost" if it has died with its driver, and "unreachable" if the driver may be running. */
[[nodiscard]] shoal_code shoal_control_get_status(shoal_job_record *job, json_t **status,
                                                  shoal_error *error);

/* Returns whether the job's backend reaches its driver through a tunnel. If so, opens that, and
 * sets the addresses in `job`, or clears them if there is no driver to reach. */
bool shoal_control_open_tunnel(shoal_job_record *job);

/* Removes an ended job from its cluster, if its backend keeps anything there. Logs a failure. */
void shoal_control_release(shoal_job_record *job);

/* Sets the number of workers to `size`. */
[[nodiscard]] shoal_code shoal_control_scale(shoal_job_record *job, uint32_t size,
                                             shoal_error *error);

/* Stops the job and waits until it has ended, taking it over if it has no driver. Succeeds if it
 * had already ended. */
[[nodiscard]] shoal_code shoal_control_stop(shoal_job_record *job, shoal_error *error);

/* Fails unless `job` is running and its driver is missing or replaceable. On success this process
 * holds the job's lock, unless the previous driver still does. */
[[nodiscard]] shoal_code shoal_control_prepare_takeover(shoal_job_record *job, shoal_error *error);

/* Returns whether the job has ended, or false if its status cannot be obtained. */
bool shoal_control_has_job_ended(shoal_job_record *job);

/* Finds one of the user's jobs by `key`: an id, a name or a directory. Among jobs with the same
 * name, selects the running one, or else the latest. A null `key` selects the latest of all. */
[[nodiscard]] shoal_code shoal_control_find_job(const char *key, shoal_job_record *out,
                                                shoal_error *error);

#endif
