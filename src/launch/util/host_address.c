#include "launch/util/host_address.h"

#include <stdio.h>
#include <string.h>

#include <uv.h>

#include "launch/util/string_list.h"

/* Appends the numeric addresses of all interfaces to `addresses`, IPv4 first. Skips loopback and
 * IPv6 link-local addresses. */
static void list_addresses(shoal_string_list *addresses)
{
    uv_interface_address_t *interfaces;
    int count;
    if (uv_interface_addresses(&interfaces, &count) != 0) {
        return;
    }
    const int families[] = {AF_INET, AF_INET6};
    for (size_t f = 0; f < SHOAL_COUNT_OF(families); f++) {
        for (int i = 0; i < count; i++) {
            shoal_address address = {.v6 = interfaces[i].address.address6};
            char text[SHOAL_ADDRESS_TEXT_BYTES];
            if (address.any.sa_family == families[f] && !interfaces[i].is_internal &&
                !(families[f] == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))) {
                shoal_string_list_add(addresses, shoal_address_format_host(&address, text));
            }
        }
    }
    uv_free_interface_addresses(interfaces, count);
}

void shoal_host_get_reachable_address(const char *address, char out[SHOAL_HOST_PORT_TEXT_BYTES])
{
    shoal_address bound;
    if (shoal_address_parse(address, &bound, nullptr) != SHOAL_OK ||
        !shoal_address_is_wildcard(&bound)) {
        snprintf(out, SHOAL_HOST_PORT_TEXT_BYTES, "%s", address);
        return;
    }
    shoal_string_list addresses = {};
    list_addresses(&addresses);
    bool has_usable_address = addresses.count > 0 && (bound.any.sa_family == AF_INET6 ||
                                                      strchr(addresses.items[0], ':') == nullptr);
    shoal_host_port_format(has_usable_address ? addresses.items[0] : "127.0.0.1",
                           shoal_address_get_port(&bound), out);
    shoal_string_list_free(&addresses);
}
