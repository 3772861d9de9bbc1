/* A member's endpoints: a TCP address, and an abstract Unix socket for peers on the same host. */
#ifndef SHOAL_GROUP_CONNECT_PEER_ADDRESS_H
#define SHOAL_GROUP_CONNECT_PEER_ADDRESS_H

#include "proto/member.pb-c.h"
#include "rpc/net/address.h"

typedef struct shoal_peer_address {
    uint64_t host_id; /* Equal for members that can share memory. */
    shoal_address address;
    char socket_name[40];
} shoal_peer_address;

/* Validates `message`, which may be nullptr, and converts it. */
[[nodiscard]] shoal_code shoal_peer_address_parse(const Shoal__PeerAddress *message,
                                                  shoal_peer_address *out, shoal_error *error);

/* Initializes the local member's address, with port 0. The IP address is `route`, the local end of
 * the driver connection, unless `interface` names an interface, an address or a network. If
 * `shares_memory` is false the host id is random, so all links use TCP. */
[[nodiscard]] shoal_code shoal_peer_address_init_local(const shoal_address *route,
                                                       const char *interface, bool shares_memory,
                                                       shoal_peer_address *out, shoal_error *error);

/* Each opens a listening socket. The TCP variant stores the bound port in `peer_address`. */
[[nodiscard]] shoal_code shoal_peer_address_listen_tcp(shoal_peer_address *peer_address, int *fd,
                                                       shoal_error *error);
[[nodiscard]] shoal_code shoal_peer_address_listen_local(const shoal_peer_address *peer_address,
                                                         int *fd, shoal_error *error);

/* Starts a non-blocking connect, to the Unix socket if `is_local` and otherwise over TCP. */
[[nodiscard]] shoal_code shoal_peer_address_connect(const shoal_peer_address *peer_address,
                                                    bool is_local, int *fd, shoal_error *error);

#endif
