/* Finds the primary of a replicated shard by asking the job's servers. A server that does not reply
 * delays no other. It belongs to one loop. */
#ifndef SHOAL_CLIENT_SHARD_LOCATOR_H
#define SHOAL_CLIENT_SHARD_LOCATOR_H

#include "base/limits.h"
#include "proto/eager.pb-c.h"
#include "rpc/grpc/channel.h"

typedef struct shoal_shard_locator shoal_shard_locator;

typedef struct shoal_locator_peer {
    shoal_shard_locator *locator;
    char address[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_channel *channel;
    shoal_call *call;
} shoal_locator_peer;

struct shoal_shard_locator {
    uv_loop_t *loop;
    const char *target; /* The address of the shard's own task. */

    /* Called for each reply. `has_moved` is whether it has changed `address`. */
    void (*on_reply)(shoal_shard_locator *locator, bool has_moved);

    char address[SHOAL_HOST_PORT_TEXT_BYTES]; /* Of the primary. Initially `target`. */
    uint64_t epoch;                           /* 0 until a location is known. */
    uint32_t shard;

    size_t peer_count, next_peer;
    shoal_locator_peer peers[SHOAL_SHARD_PEERS_MAX];
};

/* `target` must outlive the locator. */
void shoal_shard_locator_init(shoal_shard_locator *locator, uv_loop_t *loop, const char *target,
                              void (*on_reply)(shoal_shard_locator *locator, bool has_moved));

/* Sets the servers to ask: as many of `addresses` as fit, in cyclic order from index `first`. */
void shoal_shard_locator_set_peers(shoal_shard_locator *locator, const char *const *addresses,
                                   size_t count, size_t first);

/* Adopts the shard, epoch and peers of `location`, but not its address. */
void shoal_shard_locator_learn(shoal_shard_locator *locator,
                               const Shoal__Tf__ShardLocation *location);

/* Creates a channel to `address`, which is encrypted if one to `target` would be. */
[[nodiscard]] shoal_code shoal_shard_locator_open_channel(const shoal_shard_locator *locator,
                                                          const char *address, shoal_channel **out,
                                                          shoal_error *error);

/* Asks the next few peers that have no request pending. */
void shoal_shard_locator_poll(shoal_shard_locator *locator);

/* Cancels all requests, and closes their connections. */
void shoal_shard_locator_stop(shoal_shard_locator *locator);

#endif
