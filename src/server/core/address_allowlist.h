/* The other hosts whose users may all connect to a server, if they cannot be identified: the
 * cluster's hosts and the --allow entries. This module does no I/O; the acceptor resolves the host
 * names. */
#ifndef SHOAL_SERVER_CORE_ADDRESS_ALLOWLIST_H
#define SHOAL_SERVER_CORE_ADDRESS_ALLOWLIST_H

#include "rpc/net/address.h"
#include "server/core/cluster.h"

typedef struct shoal_address_allowlist {
    shoal_cidr *networks;
    size_t network_count;
    char **host_names; /* Sorted, without duplicates. */
    size_t host_name_count;
} shoal_address_allowlist;

/* Each entry of `allow` is a CIDR block, an address or a host name. Fails if an entry or an address
 * in `cluster` cannot be parsed. The caller clears `allowlist`, on failure too. */
[[nodiscard]] shoal_code shoal_address_allowlist_init(shoal_address_allowlist *allowlist,
                                                      const shoal_cluster *cluster,
                                                      const char *const *allow, size_t allow_count,
                                                      shoal_error *error);

/* `allowlist` may be zero-initialized, or one whose init failed. */
void shoal_address_allowlist_clear(shoal_address_allowlist *allowlist);

/* Returns whether `peer` is in one of `networks`. Ignores `host_names`. */
bool shoal_address_allowlist_contains(const shoal_address_allowlist *allowlist,
                                      const shoal_address *peer);

#endif
