#include "launch/agent/port_reservation.h"

#include <errno.h>
#include <unistd.h>

#include "rpc/net/socket.h"

shoal_code shoal_port_reserve(int *fd, uint32_t *port, shoal_error *error)
{
    shoal_address address = {.v6.sin6_family = AF_INET6};
    int socket_fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (socket_fd >= 0) {
        setsockopt(socket_fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){}, sizeof(int));
    } else {
        address.any.sa_family = AF_INET;
        socket_fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    }
    shoal_address_set_port(&address, (uint16_t)*port);

    /* SO_REUSEPORT is set only after bind(), so that bind() selects an unused port. */
    if (socket_fd < 0 || bind(socket_fd, &address.any, shoal_address_get_size(&address)) != 0 ||
        setsockopt(socket_fd, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int)) != 0) {
        shoal_code code = shoal_fail_errno(error, errno, "cannot reserve a port for a task");
        if (socket_fd >= 0) {
            close(socket_fd);
        }
        return code;
    }
    address = shoal_socket_get_local_address(socket_fd);
    *fd = socket_fd;
    *port = shoal_address_get_port(&address);
    return SHOAL_OK;
}

void shoal_port_set_exclusive(int fd, bool is_exclusive)
{
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){!is_exclusive}, sizeof(int));
}

shoal_code shoal_port_listen(const char *address, int *fd, shoal_error *error)
{
    shoal_host_port target;
    SHOAL_TRY(shoal_host_port_parse(address, -1, &target, error));
    shoal_address parsed;
    if (!shoal_address_from_host(target.host, target.port, &parsed) ||
        !shoal_address_is_local(&parsed)) {
        shoal_address_from_host("", target.port, &parsed);
    }
    return shoal_socket_listen_reserved(&parsed, fd, error);
}
