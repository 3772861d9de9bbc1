/* The policy of a job without agents (SHOAL_SLOTS_NONE), whose tasks another program starts. It
 * replaces policy.h, admission.h and restart.h. The driver observes such a task only through its
 * member: the task starts when it joins, and completes when it leaves gracefully. */
#ifndef SHOAL_DRIVER_JOB_EXTERNAL_TASKS_H
#define SHOAL_DRIVER_JOB_EXTERNAL_TASKS_H

#include "driver/job/job_state.h"

/* Runs one reconciliation pass. Sets `job->changed` if another pass is needed. */
void shoal_external_tasks_advance(shoal_job *job);

/* Sets `*out` to the task that `join` identifies, adding it to an elastic job if necessary. Evicts
 * the member of an earlier attempt of that task. */
[[nodiscard]] shoal_code shoal_external_tasks_check_join(shoal_job *job, const Shoal__Join *join,
                                                         shoal_task **out, shoal_error *error);

#endif
