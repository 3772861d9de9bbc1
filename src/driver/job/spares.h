/* Spares: workers that an elastic job starts beyond its size, and that wait in `open`.
 *
 * The workers' role has `count + spare_count` tasks, and no task is a spare permanently. Of the
 * role's `target_count` positions, those that no member holds go to the tasks that can join
 * soonest, and the other tasks are the spares. So after a loss a waiting spare takes the position,
 * and the task that restarts becomes the new spare. */
#ifndef SHOAL_DRIVER_JOB_SPARES_H
#define SHOAL_DRIVER_JOB_SPARES_H

#include "driver/job/job_state.h"

/* Recomputes `is_spare` of the workers and of their pending members. Sets `job->changed` if that
 * changes a task. */
void shoal_spares_update(shoal_job *job);

/* Returns the number of spares of `role` that are waiting in `open`. */
uint32_t shoal_spares_count_ready(const shoal_role *role);

#endif
