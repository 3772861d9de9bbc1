/* The engine of a replicated ps task. It holds the copies that the job's driver assigns to the
 * task, each a native engine (replication/replica.h), and reports on them. The copy of the task's
 * own shard gets the server's connections. Each other copy listens on a port of its own.
 *
 * Without a driver, the copies keep their roles. */
#ifndef SHOAL_SERVER_REPLICA_HOST_H
#define SHOAL_SERVER_REPLICA_HOST_H

#include "server/core/engine.h"

extern const shoal_engine_ops shoal_replicated_engine;

#endif
