/* Blocking and asynchronous host name resolution. */
#ifndef SHOAL_RPC_NET_RESOLVE_H
#define SHOAL_RPC_NET_RESOLVE_H

#include <stddef.h>

#include <uv.h>

#include "rpc/net/address.h"

/* Addresses of a host beyond this count are ignored. */
constexpr size_t SHOAL_ADDRESSES_MAX = 32;

/* In the system's order of preference. */
typedef struct shoal_address_list {
    size_t count;
    shoal_address items[SHOAL_ADDRESSES_MAX];
} shoal_address_list;

/* Compares the addresses without their ports. */
bool shoal_address_list_contains(const shoal_address_list *addresses, const shoal_address *host);

/* Blocks. Sets `*out` to one or more distinct addresses, or fails with SHOAL_UNAVAILABLE. */
[[nodiscard]] shoal_code shoal_resolve_host(const char *host, uint16_t port,
                                            shoal_address_list *out, shoal_error *error);

/* An asynchronous shoal_resolve_host(). */
typedef struct shoal_lookup shoal_lookup;

/* Exactly one of `addresses` and `error` is nullptr. The lookup is no longer valid when this is
 * called, and must not be cancelled. */
typedef void shoal_lookup_callback(void *context, const shoal_address_list *addresses,
                                   const shoal_error *error);

/* On success, calls `on_done` once, in a later iteration of `loop`, unless the lookup is
 * cancelled. */
[[nodiscard]] shoal_code shoal_lookup_start(uv_loop_t *loop, const char *host, uint16_t port,
                                            shoal_lookup_callback *on_done, void *context,
                                            shoal_lookup **out, shoal_error *error);

/* Neither this function nor the loop waits for a slow name server. `lookup` may be nullptr. */
void shoal_lookup_cancel(shoal_lookup *lookup);

#endif
