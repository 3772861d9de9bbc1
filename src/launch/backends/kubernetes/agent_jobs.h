/* The API requests with which the driver manages its agents' Jobs. They block, so they run in
 * batches on a thread of libuv's pool. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_AGENT_JOBS_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_AGENT_JOBS_H

#include "launch/backends/kubernetes/api.h"

/* The owner creates the two arrays, and zeroes the other fields. */
typedef struct shoal_agent_batch {
    json_t *deletions; /* The Jobs to delete, as they were listed. */
    json_t *creations; /* The Jobs to create. */

    /* The agents afterwards, or nullptr if they could not be listed. Maps the name of each Job to
     * {"job": Job, "pod": Pod, "refusal": why the API server refuses to create its pod}. The last
     * two may be missing. */
    json_t *agents;
    shoal_error error; /* The first failure, if any. */
} shoal_agent_batch;

/* Applies and clears the deletions and creations, and lists the agents of the job `job_id`. */
void shoal_agent_batch_run(shoal_agent_batch *batch, const shoal_kubernetes_api *api,
                           const char *job_id);

void shoal_agent_batch_free(shoal_agent_batch *batch);

#endif
