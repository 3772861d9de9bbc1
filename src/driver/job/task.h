/* The lifecycle of a task's attempts: start, signals, exit, and classification of the exit. */
#ifndef SHOAL_DRIVER_JOB_TASK_H
#define SHOAL_DRIVER_JOB_TASK_H

#include "driver/job/job_state.h"

/* Marks `task` as running attempt number `attempt`, and releases its previous member. */
void shoal_task_begin_attempt(shoal_job *job, shoal_task *task, uint32_t attempt);

/* Makes `member` the task's current member; the task holds a reference to it. In a job without
 * agents this also begins attempt number `attempt`, since nothing else reports its start. */
void shoal_task_attach_member(shoal_job *job, shoal_task *task, shoal_member_record *member,
                              uint32_t attempt);

/* Record the agent's Started and Exited messages. shoal_task_advance classifies the exit. */
void shoal_task_record_start(shoal_job *job, shoal_task *task, uint32_t pid);
void shoal_task_record_exit(shoal_job *job, shoal_task *task, const Shoal__Exited *exited);

/* Has the agent send `signal` now and SIGKILL after the grace period. Does nothing if the task is
 * not running, or was already signalled and `signal` is not SIGKILL. */
void shoal_task_stop(shoal_job *job, shoal_task *task, int signal);

/* Sends the last Stop of a task that has a slot, if its attempt has had one. */
void shoal_task_repeat_stop(shoal_job *job, const shoal_task *task);

/* Sends any signal that is due, and classifies an exit once the task's member has departed. Returns
 * true if that changed `task->state`, which the caller's restart policy must then handle. */
bool shoal_task_advance(shoal_job *job, shoal_task *task);

/* Returns whether the task's latest member has been in a view. */
bool shoal_task_has_been_admitted(const shoal_task *task);

/* Returns whether the task is expected to join the first view and is not yet pending. */
bool shoal_task_blocks_first_view(const shoal_task *task);

/* Returns the counters summed over all of the task's members, past and current. */
shoal_member_counters shoal_task_sum_counters(const shoal_task *task);

/* Returns the exit status, or 128 + the signal number if a signal terminated the attempt. */
int shoal_attempt_get_exit_status(const shoal_attempt *attempt);

/* Sends SIGKILL to a running task. Unlike after shoal_task_stop, its exit counts as a failure. */
void shoal_task_kill(shoal_job *job, shoal_task *task);

#endif
