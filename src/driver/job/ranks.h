/* The values of torchrun's rank variables for the tasks of the group.
 *
 * Unlike torchrun, an elastic job starts tasks while others run, and a running task cannot change
 * its environment. So a started task keeps its LOCAL_RANK, and its agent's GROUP_RANK, until it
 * releases its slot, and the others get the lowest values that are free. Each size exceeds every
 * rank in use. */
#ifndef SHOAL_DRIVER_JOB_RANKS_H
#define SHOAL_DRIVER_JOB_RANKS_H

#include "driver/job/job_state.h"

/* The values shared by group tasks that start together. */
typedef struct shoal_world_layout {
    uint32_t size;
    uint32_t agent_count;
    shoal_agent_record *master; /* Null if no group task has a slot. */
} shoal_world_layout;

/* Sets `local_rank` of each pending group task that has a slot, and `group_rank` and `local_size`
 * of the agents. Spares that have not started count only if `include_spares`. */
shoal_world_layout shoal_ranks_assign(shoal_job *job, bool include_spares);

#endif
