/* The voucher's side of proto/vouching.proto: it tells a job's servers which user of this host
 * owns a connection. */
#ifndef SHOAL_CONTROL_VOUCHER_H
#define SHOAL_CONTROL_VOUCHER_H

#include "base/user.h"
#include "proto/vouching.pb-c.h"
#include "rpc/net/address.h"

/* Keeps the list within the size limit of a handshake. */
constexpr size_t SHOAL_VOUCHER_ADDRESSES_MAX = 512;

typedef struct shoal_voucher_addresses {
    size_t count;
    char *items[SHOAL_VOUCHER_ADDRESSES_MAX]; /* They point into `storage`. */
    char storage[SHOAL_VOUCHER_ADDRESSES_MAX][SHOAL_ADDRESS_TEXT_BYTES];
} shoal_voucher_addresses;

/* Lists the addresses of this host, except loopback and those beyond the limit. */
[[nodiscard]] shoal_code shoal_voucher_list_addresses(shoal_voucher_addresses *out,
                                                      shoal_error *error);

/* Returns the reply to `query`, whose `text` points to the argument `text`. */
Shoal__OwnerReply shoal_voucher_answer_query(const Shoal__OwnerQuery *query,
                                             char text[SHOAL_USER_NAME_BYTES]);

#endif
