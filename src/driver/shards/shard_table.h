/* Which server holds each copy of each shard, and which copy is the primary. It does no I/O.
 *
 * Each ps task has one shard, whose home it is. A shard's copies form a chain (see
 * server/replication/protocol.h), which changes only in these ways:
 *   - A copy is removed when its process ends or its primary cannot reach it, and when its server
 * is unresponsive and another complete copy is not. The next copy is then the primary.
 *   - An empty copy is appended, one at a time, and is later reported complete.
 *   - The home's copy moves to the front, after the primary has reported that all copies are equal.
 *   - A shard without a complete copy starts again empty, which its clients see as a loss of data.
 */
#ifndef SHOAL_DRIVER_SHARDS_SHARD_TABLE_H
#define SHOAL_DRIVER_SHARDS_SHARD_TABLE_H

#include "base/limits.h"
#include "driver/common/actions.h"
#include "proto/replication.pb-c.h"
#include "rpc/net/address.h"

typedef struct shoal_shard_copy {
    uint64_t id;
    uint32_t server;
    bool is_complete;
    uint16_t client_port, replication_port; /* 0 until reported. */
} shoal_shard_copy;

typedef struct shoal_shard {
    /* Recoverable state. */
    uint64_t epoch; /* 0 until the shard first has copies. */
    uint64_t last_copy_id;
    uint32_t loss_count;
    bool is_draining;
    uint32_t copy_count;
    shoal_shard_copy copies[SHOAL_SHARD_COPIES_MAX];

    /* Reported again, or harmless to lose. */
    uint64_t drained_epoch;
    bool has_tensorflow_clients;
    uint64_t retry_at_ms; /* No copy is added before this, after one has failed. */
    bool was_replicated;  /* As last announced. */
    bool has_changed;     /* Set here, and cleared by the owner when it tells the servers. */
    bool has_returned;    /* Set here when the home takes over, and cleared by the owner. */
} shoal_shard;

typedef enum shoal_server_status {
    SHOAL_SERVER_STARTING, /* It has no state, and will soon be up. */
    SHOAL_SERVER_UP,
    SHOAL_SERVER_UNRESPONSIVE,
    SHOAL_SERVER_GONE, /* It has no state, and may never be up again. */
} shoal_server_status;

typedef struct shoal_shard_server {
    /* The owner keeps these current. */
    shoal_server_status status;
    const char *address;    /* Numeric "host:port". */
    const shoal_task *task; /* For events. May be null. */

    shoal_shard shard;   /* The one whose home it is. */
    uint32_t copy_count; /* Of any shard, as of the last reconciliation. */
} shoal_shard_server;

typedef struct shoal_shard_table {
    const shoal_actions *actions; /* Only `record_event` is used. */
    uint32_t replica_count;
    uint32_t server_count;
    shoal_shard_server **servers;
} shoal_shard_table;

/* Records the facts in a report of `server`. Returns whether a reconciliation is needed. */
bool shoal_shard_table_handle_report(shoal_shard_table *table, uint32_t server,
                                     const Shoal__ServerReport *report, uint64_t now_ms);

/* Changes the chains as the servers' statuses and reports require. Call it again after a while,
 * since a failed copy is replaced only after a delay. */
void shoal_shard_table_reconcile(shoal_shard_table *table, uint64_t now_ms);

/* Returns whether the shard is served at its home, and has all of its copies. */
bool shoal_shard_table_is_replicated(const shoal_shard_table *table, uint32_t index);

/* A ShardConfig, and the memory that it points to. */
typedef struct shoal_shard_description {
    Shoal__ShardConfig message;
    Shoal__ShardCopy *pointers[SHOAL_SHARD_COPIES_MAX];
    Shoal__ShardCopy copies[SHOAL_SHARD_COPIES_MAX];
    char addresses[SHOAL_SHARD_COPIES_MAX][2][SHOAL_ADDRESS_TEXT_BYTES];
} shoal_shard_description;

void shoal_shard_table_describe(const shoal_shard_table *table, uint32_t index,
                                shoal_shard_description *out);

#endif
