/* The part of the Kubernetes backend that runs in the driver's pod. It keeps one Job for each slot
 * that the driver needs, and reports why pods wait or exit. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_CONTROLLER_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_CONTROLLER_H

#include "launch/backends/kubernetes/bundle.h"

/* How long the driver of an ended job keeps its logs and status for a client to collect. */
constexpr uint64_t SHOAL_KUBERNETES_RETENTION_MS = UINT64_C(3) * 24 * 3600 * 1000;

/* Starts or takes over the job in `bundle`, and runs its driver. A client normally deletes the job,
 * and with it this process. After SHOAL_KUBERNETES_RETENTION_MS this function does, and returns. */
[[nodiscard]] shoal_code shoal_kubernetes_run_driver(const shoal_kubernetes_bundle *bundle,
                                                     shoal_error *error);

#endif
