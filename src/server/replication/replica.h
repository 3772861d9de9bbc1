/* One copy of a shard: a native engine, and the connections that keep it equal to the other copies.
 * It runs on the engine's first I/O thread. Its owner serializes all calls, except as noted. */
#ifndef SHOAL_SERVER_REPLICATION_REPLICA_H
#define SHOAL_SERVER_REPLICATION_REPLICA_H

#include "server/core/engine.h"
#include "server/native/shard_directory.h"

typedef struct shoal_replica shoal_replica;

typedef struct shoal_replica_options {
    const shoal_engine_config *engine;
    uint32_t shard;
    shoal_shard_directory *directory;
    uv_async_t *status_changed; /* Signalled when the result of shoal_replica_get_status changes. */
} shoal_replica_options;

typedef struct shoal_replica_status {
    uint16_t replication_port;
    bool is_complete;
    bool has_tensorflow_clients;
    uint64_t drained_epoch;
    size_t stalled_count;
    uint64_t stalled_copy_ids[SHOAL_SHARD_COPIES_MAX];
    shoal_error failure; /* SHOAL_OK while the copy is usable. */
} shoal_replica_status;

/* Starts an empty copy, whose clients wait until it is configured as the primary. What `options`
 * points to must outlive it. */
[[nodiscard]] shoal_code shoal_replica_new(const shoal_replica_options *options,
                                           shoal_replica **out, shoal_error *error);

/* Ends all calls without sending their held replies. `replica` may be nullptr. */
void shoal_replica_free(shoal_replica *replica);

/* A shoal_acceptor_callback for a client's connection. One other thread may call it. */
void shoal_replica_adopt_connection(void *replica, int fd);

/* Makes `replica` the copy `copy_id` of `config`, which is part of `table`. The id never changes.
 */
void shoal_replica_configure(shoal_replica *replica, uint64_t copy_id,
                             const Shoal__ShardTable *table, const Shoal__ShardConfig *config);

void shoal_replica_get_status(shoal_replica *replica, shoal_replica_status *out);

#endif
