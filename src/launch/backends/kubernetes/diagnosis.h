/* Explains from a pod's status why it is not running, and which option to change. No I/O. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_DIAGNOSIS_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_DIAGNOSIS_H

#include <jansson.h>

#include "base/error.h"

typedef enum shoal_pod_problem {
    SHOAL_POD_HEALTHY,    /* It is starting, is running or has succeeded. */
    SHOAL_POD_DELAYED,    /* It cannot start now, but may later. */
    SHOAL_POD_CANNOT_RUN, /* A replacement would have the same problem. */
    SHOAL_POD_DISRUPTED,  /* It was deleted, evicted or preempted. */
    SHOAL_POD_OUT_OF_MEMORY,
    SHOAL_POD_FAILED,
} shoal_pod_problem;

/* Returns the problem of `pod`. Unless it is healthy, sets `description` to a predicate such as
 * "cannot be scheduled: ...". `role` is that of its agent, or nullptr for the driver's pod. */
shoal_pod_problem shoal_kubernetes_diagnose_pod(const json_t *pod, const char *role,
                                                shoal_error *description);

/* Sets `description` to the predicate for a pod that the API server has refused with `message`. */
void shoal_kubernetes_describe_refusal(const char *message, shoal_error *description);

/* Returns whether the phase of `pod` is Succeeded or Failed. */
bool shoal_kubernetes_has_pod_exited(const json_t *pod);

#endif
