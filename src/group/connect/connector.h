/* Opens and accepts authenticated connections between members. It runs on the driver client's
 * thread, so handshakes complete while the program computes, and unauthenticated peers never reach
 * a call. Established connections are queued until shoal_connector_take. */
#ifndef SHOAL_GROUP_CONNECT_CONNECTOR_H
#define SHOAL_GROUP_CONNECT_CONNECTOR_H

#include "group/connect/handshake.h"
#include "group/connect/peer_address.h"
#include "group/connect/peer_connection.h"
#include "rpc/net/loop.h"
#include "rpc/tls/policy.h"

typedef struct shoal_connector shoal_connector;

typedef struct shoal_connector_options {
    shoal_loop *loop;
    const shoal_secret *secret;
    shoal_encryption encryption;
    const uint64_t *timeout_ms; /* Handshake timeout. Read on the loop's thread. */
    /* Called on the loop's thread after a connection for `group` is queued. */
    void (*on_connection)(void *context, uint64_t group);
    void *context;
} shoal_connector_options;

/* Listens on `peer_address`, the local member's, and sets its port. This function and
 * shoal_connector_free must run on the loop's thread; the others are thread-safe. */
[[nodiscard]] shoal_code shoal_connector_new(const shoal_connector_options *options,
                                             shoal_peer_address *peer_address,
                                             shoal_connector **out, shoal_error *error);
void shoal_connector_free(shoal_connector *connector);

/* Starts connecting to `peer`. The result, even a failure, is queued under `key`. If `memory_fd` is
 * not -1, the peer must be on this host, and receives a duplicate of it. */
[[nodiscard]] shoal_code shoal_connector_connect(shoal_connector *connector,
                                                 const shoal_link_key *key,
                                                 const shoal_peer_address *peer, int memory_fd,
                                                 shoal_error *error);

/* Moves the connection queued under `key` to `*out`. Returns false if there is none yet. */
bool shoal_connector_take(shoal_connector *connector, const shoal_link_key *key,
                          shoal_peer_connection *out);

/* Closes the queued connections of `group`: those for collectives of epochs before `epoch`, or all
 * of them if `epoch` is UINT64_MAX. */
void shoal_connector_purge(shoal_connector *connector, uint64_t group, uint64_t epoch);

#endif
