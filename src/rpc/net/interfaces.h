/* The addresses of this host's network interfaces, whether they are up or down. */
#ifndef SHOAL_RPC_NET_INTERFACES_H
#define SHOAL_RPC_NET_INTERFACES_H

#include "rpc/net/address.h"

typedef void shoal_interface_visitor(void *context, const shoal_address *address);

/* Calls `visit` for each IPv4 and IPv6 address. Fails with SHOAL_UNAVAILABLE. */
[[nodiscard]] shoal_code shoal_interfaces_for_each(shoal_interface_visitor *visit, void *context,
                                                   shoal_error *error);

/* Sets `*out` to whether `address` is a loopback address or that of an interface. Unlike
 * shoal_address_is_local, it reports a failure and does not depend on ip_nonlocal_bind. */
[[nodiscard]] shoal_code shoal_interfaces_contain(const shoal_address *address, bool *out,
                                                  shoal_error *error);

#endif
