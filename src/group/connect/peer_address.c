#include "group/connect/peer_address.h"

#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/secret.h"
#include "rpc/net/socket.h"

/* The kernel delays accept() of a TCP connection for this long, or until it sends data. */
constexpr int DEFER_ACCEPT_SECONDS = 30;

shoal_code shoal_peer_address_parse(const Shoal__PeerAddress *message, shoal_peer_address *out,
                                    shoal_error *error)
{
    if (message == nullptr || strlen(message->unix_socket) >= sizeof out->socket_name) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a PeerAddress is missing, or its unix_socket exceeds %zu bytes",
                          sizeof out->socket_name - 1);
    }
    out->host_id = message->host_id;
    snprintf(out->socket_name, sizeof out->socket_name, "%s", message->unix_socket);
    return shoal_address_parse(message->tcp_address, &out->address, error);
}

/* Hashes the boot id, network namespace and user id. Members can share memory if they have the same
 * user and can reach each other's abstract sockets, which are local to a network namespace. Virtual
 * machines cloned from one snapshot agree in all three, so the hash also covers `route`, the local
 * address of the connection to the driver. Returns false if /proc cannot be read. */
static bool compute_host_id(const shoal_address *route, uint64_t *host_id)
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file == nullptr) {
        return false;
    }
    char boot_id[40];
    struct stat network;
    bool is_known =
        fgets(boot_id, sizeof boot_id, file) != nullptr && stat("/proc/self/ns/net", &network) == 0;
    fclose(file);
    if (!is_known) {
        return false;
    }

    char route_text[SHOAL_ADDRESS_TEXT_BYTES];
    char text[96 + sizeof route_text];
    int length = snprintf(text, sizeof text, "%s %ju %u %s", boot_id, (uintmax_t)network.st_ino,
                          geteuid(), shoal_address_format_host(route, route_text));
    uint8_t hash[SHOAL_SHA256_BYTES];
    shoal_sha256(text, (size_t)length, hash);
    memcpy(host_id, hash, sizeof *host_id);
    return true;
}

/* Finds an address on `interface`, an interface name or a CIDR network. Prefers the address family
 * of `route`. */
static shoal_code find_interface(const char *interface, const shoal_address *route,
                                 shoal_address *out, shoal_error *error)
{
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0) {
        return shoal_fail_errno(error, errno, "cannot list the network interfaces");
    }
    shoal_cidr network;
    bool is_network = shoal_cidr_parse(interface, &network, nullptr) == SHOAL_OK;

    *out = (shoal_address){};
    for (struct ifaddrs *entry = entries;
         entry != nullptr && out->any.sa_family != route->any.sa_family; entry = entry->ifa_next) {
        int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
        if (family != AF_INET && family != AF_INET6) {
            continue;
        }
        shoal_address address = {};
        memcpy(&address, entry->ifa_addr,
               family == AF_INET ? sizeof address.v4 : sizeof address.v6);
        bool is_link_local = family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr);
        if (!is_link_local && (is_network ? shoal_cidr_contains(&network, &address)
                                          : strcmp(entry->ifa_name, interface) == 0)) {
            *out = address;
        }
    }
    freeifaddrs(entries);

    if (out->any.sa_family == AF_UNSPEC) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "this host has no address on the interface or in the network \"%s\" "
                          "(SHOAL_INTERFACE)",
                          interface);
    }
    return SHOAL_OK;
}

shoal_code shoal_peer_address_init_local(const shoal_address *route, const char *interface,
                                         bool shares_memory, shoal_peer_address *out,
                                         shoal_error *error)
{
    uint64_t random[2];
    shoal_random_bytes(random, sizeof random);
    snprintf(out->socket_name, sizeof out->socket_name, "shoal-%016" PRIx64, random[0]);
    if (!shares_memory || !compute_host_id(route, &out->host_id)) {
        out->host_id = random[1];
    }

    out->address = *route;
    if (interface != nullptr) {
        SHOAL_TRY(find_interface(interface, route, &out->address, error));
    }
    shoal_address_set_port(&out->address, 0);
    return SHOAL_OK;
}

shoal_code shoal_peer_address_listen_tcp(shoal_peer_address *peer_address, int *fd,
                                         shoal_error *error)
{
    SHOAL_TRY(shoal_socket_listen(&peer_address->address, fd, error));
    int seconds = DEFER_ACCEPT_SECONDS;
    setsockopt(*fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
    peer_address->address = shoal_socket_get_local_address(*fd);
    return SHOAL_OK;
}

static shoal_code open_unix_socket(const shoal_peer_address *peer_address, bool listens, int *out,
                                   shoal_error *error)
{
    /* An abstract name starts with a NUL byte, and its length is given by the address size. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(peer_address->socket_name);
    memcpy(address.sun_path + 1, peer_address->socket_name, length);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    const struct sockaddr *any = (const struct sockaddr *)&address;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot open a socket");
    }
    if (listens ? bind(fd, any, size) != 0 || listen(fd, SOMAXCONN) != 0
                : connect(fd, any, size) != 0) {
        shoal_code code =
            shoal_fail_errno(error, errno, "cannot %s @%s", listens ? "listen on" : "connect to",
                             peer_address->socket_name);
        close(fd);
        return code;
    }
    *out = fd;
    return SHOAL_OK;
}

shoal_code shoal_peer_address_listen_local(const shoal_peer_address *peer_address, int *fd,
                                           shoal_error *error)
{
    return open_unix_socket(peer_address, true, fd, error);
}

shoal_code shoal_peer_address_connect(const shoal_peer_address *peer_address, bool is_local,
                                      int *fd, shoal_error *error)
{
    return is_local ? open_unix_socket(peer_address, false, fd, error)
                    : shoal_socket_connect(&peer_address->address, fd, error);
}
