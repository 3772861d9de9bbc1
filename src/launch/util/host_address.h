/* The addresses at which other hosts can reach this one. */
#ifndef SHOAL_LAUNCH_UTIL_HOST_ADDRESS_H
#define SHOAL_LAUNCH_UTIL_HOST_ADDRESS_H

#include "rpc/net/address.h"

/* Writes to `out` the address to connect to for a socket that listens on the numeric `address`.
 * That is `address` itself unless it is a wildcard, which is replaced by this host's first address,
 * or by 127.0.0.1 if there is none. */
void shoal_host_get_reachable_address(const char *address, char out[SHOAL_HOST_PORT_TEXT_BYTES]);

#endif
