/* The address of each task of a cluster. Immutable after creation. */
#ifndef SHOAL_SERVER_CORE_CLUSTER_H
#define SHOAL_SERVER_CORE_CLUSTER_H

#include <shoal/error.h>

#include "proto/worker.pb-c.h"
#include "rpc/codec/device_name.h"

typedef struct shoal_cluster_task {
    char *job;
    int32_t index;
    char *address; /* HOST:PORT, unparsed. */
} shoal_cluster_task;

typedef struct shoal_cluster {
    size_t task_count;
    shoal_cluster_task tasks[]; /* Sorted by job, then by index. */
} shoal_cluster;

/* Copies `definition`; nullptr gives an empty cluster. Fails if a task is defined twice. */
[[nodiscard]] shoal_code shoal_cluster_new(const Shoal__Tf__ClusterDef *definition,
                                           shoal_cluster **out, shoal_error *error);

/* `cluster` may be nullptr. */
void shoal_cluster_free(shoal_cluster *cluster);

/* Returns the task, which `cluster` owns, or nullptr if it does not exist. */
const shoal_cluster_task *shoal_cluster_find_task(const shoal_cluster *cluster, const char *job,
                                                  int32_t index);

#endif
