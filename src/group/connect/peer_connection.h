/* A socket to another member, with its TLS session if it has one. */
#ifndef SHOAL_GROUP_CONNECT_PEER_CONNECTION_H
#define SHOAL_GROUP_CONNECT_PEER_CONNECTION_H

#include "rpc/tls/session.h"

/* The result of a handshake. Its owner frees it with shoal_peer_connection_close. */
typedef struct shoal_peer_connection {
    int socket;             /* -1 if the connection attempt failed. */
    int memory_fd;          /* The shared memory passed by the initiator, or -1. */
    bool is_exhausted;      /* The attempt failed for lack of local descriptors or memory. */
    shoal_tls_session *tls; /* nullptr for plain text. */
} shoal_peer_connection;

/* Returns SHOAL_RESOURCE_EXHAUSTED if `connection->is_exhausted`. */
[[nodiscard]] shoal_code shoal_peer_connection_check(const shoal_peer_connection *connection,
                                                     shoal_error *error);

/* Closes both descriptors and frees the session. */
void shoal_peer_connection_close(shoal_peer_connection *connection);

/* Both return what sendmsg() and recv() do. Under TLS the contracts of rpc/tls/session.h apply. */
ssize_t shoal_peer_connection_send(const shoal_peer_connection *connection,
                                   const struct iovec *slices, size_t count);
ssize_t shoal_peer_connection_receive(const shoal_peer_connection *connection, void *buffer,
                                      size_t size_bytes);

#endif
