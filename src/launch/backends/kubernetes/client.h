/* Finds, queries and deletes a submitted job with kubectl. A job record's `backend_job_id` is the
 * scope (kubectl.h) of its objects, so that a later change of context does not affect it. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_CLIENT_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_CLIENT_H

#include "launch/backends/kubernetes/diagnosis.h"
#include "launch/backends/kubernetes/manifest.h"
#include "launch/job/job_record.h"

typedef struct shoal_driver_pod {
    bool has_job;                           /* The job's Service exists. */
    char name[SHOAL_KUBERNETES_NAME_BYTES]; /* Empty unless the pod is ready. */
    shoal_pod_problem problem;
    shoal_error description; /* Of the problem, as a sentence. */
} shoal_driver_pod;

[[nodiscard]] shoal_code shoal_kubernetes_find_driver(const shoal_job_record *job,
                                                      shoal_driver_pod *out, shoal_error *error);

/* The backend's `connect`, `query_status`, `cancel` and `release`. */
[[nodiscard]] shoal_code shoal_kubernetes_connect(shoal_job_record *job, shoal_error *error);
[[nodiscard]] shoal_code shoal_kubernetes_query_status(shoal_job_record *job, json_t *status,
                                                       shoal_error *error);
[[nodiscard]] shoal_code shoal_kubernetes_cancel(const shoal_job_record *job, shoal_error *error);
[[nodiscard]] shoal_code shoal_kubernetes_release(shoal_job_record *job, shoal_error *error);

#endif
