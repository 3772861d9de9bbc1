#include "rpc/net/interfaces.h"

#include <errno.h>
#include <ifaddrs.h>
#include <string.h>

#include "base/error.h"

shoal_code shoal_interfaces_for_each(shoal_interface_visitor *visit, void *context,
                                     shoal_error *error)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "cannot list the network interfaces: %s",
                          strerror(errno));
    }
    for (const struct ifaddrs *entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
        sa_family_t family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
        if (family == AF_INET || family == AF_INET6) {
            shoal_address address = {.any.sa_family = family};
            memcpy(&address, entry->ifa_addr, shoal_address_get_size(&address));
            visit(context, &address);
        }
    }
    freeifaddrs(interfaces);
    return SHOAL_OK;
}

typedef struct address_search {
    const shoal_address *address;
    bool is_found;
} address_search;

static void compare_address(void *context, const shoal_address *address)
{
    address_search *search = context;
    search->is_found |= shoal_address_is_same_host(search->address, address);
}

shoal_code shoal_interfaces_contain(const shoal_address *address, bool *out, shoal_error *error)
{
    address_search search = {address, shoal_address_is_loopback(address)};
    if (!search.is_found) {
        SHOAL_TRY(shoal_interfaces_for_each(compare_address, &search, error));
    }
    *out = search.is_found;
    return SHOAL_OK;
}
