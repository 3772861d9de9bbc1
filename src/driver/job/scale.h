/* Changes the desired number of workers of an elastic job. */
#ifndef SHOAL_DRIVER_JOB_SCALE_H
#define SHOAL_DRIVER_JOB_SCALE_H

#include "driver/job/job_state.h"

/* Updates the workers' `desired` flags so that `count` are set, plus one per spare; the policy then
 * starts or cancels tasks. Fails with SHOAL_OUT_OF_RANGE if `count` is outside the role's limits,
 * and with SHOAL_FAILED_PRECONDITION if the job is not elastic or no longer admits members. */
[[nodiscard]] shoal_code shoal_scale_workers(shoal_job *job, uint32_t count, shoal_error *error);

#endif
