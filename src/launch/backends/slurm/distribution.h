/* Distributes a job's tasks over the nodes of a Slurm allocation. */
#ifndef SHOAL_LAUNCH_BACKENDS_SLURM_DISTRIBUTION_H
#define SHOAL_LAUNCH_BACKENDS_SLURM_DISTRIBUTION_H

#include <stdint.h>

#include "base/error.h"

constexpr int SHOAL_SLURM_NODES_MAX = 8192;

/* One value per node, or per task. */
typedef struct shoal_slurm_list {
    size_t count;
    uint32_t items[SHOAL_SLURM_NODES_MAX];
} shoal_slurm_list;

typedef struct shoal_slurm_resource_request {
    uint32_t min_tasks;
    uint32_t max_tasks;
    uint32_t cpus_per_task; /* 0 if tasks may share a CPU. */

    /* The GPUs of each task, in the order of assignment. Tasks past the end need none. */
    shoal_slurm_list task_gpus;
} shoal_slurm_resource_request;

/* What Slurm has allocated on each node. */
typedef struct shoal_slurm_allocation {
    shoal_slurm_list cpus;
    shoal_slurm_list gpus; /* Empty if unknown. */

    /* Applies only if all tasks fit within it: allocations often have just one task per node, and
     * Slurm may compute it without regard to GPUs. Empty if unknown. */
    shoal_slurm_list task_limits;
} shoal_slurm_allocation;

/* Parses Slurm's run-length notation, such as "4(x2),1". */
[[nodiscard]] shoal_code shoal_slurm_list_parse(const char *text, shoal_slurm_list *out,
                                                shoal_error *error);

uint64_t shoal_slurm_list_sum(const shoal_slurm_list *list);

/* Assigns tasks round-robin to the nodes that have capacity, which minimizes the tasks lost with a
 * node. Writes each node's task count to `slot_counts`. Fails if fewer than `request->min_tasks`
 * fit.
 *
 * If no task requests GPUs but there is one for each, no node gets more tasks than it has GPUs,
 * since programs then select one by LOCAL_RANK. */
[[nodiscard]] shoal_code shoal_slurm_distribute_tasks(const shoal_slurm_resource_request *request,
                                                      const shoal_slurm_allocation *allocation,
                                                      shoal_slurm_list *slot_counts,
                                                      shoal_error *error);

#endif
