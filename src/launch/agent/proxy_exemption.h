/* Keeps gRPC channels between a job's tasks away from the user's HTTP proxy. */
#ifndef SHOAL_LAUNCH_AGENT_PROXY_EXEMPTION_H
#define SHOAL_LAUNCH_AGENT_PROXY_EXEMPTION_H

#include "launch/util/string_list.h"
#include "proto/agent.pb-c.h"

/* If `environment` has TF_CONFIG and a proxy that gRPC would use, sets no_grpc_proxy to the user's
 * exemptions, "localhost" and the hosts of `cluster`, which may be nullptr. */
void shoal_exempt_cluster_from_proxy(shoal_string_list *environment, const Shoal__Cluster *cluster);

#endif
