/* Which task servers share this process's secret, according to its environment. */
#ifndef SHOAL_RPC_TLS_JOB_SERVERS_H
#define SHOAL_RPC_TLS_JOB_SERVERS_H

#include "base/secret.h"
#include "rpc/tls/policy.h"

/* An agent sets it to the ports of the job's --serve tasks, as in ",2222,2223,". */
#define SHOAL_SERVER_PORTS_VARIABLE "SHOAL_SERVER_PORTS"

/* Sets `*secret` from SHOAL_SECRET. Returns false if that is unset or empty. */
bool shoal_job_servers_read_secret(shoal_secret *secret);

/* Returns whether a client that has SHOAL_SECRET must refuse a server at `port` of another host
 * unless it proves that secret. Under SHOAL_ENCRYPTION_ALWAYS, and outside a task, that is every
 * server. Otherwise it is those in SHOAL_SERVER_PORTS: any other may be TensorFlow's own. */
bool shoal_job_servers_requires_tls(uint16_t port, shoal_encryption encryption);

#endif
