/* Finds the Unix user who owns a TCP connection's client socket, in the kernel's table for this
 * network namespace. */
#ifndef SHOAL_RPC_NET_SOCKET_TABLE_H
#define SHOAL_RPC_NET_SOCKET_TABLE_H

#include <sys/types.h>

#include "rpc/net/address.h"

/* Sets `*out` to the owner of the socket that is connected from `client` to `server`. It
 * needs one free file descriptor.
 *
 * Returns SHOAL_NOT_FOUND only if `client` is an address of another host. Any other error means
 * that the owner is unknown, as it is for a socket that has been closed.
 *
 * Another user may reuse the addresses once the connection is reset. So the result is valid only if
 * the server's socket is still connected afterwards. */
[[nodiscard]] shoal_code shoal_socket_table_find_owner(const shoal_address *client,
                                                       const shoal_address *server, uid_t *out,
                                                       shoal_error *error);

#endif
