/* The policy of a job with agents: when tasks start, when they are cancelled, and when the job's
 * work is complete. */
#ifndef SHOAL_DRIVER_JOB_POLICY_H
#define SHOAL_DRIVER_JOB_POLICY_H

#include "driver/job/job_state.h"

/* Runs one reconciliation pass. Sets `job->changed` if another pass is needed. */
void shoal_policy_advance(shoal_job *job);

#endif
