/* Builds a job's Kubernetes objects. No I/O. For the job 1a2b3c4d they are:
 *
 *     Service         shoal-1a2b3c4d            headless; owns all of the others
 *     Secret          shoal-1a2b3c4d            the bundle (bundle.h)
 *     Secret          shoal-1a2b3c4d-state      the driver's term and record (state_secret.h)
 *     ServiceAccount, Role and RoleBinding      the driver's rights
 *     ReplicaSet      shoal-1a2b3c4d-driver
 *     Job             shoal-1a2b3c4d-worker-0   one agent, whose pod is never replaced
 *
 * The Job controller replaces a lost pod only after a backoff of up to several minutes. So the
 * driver is not a Job, and it replaces an agent by deleting its Job and creating it again. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_MANIFEST_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_MANIFEST_H

#include <jansson.h>

#include "launch/job/job_config.h"

/* The formats take the job's id. */
#define SHOAL_KUBERNETES_NAME "shoal-%s"
#define SHOAL_KUBERNETES_STATE_NAME SHOAL_KUBERNETES_NAME "-state"
#define SHOAL_KUBERNETES_DRIVER_HOST "driver." SHOAL_KUBERNETES_NAME
#define SHOAL_KUBERNETES_SELECTOR(component) \
    "app.kubernetes.io/instance=" SHOAL_KUBERNETES_NAME ",app.kubernetes.io/component=" component

/* In each pod. */
#define SHOAL_KUBERNETES_CONTAINER "shoal"
#define SHOAL_KUBERNETES_BUNDLE_DIRECTORY "/var/run/shoal/job"
#define SHOAL_KUBERNETES_BUNDLE_KEY "bundle"
#define SHOAL_KUBERNETES_SCRATCH_DIRECTORY "/var/run/shoal/scratch"
#define SHOAL_KUBERNETES_POD_VARIABLE "SHOAL_POD_NAME"

/* Each pod has an address of its own, so all jobs use the same ports. */
constexpr uint16_t SHOAL_KUBERNETES_DRIVER_PORT = 7460;
constexpr uint16_t SHOAL_KUBERNETES_LOG_PORT = 7461;
constexpr uint16_t SHOAL_KUBERNETES_SERVER_PORT = 7462;

/* Fits a DNS label and its NUL. */
constexpr size_t SHOAL_KUBERNETES_NAME_BYTES = 64;

typedef struct shoal_kubernetes_job {
    const shoal_job_config *config;
    json_t *pod_template;  /* The user's PodTemplateSpec, which may be empty. */
    const char *owner_uid; /* Of the Service, or "" to build objects without an owner. */
} shoal_kubernetes_job;

/* Formats the host name of an agent's pod, such as "ps-0". Returns `name`. */
const char *shoal_kubernetes_format_host_name(const shoal_job_config *config, size_t role_index,
                                              uint32_t index,
                                              char name[SHOAL_KUBERNETES_NAME_BYTES]);

/* Formats the name of an agent's Job. Returns `name`. */
const char *shoal_kubernetes_format_agent_name(const shoal_job_config *config, size_t role_index,
                                               uint32_t index,
                                               char name[SHOAL_KUBERNETES_NAME_BYTES]);

/* Each returns a new reference, or nullptr if allocation fails. */
json_t *shoal_kubernetes_build_service(const shoal_kubernetes_job *job);
json_t *shoal_kubernetes_build_agent(const shoal_kubernetes_job *job, size_t role_index,
                                     uint32_t index);

/* Builds a List of everything but the Service, with each role's minimum of agents. The driver adds
 * the other agents. */
json_t *shoal_kubernetes_build_dependents(const shoal_kubernetes_job *job,
                                          ProtobufCBinaryData bundle);

#endif
