/* This process's `kubectl port-forward` to the driver of one job at a time. It ends with the
 * process, and a fork does not inherit it. Use it only on the main thread. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_TUNNEL_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_TUNNEL_H

#include "launch/job/job_record.h"

/* If a tunnel to the driver of `job` is open, sets the addresses in `job` and returns true. */
bool shoal_kubernetes_tunnel_reuse(shoal_job_record *job);

/* Replaces the tunnel with one to the pod `pod_name`, and sets the addresses in `job`. */
[[nodiscard]] shoal_code shoal_kubernetes_tunnel_open(shoal_job_record *job, const char *pod_name,
                                                      shoal_error *error);

/* Closes the tunnel, if any, and clears the addresses in `job`. */
void shoal_kubernetes_tunnel_close(shoal_job_record *job);

#endif
