/* The replication protocol of one copy of a shard. It does no I/O and reads no clock, and knows
 * records only by their positions.
 *
 * The driver orders a shard's copies in a chain. The primary sends its log to each backup, but only
 * as far as the previous backup has acknowledged it. So each copy's log is a prefix of its
 * predecessor's, and stays one when copies are removed. Whichever copy the driver promotes can
 * therefore continue the others' logs.
 *
 * A record is committed when all backups have acknowledged it. A backup accepts records only from
 * the primary in its latest configuration, so once it has learned of a promotion, the old primary
 * can commit nothing. The commit of a record also gives its primary a lease, for SHOAL_LEASE_MS
 * from the record's creation, in which it may answer reads alone. A new primary waits for that to
 * expire.
 *
 * A new copy joins at the end of the chain. The primary writes its state into the log in pieces,
 * between other records, and the copy is complete when it has applied the last piece. */
#ifndef SHOAL_SERVER_REPLICATION_PROTOCOL_H
#define SHOAL_SERVER_REPLICATION_PROTOCOL_H

#include "base/limits.h"
#include "proto/replication.pb-c.h"

constexpr uint64_t SHOAL_LEASE_MS = 10;

/* A backup, as its primary sees it. */
typedef struct shoal_follower {
    uint64_t copy_id;
    bool is_counted; /* It is complete, or its copy has started, so commits wait for it. */
    uint64_t acknowledged_position;
    uint64_t silence_ms; /* Since it last responded, while it was expected to. */
} shoal_follower;

typedef struct shoal_replica_protocol {
    uint64_t copy_id;
    uint64_t epoch;
    uint64_t primary_id;
    bool is_complete;
    bool is_draining;
    uint64_t position;    /* Of the last record that this copy has. */
    uint64_t serve_at_ms; /* When the lease of the previous primary has expired. */

    /* On the primary. */
    uint64_t committed_position;
    size_t follower_count;
    shoal_follower followers[SHOAL_SHARD_COPIES_MAX - 1];
} shoal_replica_protocol;

/* `protocol` is zeroed before the first call. `config` must include the copy `copy_id`. Ignores a
 * `config` of an earlier epoch. */
void shoal_replica_protocol_configure(shoal_replica_protocol *protocol, uint64_t copy_id,
                                      const Shoal__ShardConfig *config);

bool shoal_replica_protocol_is_primary(const shoal_replica_protocol *protocol);
bool shoal_replica_protocol_may_serve(const shoal_replica_protocol *protocol, uint64_t now_ms);

/* ---- The primary ---- */

/* The log has grown to `position`. */
void shoal_replica_protocol_on_append(shoal_replica_protocol *protocol, uint64_t position);

/* Returns nullptr unless this copy is the primary, and `copy_id` one of its backups. The result is
 * valid until the next configuration. */
shoal_follower *shoal_replica_protocol_find_follower(shoal_replica_protocol *protocol,
                                                     uint64_t copy_id);

/* The copy for `follower`, which is not counted yet, begins with the record at `position`. */
void shoal_replica_protocol_on_copy_start(shoal_follower *follower, uint64_t position);

/* `follower` has applied the records up to `position`. */
void shoal_replica_protocol_on_ack(shoal_replica_protocol *protocol, shoal_follower *follower,
                                   uint64_t position);

/* Returns the last position that may be sent to `follower`. */
uint64_t shoal_replica_protocol_get_send_limit(const shoal_replica_protocol *protocol,
                                               const shoal_follower *follower);

/* Returns the last position that `follower` need not keep for the backups after it. */
uint64_t shoal_replica_protocol_get_discard_position(const shoal_replica_protocol *protocol,
                                                     const shoal_follower *follower);

/* Adds `elapsed_ms` to the silence of each follower that has something to acknowledge. */
void shoal_replica_protocol_on_tick(shoal_replica_protocol *protocol, uint64_t elapsed_ms);

/* Returns whether the shard may be handed over, given that the log has stopped growing. */
bool shoal_replica_protocol_is_drained(const shoal_replica_protocol *protocol);

/* ---- A backup ---- */

bool shoal_replica_protocol_accepts(const shoal_replica_protocol *protocol, uint64_t primary_id);

/* The record at `position` was applied. `ends_copy` is whether it is the last of a copy. */
void shoal_replica_protocol_on_apply(shoal_replica_protocol *protocol, uint64_t position,
                                     bool ends_copy, uint64_t now_ms);

#endif
