#include "control/voucher.h"

#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "rpc/net/interfaces.h"
#include "rpc/net/socket_table.h"

static void add_address(void *context, const shoal_address *address)
{
    shoal_voucher_addresses *addresses = context;
    if (addresses->count < SHOAL_VOUCHER_ADDRESSES_MAX && !shoal_address_is_loopback(address)) {
        char *text = addresses->storage[addresses->count];
        shoal_address_format_host(address, text);
        addresses->items[addresses->count++] = text;
    }
}

shoal_code shoal_voucher_list_addresses(shoal_voucher_addresses *out, shoal_error *error)
{
    out->count = 0;
    return shoal_interfaces_for_each(add_address, out, error);
}

static shoal_code find_owner(const Shoal__OwnerQuery *query, uid_t *out, shoal_error *error)
{
    shoal_address client, server;
    SHOAL_TRY(shoal_address_parse(query->client_address, &client, error));
    SHOAL_TRY(shoal_address_parse(query->server_address, &server, error));
    return shoal_socket_table_find_owner(&client, &server, out, error);
}

Shoal__OwnerReply shoal_voucher_answer_query(const Shoal__OwnerQuery *query,
                                             char text[SHOAL_USER_NAME_BYTES])
{
    Shoal__OwnerReply reply = SHOAL__OWNER_REPLY__INIT;
    reply.id = query->id;
    reply.text = text;
    text[0] = '\0';
    uid_t uid;
    shoal_error error;
    shoal_code code = find_owner(query, &uid, &error);
    if (code == SHOAL_NOT_FOUND) {
        reply.result = SHOAL__OWNER_REPLY__RESULT__FOREIGN_HOST;
    } else if (code != SHOAL_OK) {
        reply.result = SHOAL__OWNER_REPLY__RESULT__UNKNOWN;
        snprintf(text, SHOAL_USER_NAME_BYTES, "%.*s", (int)SHOAL_USER_NAME_BYTES - 1,
                 error.message);
    } else if (uid == geteuid()) {
        reply.result = SHOAL__OWNER_REPLY__RESULT__JOB_USER;
    } else {
        reply.result = SHOAL__OWNER_REPLY__RESULT__OTHER_USER;
        shoal_user_get_name(uid, text);
    }
    return reply;
}
