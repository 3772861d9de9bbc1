/* Starts tasks, sending their agents the current cluster and torchrun's rank variables. */
#ifndef SHOAL_DRIVER_JOB_TASK_START_H
#define SHOAL_DRIVER_JOB_TASK_START_H

#include "driver/job/job_state.h"

/* Starts each pending task that has a slot and whose backoff has elapsed. Tasks of the group's
 * roles are skipped unless `include_group_tasks`. */
void shoal_tasks_start(shoal_job *job, bool include_group_tasks);

/* Sends the Start of a running task again, for an agent that did not receive it. */
void shoal_task_repeat_start(shoal_job *job, shoal_task *task);

/* Returns n such that tasks 0 to n - 1 of `role` are listed in the cluster: the last of them is the
 * highest desired task that has an address. */
uint32_t shoal_role_count_cluster_tasks(const shoal_role *role);

#endif
