/* A seeded simulation of replication. It runs the driver's shard table and each copy's protocol as
 * they ship, and models the rest: records hold new values, messages are delayed but stay in order,
 * and servers are killed, frozen and cut off from the driver. */
#ifndef SHOAL_TESTS_REPLICATION_SIMULATOR_WORLD_H
#define SHOAL_TESTS_REPLICATION_SIMULATOR_WORLD_H

#include "driver/shards/shard_table.h"
#include "server/replication/protocol.h"

constexpr uint32_t SERVERS_MAX = 4;
constexpr uint32_t CLIENT_COUNT = 4;
constexpr size_t LOG_WINDOW = 256; /* Records are kept in a ring. */
constexpr size_t INBOX_MAX = 256;

typedef enum planted_bug {
    BUG_NONE,
    BUG_EARLY_ACKNOWLEDGMENT, /* A reply does not wait for the commit. */
    BUG_NO_FENCING,           /* A copy goes on accepting a former primary's records. */
    BUG_NO_LEASE,             /* A read needs no lease. */
    BUG_NO_CHAIN_ORDER,       /* Records go to all backups at once. */
} planted_bug;

/* An update increments its shard's total and its client's count. */
typedef struct client_entry {
    uint64_t count;
    uint64_t last_op_number;
} client_entry;

typedef struct model_record {
    uint64_t position, created_ms;
    bool has_values, is_piece, ends_copy;
    uint32_t client;
    client_entry entry;
    uint64_t total;
} model_record;

/* The stream from a backup to its primary. It holds at most one message each way. */
typedef struct model_link {
    struct model_copy *primary; /* nullptr while it is closed. */
    uint64_t primary_id;
    uint64_t sent_position;
    bool has_frame, has_ack;
    model_record frame;
    uint64_t discard_position, ack_position;
} model_link;

typedef struct model_copy {
    shoal_replica_protocol protocol; /* Its `copy_id` is 0 if the copy does not exist. */
    uint32_t server, primary_server;
    uint64_t total;
    client_entry entries[CLIENT_COUNT];
    model_record log[LOG_WINDOW];
    uint64_t discarded_position;
    uint64_t lease_end_ms;
    uint64_t copy_follower_id;
    uint32_t next_piece;
    model_link link;
} model_copy;

typedef struct shard_snapshot {
    uint32_t index;
    shoal_shard shard;
} shard_snapshot;

typedef struct model_server {
    bool is_alive, is_frozen, is_cut_off;
    bool is_kill_requested; /* The driver has asked for its kill. */
    size_t inbox_first, inbox_end;
    shard_snapshot inbox[INBOX_MAX];
    model_copy copies[SERVERS_MAX];
} model_server;

typedef struct model_client {
    uint32_t shard;
    uint64_t op_number; /* Of its last update. */
    bool is_pending, is_read;
    uint64_t total_min; /* The highest total that any client had seen when the request began. */

    /* The copy that holds the reply, or nullptr. */
    model_copy *copy;
    uint64_t copy_id, reply_position, reply_total, reply_count;
} model_client;

typedef struct model_world {
    uint64_t random_state, now_ms;
    planted_bug bug;
    const char *violation;
    shoal_shard_table table;
    shoal_shard_server driver_servers[SERVERS_MAX];
    model_server servers[SERVERS_MAX];
    model_client clients[CLIENT_COUNT];
    uint64_t seen_totals[SERVERS_MAX];
    bool is_ending; /* No more failures or requests start. */
} model_world;

/* ---- world.c ---- */

/* Returns a description of the first violated invariant, or nullptr. */
const char *run_world(model_world *world, uint64_t seed, planted_bug bug);

uint32_t draw_below(model_world *world, uint32_t end);
void require_invariant(model_world *world, bool holds, const char *violation);
bool is_active(const model_world *world, uint32_t server);

/* ---- copies.c. Each function takes one step, if it can. ---- */

void configure_copy(model_world *world, uint32_t server, const shard_snapshot *snapshot);
void advance_link(model_world *world, model_copy *backup, uint32_t shard);
void continue_copy(model_world *world, model_copy *primary);
void advance_client(model_world *world, uint32_t index);

#endif
