/* Admission to the group of a job with agents: which tasks may join, and when the first view forms.
 */
#ifndef SHOAL_DRIVER_JOB_ADMISSION_H
#define SHOAL_DRIVER_JOB_ADMISSION_H

#include "driver/job/job_state.h"

/* Sets `*out` to the task that `join` identifies, or fails if that task may not join now. */
[[nodiscard]] shoal_code shoal_admission_check_join(shoal_job *job, const Shoal__Join *join,
                                                    shoal_task **out, shoal_error *error);

/* Forms the first view once every running task of the group has joined. Fails the job if that
 * times out. */
void shoal_admission_advance(shoal_job *job);

#endif
