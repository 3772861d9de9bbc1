/* The state that replica.c, primary.c and backup.c share. It is confined to the replica's loop,
 * except as noted. */
#ifndef SHOAL_SERVER_REPLICATION_REPLICA_STATE_H
#define SHOAL_SERVER_REPLICATION_REPLICA_STATE_H

#include "control/auth_client.h"
#include "control/auth_server.h"
#include "rpc/net/listener.h"
#include "server/commit/record_stream.h"
#include "server/native/shard_gate.h"
#include "server/replication/protocol.h"
#include "server/replication/replica.h"

/* Bounds a handshake between two copies. */
constexpr uint64_t SHOAL_FOLLOW_TIMEOUT_MS = 20000;

/* The stream from a backup to its primary. */
typedef struct shoal_backup_link {
    shoal_auth_client stream;
    uv_timer_t retry_timer;
    uint64_t retry_delay_ms;
    uint64_t primary_id;
    char address[SHOAL_ADDRESS_TEXT_BYTES]; /* Empty if there is no primary to follow. */
    shoal_record_parser parser;
} shoal_backup_link;

struct shoal_replica {
    shoal_replica_options options;
    shoal_shard_gate gate;
    void *engine;
    shoal_loop *loop;
    shoal_replica_protocol protocol;
    bool has_data_loss; /* Earlier copies of the shard were all lost. */
    bool is_closed;
    shoal_loop_task pending_task;
    atomic_bool is_pending_posted;
    uv_timer_t role_timer; /* Polls while the copy waits to start or to stop serving. */
    uv_timer_t stall_timer;
    uint64_t stall_timeout_ms;

    /* The records that some backup may still need, in order. */
    shoal_log_record *oldest_record, *newest_record;

    shoal_listener *listener;
    shoal_auth_server *follow_server;
    struct shoal_follower_link *follower_links;
    shoal_log_copy copy;
    uint64_t copy_follower_id;
    uint64_t piece_positions[2]; /* Of the last pieces of `copy`, the older first. */

    shoal_backup_link backup;

    pthread_mutex_t status_mutex;
    shoal_replica_status status; /* Written on the loop, under `status_mutex`. */
};

/* ---- replica.c ---- */

/* Acts on any change of the protocol's state or the log. */
void shoal_replica_advance(shoal_replica *replica);

/* Marks the copy unusable, so that the driver removes it. */
void shoal_replica_fail(shoal_replica *replica, const shoal_error *cause);

/* Takes ownership of the list `records`. */
void shoal_replica_keep_records(shoal_replica *replica, shoal_log_record *records);
void shoal_replica_discard_records(shoal_replica *replica, uint64_t last_position);

/* ---- primary.c ---- */

/* Listens for backups, and sets `status.replication_port`. */
[[nodiscard]] shoal_code shoal_primary_listen(shoal_replica *replica, shoal_error *error);

/* Ends the streams and the copy of backups that are no longer followers. */
void shoal_primary_drop_former_followers(shoal_replica *replica);

/* Takes the log's new records, continues a copy, sends what it may, and publishes the commit. */
void shoal_primary_advance(shoal_replica *replica);

/* ---- backup.c ---- */

/* Follows the primary at `address`, or none if that is empty. */
void shoal_backup_follow(shoal_replica *replica, const char *address);

#endif
