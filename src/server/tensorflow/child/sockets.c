/* TensorFlow's server listens on all interfaces, accepts every peer, and cannot be given a socket.
 * An executable's symbols take precedence over libc's in every library that it loads, so this file
 * interposes the four functions with which gRPC listens. This process never opens a port: if
 * TensorFlow accepted by other means, it would get no connections instead of unfiltered ones. */
#include "server/tensorflow/child/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "server/tensorflow/child/protocol.h"

#define INTERPOSED __attribute__((visibility("default")))

static thread_local bool is_capturing;
static bool has_captured;
static uint16_t reported_port;

void shoal_sockets_begin_capture(uint16_t port)
{
    reported_port = port;
    is_capturing = true;
}

bool shoal_sockets_end_capture(void)
{
    is_capturing = false;
    return has_captured;
}

static bool is_channel(int fd)
{
    struct stat fd_status;
    struct stat channel_status;
    return fstat(fd, &fd_status) == 0 && fstat(SHOAL_CHILD_CHANNEL_FD, &channel_status) == 0 &&
           fd_status.st_dev == channel_status.st_dev && fd_status.st_ino == channel_status.st_ino;
}

static bool is_wildcard(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6) {
        return IN6_IS_ADDR_UNSPECIFIED(&((const struct sockaddr_in6 *)address)->sin6_addr);
    }
    return address->sa_family == AF_INET &&
           ((const struct sockaddr_in *)address)->sin_addr.s_addr == INADDR_ANY;
}

INTERPOSED int bind(int fd, const struct sockaddr *addr, socklen_t len)
{
    if (is_capturing && is_wildcard(addr)) {
        has_captured = dup3(SHOAL_CHILD_CHANNEL_FD, fd, O_CLOEXEC) == fd;
        return has_captured ? 0 : -1;
    }
    return (int)syscall(SYS_bind, fd, addr, len);
}

INTERPOSED int listen(int fd, int n)
{
    if (is_channel(fd)) {
        return 0;
    }
    if (is_capturing) {
        errno = EPERM;
        return -1;
    }
    return (int)syscall(SYS_listen, fd, n);
}

INTERPOSED int getsockname(int fd, struct sockaddr *addr, socklen_t *len)
{
    struct sockaddr_in reported = {.sin_family = AF_INET, .sin_port = htons(reported_port)};
    if (!is_channel(fd) || *len < sizeof reported) {
        return (int)syscall(SYS_getsockname, fd, addr, len);
    }
    memcpy(addr, &reported, sizeof reported);
    *len = sizeof reported;
    return 0;
}

INTERPOSED int accept4(int fd, struct sockaddr *addr, socklen_t *len, int flags)
{
    if (!is_channel(fd)) {
        return (int)syscall(SYS_accept4, fd, addr, len, flags);
    }
    for (;;) {
        shoal_fd_message message;
        shoal_fd_message_init(&message);
        ssize_t received = recvmsg(fd, &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (received < 0) {
            return -1;
        }
        if (received == 0) {
            _exit(0);
        }

        /* The kernel drops the descriptor at RLIMIT_NOFILE, and the peer may have disconnected. */
        const struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        if (rights != nullptr) {
            int connection;
            memcpy(&connection, CMSG_DATA(rights), sizeof connection);
            if (addr == nullptr || getpeername(connection, addr, len) == 0) {
                return connection;
            }
            close(connection);
        }
    }
}
