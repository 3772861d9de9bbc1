#include "group/connect/peer_connection.h"

#include <sys/socket.h>

#include "base/error.h"
#include "group/os/fork_guard.h"

shoal_code shoal_peer_connection_check(const shoal_peer_connection *connection, shoal_error *error)
{
    if (connection->is_exhausted) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "no descriptors or memory left for a link to another member");
    }
    return SHOAL_OK;
}

void shoal_peer_connection_close(shoal_peer_connection *connection)
{
    shoal_tls_session_free(connection->tls);
    shoal_fork_close_fd(connection->socket);
    shoal_fork_close_fd(connection->memory_fd);
    *connection = (shoal_peer_connection){.socket = -1, .memory_fd = -1};
}

ssize_t shoal_peer_connection_send(const shoal_peer_connection *connection,
                                   const struct iovec *slices, size_t count)
{
    if (connection->tls != nullptr) {
        return shoal_tls_session_send(connection->tls, slices, count);
    }
    struct msghdr message = {.msg_iov = (struct iovec *)slices, .msg_iovlen = count};
    return sendmsg(connection->socket, &message, MSG_NOSIGNAL);
}

ssize_t shoal_peer_connection_receive(const shoal_peer_connection *connection, void *buffer,
                                      size_t size_bytes)
{
    return connection->tls != nullptr
               ? shoal_tls_session_receive(connection->tls, &(struct iovec){buffer, size_bytes}, 1)
               : recv(connection->socket, buffer, size_bytes, 0);
}
