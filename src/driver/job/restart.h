/* The restart policy: after a task fails, restart that task, restart all tasks, or fail the job. */
#ifndef SHOAL_DRIVER_JOB_RESTART_H
#define SHOAL_DRIVER_JOB_RESTART_H

#include "driver/job/job_state.h"

/* An attempt that ran for this long resets its task's restart count. */
constexpr uint64_t SHOAL_RESTART_RESET_MS = 600000;

/* Applies the policy to a task for which shoal_task_advance has just returned true. */
void shoal_restart_handle_exit(shoal_job *job, shoal_task *task);

/* Runs in SHOAL_PHASE_HALTING: once no program task is running, restarts all or fails the job. */
void shoal_restart_advance_halting(shoal_job *job);

/* Lets an elastic job that has lost all its members form a new first view, whose members must
 * resume from a checkpoint. */
void shoal_restart_resume_group(shoal_job *job);

#endif
