#include "rpc/net/socket.h"

#include <errno.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory_limit.h"

constexpr int KEEPALIVE_IDLE_S = 30;
constexpr int KEEPALIVE_INTERVAL_S = 5;
constexpr int KEEPALIVE_PROBES = 6;
constexpr uint64_t KEEPALIVE_SECONDS_MAX = 32767;

/* Socket buffers count toward a cgroup's memory. Under a limit, a socket's unsent bytes are bounded
 * by this fraction of it. Bytes in flight are not bounded, so throughput is unaffected. */
constexpr size_t UNSENT_BYTES_DIVISOR = 1024;
constexpr size_t UNSENT_BYTES_MIN = 128 * SHOAL_KIB;

static int open_socket(const shoal_address *address)
{
    return socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* A socket works without any of the options set in this file, so errors are ignored. */
static void set_option(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}

static void tune_for_peer(int fd, const shoal_address *peer)
{
    /* Loopback has no congestion, and an algorithm that paces, such as BBR, only delays large
     * messages. Reno is the one algorithm that unprivileged processes may always select. */
    if (shoal_address_is_loopback(peer)) {
        (void)setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno" - 1);
    }
    size_t unsent_bytes = shoal_memory_get_limit() / UNSENT_BYTES_DIVISOR;
    if (unsent_bytes < INT_MAX) {
        set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
                   (int)shoal_max(unsent_bytes, UNSENT_BYTES_MIN));
    }
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
}

void shoal_socket_set_user_timeout(int fd, uint64_t timeout_ms)
{
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)shoal_min(timeout_ms, INT_MAX));
}

void shoal_socket_set_keepalive(int fd, uint64_t timeout_ms)
{
    int interval_s = (int)shoal_max(1, shoal_min(timeout_ms / 1000 / 4, KEEPALIVE_SECONDS_MAX));
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, interval_s);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval_s);
}

bool shoal_socket_is_unreachable(int fd, uint64_t timeout_ms)
{
    struct tcp_info info;
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_retransmits > 0 || info.tcpi_probes > 1) &&
           info.tcpi_last_ack_recv >= timeout_ms;
}

/* Sets `error` from errno, and closes `fd` if it is open. */
static shoal_code close_with_error(int fd, const char *action, const shoal_address *address,
                                   shoal_error *error)
{
    int errno_value = errno;
    if (fd >= 0) {
        close(fd);
    }
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    return shoal_fail_errno(error, errno_value, "cannot %s %s", action,
                            shoal_address_format(address, text));
}

static shoal_code open_listening_socket(const shoal_address *address, bool reuses_port, int *out,
                                        shoal_error *error)
{
    shoal_address local = *address;
    int fd = open_socket(&local);
    if (fd < 0 && errno == EAFNOSUPPORT && shoal_address_is_wildcard(address)) {
        shoal_address_from_host("0.0.0.0", shoal_address_get_port(address), &local);
        fd = open_socket(&local);
    }
    if (fd < 0) {
        return close_with_error(fd, "listen on", &local, error);
    }

    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(fd, SOL_SOCKET, SO_REUSEPORT, reuses_port);
    if (local.any.sa_family == AF_INET6) {
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if (bind(fd, &local.any, shoal_address_get_size(&local)) != 0 || listen(fd, SOMAXCONN) != 0) {
        return close_with_error(fd, "listen on", &local, error);
    }
    *out = fd;
    return SHOAL_OK;
}

shoal_code shoal_socket_listen(const shoal_address *address, int *out, shoal_error *error)
{
    return open_listening_socket(address, false, out, error);
}

shoal_code shoal_socket_listen_reserved(const shoal_address *address, int *out, shoal_error *error)
{
    /* SO_REUSEPORT is set only if needed, since it lets this user's next server share the port. */
    return shoal_socket_listen(address, out, nullptr) == SHOAL_OK
               ? SHOAL_OK
               : open_listening_socket(address, true, out, error);
}

shoal_code shoal_socket_connect(const shoal_address *address, int *out, shoal_error *error)
{
    int fd = open_socket(address);
    if (fd < 0) {
        return close_with_error(fd, "connect to", address, error);
    }

    tune_for_peer(fd, address);
    /* This lets a server bind the ephemeral port that the kernel selects for this socket. */
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (connect(fd, &address->any, shoal_address_get_size(address)) != 0 && errno != EINPROGRESS) {
        return close_with_error(fd, "connect to", address, error);
    }
    *out = fd;
    return SHOAL_OK;
}

int shoal_socket_get_error(int fd)
{
    int errno_value = 0;
    socklen_t size = sizeof errno_value;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &errno_value, &size) == 0 ? errno_value : errno;
}

void shoal_socket_tune(int fd)
{
    shoal_address peer = shoal_socket_get_peer_address(fd);
    tune_for_peer(fd, &peer);
}

shoal_address shoal_socket_get_local_address(int fd)
{
    shoal_address address = {.v6 = {}};
    (void)getsockname(fd, &address.any, &(socklen_t){sizeof address});
    return address;
}

shoal_address shoal_socket_get_peer_address(int fd)
{
    shoal_address address = {.v6 = {}};
    (void)getpeername(fd, &address.any, &(socklen_t){sizeof address});
    return address;
}

bool shoal_socket_is_within_host(int fd, const shoal_address *peer)
{
    if (shoal_address_is_loopback(peer)) {
        return true;
    }
    shoal_address local = shoal_socket_get_local_address(fd);
    return local.any.sa_family != AF_UNSPEC && peer->any.sa_family != AF_UNSPEC &&
           (shoal_address_is_loopback(&local) || shoal_address_is_same_host(&local, peer));
}
