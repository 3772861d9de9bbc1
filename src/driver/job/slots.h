/* Assignment of agents' slots to tasks. */
#ifndef SHOAL_DRIVER_JOB_SLOTS_H
#define SHOAL_DRIVER_JOB_SLOTS_H

#include "driver/job/job_state.h"

/* Releases the slots that their tasks can no longer use, and assigns free slots to pending tasks.
 */
void shoal_slots_assign(shoal_job *job);

/* Releases the slot of `task`, if it has one. */
void shoal_slots_release(shoal_job *job, shoal_task *task);

/* Updates the counts of desired, assigned and missing tasks of each role. */
void shoal_slots_update_counts(shoal_job *job);

/* Writes a summary such as "worker has 1 of 4, ps has 0 of 2" to `text`. Returns false if no role
 * is missing slots. */
bool shoal_slots_describe_missing(const shoal_job *job, char *text, size_t capacity);

#endif
