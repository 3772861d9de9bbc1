/* A job's status: the JSON document that docs/monitoring.md describes, and the file in the job
 * directory that stores it. */
#ifndef SHOAL_LAUNCH_JOB_JOB_STATUS_H
#define SHOAL_LAUNCH_JOB_JOB_STATUS_H

#include <jansson.h>

#include "launch/job/job_record.h"

/* Returns the string at `key`, which `object` owns, or "" if there is none. */
const char *shoal_status_get_string(const json_t *object, const char *key);

/* Returns the number at `key`, or 0 if there is none. */
double shoal_status_get_number(const json_t *object, const char *key);

/* Tests the "state" field of a job's or a task's status. */
bool shoal_status_has_state(const json_t *status, const char *state);

/* Returns whether the job's state is succeeded, failed, stopped or lost. */
bool shoal_status_has_ended(const json_t *status);

/* Sets the "state" and "message" fields. Has no effect if `status` is nullptr. */
void shoal_status_set_state(json_t *status, const char *state, const char *message);

/* Sets the state of a job whose tasks continue without a driver for `remaining_ms`, and zeroes its
 * rates. `advice` ends the message. */
void shoal_status_set_driverless(json_t *status, uint64_t remaining_ms, const char *advice);

/* For a remote driver: notes in the saved status the wall time at which the tasks stop unless a new
 * driver has started, or with 0 removes the note. shoal_status_apply_driver_deadline then makes a
 * loaded status that is not final "driverless". */
void shoal_status_save_driver_deadline(const shoal_job_record *job, uint64_t deadline_ms);
void shoal_status_apply_driver_deadline(json_t *status);

/* Zeroes the rates and marks running and pending tasks as lost. For a job that has ended: its tasks
 * have been stopped, even if its last status lists them as running. */
void shoal_status_clear_activity(json_t *status);

/* Returns a new reference to the saved status or, if there is none, to a "pending" status built
 * from `job`. Returns nullptr if allocation fails. */
json_t *shoal_status_load(const shoal_job_record *job);

/* Like shoal_status_load, but with the state "unreachable" and the message of `cause`. */
json_t *shoal_status_new_unreachable(const shoal_job_record *job, const shoal_error *cause);

/* Reserves disk space for the final status of a job with `task_count` tasks, if possible. */
void shoal_status_reserve_space(const shoal_job_record *job, uint32_t task_count);

/* The functions below save a final status unless one is already saved, and release the reserved
 * space. They work on a disk that has become full, and ignore other I/O errors. */

/* Saves the driver's JSON `text`. Does nothing if it is nullptr or not a final status. */
void shoal_status_save_from_driver(const shoal_job_record *job, const char *text);

/* Clears the activity in `status`, which was obtained from the cluster manager, and saves it. */
void shoal_status_save_final(const shoal_job_record *job, json_t *status);

/* For a job that failed with `cause` before its driver started. */
void shoal_status_save_failed(const shoal_job_record *job, const shoal_error *cause);

/* For a job that was stopped before its driver started. The exit status is 128 + `signal`. */
void shoal_status_save_stopped(const shoal_job_record *job, int signal);

#endif
