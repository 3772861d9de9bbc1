/* TCP sockets. All are non-blocking and close-on-exec. */
#ifndef SHOAL_RPC_NET_SOCKET_H
#define SHOAL_RPC_NET_SOCKET_H

#include "rpc/net/address.h"

/* Binds and listens, and sets `*out` to the socket. Port 0 selects a free port. "::" also accepts
 * IPv4, and falls back to 0.0.0.0 on a host without IPv6. The error message includes the
 * address. */
[[nodiscard]] shoal_code shoal_socket_listen(const shoal_address *address, int *out,
                                             shoal_error *error);

/* Like shoal_socket_listen(), but also succeeds on a port that another socket of this user has
 * bound with SO_REUSEPORT, as an agent's reservation has. */
[[nodiscard]] shoal_code shoal_socket_listen_reserved(const shoal_address *address, int *out,
                                                      shoal_error *error);

/* Starts to connect a socket with the options of shoal_socket_tune(), and sets `*out` to it. Once
 * it is writable, shoal_socket_get_error() returns the result. */
[[nodiscard]] shoal_code shoal_socket_connect(const shoal_address *address, int *out,
                                              shoal_error *error);

/* Returns the socket's pending errno value, or 0. */
int shoal_socket_get_error(int fd);

/* Sets TCP_NODELAY, and keepalive probes that detect the loss of an idle peer within a minute. */
void shoal_socket_tune(int fd);

/* Sets TCP_USER_TIMEOUT: the connection fails if sent data stays unacknowledged for `timeout_ms`.
 * It also fails if a live peer stops reading for that long. */
void shoal_socket_set_user_timeout(int fd, uint64_t timeout_ms);

/* Shortens the keepalive interval so that shoal_socket_is_unreachable() works with `timeout_ms`. */
void shoal_socket_set_keepalive(int fd, uint64_t timeout_ms);

/* Returns whether the peer's host has acknowledged nothing for `timeout_ms`, despite
 * retransmissions or probes. Call it only when nothing has been sent for that long. */
bool shoal_socket_is_unreachable(int fd, uint64_t timeout_ms);

/* Both return a zeroed address if the socket has none. */
shoal_address shoal_socket_get_local_address(int fd);
shoal_address shoal_socket_get_peer_address(int fd);

/* Returns whether the connection of `fd` to `peer` stays on this host, judging by its addresses.
 * Both ends get the same result, unless a proxy or NAT is between them. */
bool shoal_socket_is_within_host(int fd, const shoal_address *peer);

#endif
