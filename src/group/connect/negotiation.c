#include "group/connect/negotiation.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "group/os/fork_guard.h"

/* Includes the version of the link protocol, as the purpose strings in handshake.c do. */
static const char TLS_PROTOCOL[] = "link 2";

void shoal_negotiation_init(shoal_negotiation *negotiation, shoal_peer_connection *connection,
                            const shoal_secret *secret, const shoal_link_key *key)
{
    *negotiation =
        (shoal_negotiation){.connection = connection, .stage = SHOAL_NEGOTIATION_LINK_HANDSHAKE};
    shoal_handshake_init(&negotiation->handshake, secret, key);
}

void shoal_negotiation_request_tls(shoal_negotiation *negotiation)
{
    negotiation->stage = SHOAL_NEGOTIATION_TLS_HANDSHAKE;
}

void shoal_negotiation_accept_tls(shoal_negotiation *negotiation, bool is_required)
{
    negotiation->stage = SHOAL_NEGOTIATION_DETECT_TLS;
    negotiation->requires_tls = is_required;
}

static shoal_negotiation_status detect_tls(shoal_negotiation *negotiation)
{
    shoal_tls_detection detection = shoal_tls_detect(negotiation->connection->socket);
    if (detection == SHOAL_TLS_DETECTION_PENDING) {
        return SHOAL_NEGOTIATION_AWAITS_READABLE;
    }
    if (detection == SHOAL_TLS_DETECTION_PLAIN_TEXT && negotiation->requires_tls) {
        return SHOAL_NEGOTIATION_FAILED;
    }
    negotiation->stage = detection == SHOAL_TLS_DETECTION_TLS ? SHOAL_NEGOTIATION_TLS_HANDSHAKE
                                                              : SHOAL_NEGOTIATION_LINK_HANDSHAKE;
    return SHOAL_NEGOTIATION_COMPLETE;
}

static shoal_negotiation_status advance_tls_handshake(shoal_negotiation *negotiation)
{
    shoal_peer_connection *connection = negotiation->connection;
    const shoal_tls_options options = {.secret = negotiation->handshake.secret,
                                       .protocol = TLS_PROTOCOL,
                                       .is_client = negotiation->handshake.is_initiator};
    if (connection->tls == nullptr &&
        shoal_tls_session_new(connection->socket, &options, &connection->tls, nullptr) !=
            SHOAL_OK) {
        connection->is_exhausted = true;
        return SHOAL_NEGOTIATION_FAILED;
    }
    shoal_tls_progress progress;
    if (shoal_tls_session_handshake(connection->tls, &progress, nullptr) != SHOAL_OK) {
        return SHOAL_NEGOTIATION_FAILED;
    }
    if (progress != SHOAL_TLS_ESTABLISHED) {
        return progress == SHOAL_TLS_AWAITS_READABLE ? SHOAL_NEGOTIATION_AWAITS_READABLE
                                                     : SHOAL_NEGOTIATION_AWAITS_WRITABLE;
    }
    shoal_handshake_set_encrypted(&negotiation->handshake);
    negotiation->stage = SHOAL_NEGOTIATION_LINK_HANDSHAKE;
    return SHOAL_NEGOTIATION_COMPLETE;
}

/* Sends or receives part of the current phase. The shared-memory descriptor is attached to the
 * RESPONSE, after the acceptor has authenticated. */
static ssize_t transfer_handshake_bytes(shoal_negotiation *negotiation)
{
    shoal_peer_connection *connection = negotiation->connection;
    bool sends = shoal_handshake_is_sending(&negotiation->handshake);
    struct iovec bytes;
    bytes.iov_base = shoal_handshake_get_buffer(&negotiation->handshake, &bytes.iov_len);
    if (connection->tls != nullptr) {
        return sends ? shoal_tls_session_send(connection->tls, &bytes, 1)
                     : shoal_tls_session_receive(connection->tls, &bytes, 1);
    }
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};

    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    struct cmsghdr *rights = (struct cmsghdr *)(void *)control;
    if (negotiation->handshake.phase == SHOAL_HANDSHAKE_RESPONSE &&
        sends == (connection->memory_fd >= 0)) {
        message.msg_control = control;
        message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    if (sends) {
        *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &connection->memory_fd, sizeof(int));
        return sendmsg(connection->socket, &message, MSG_NOSIGNAL);
    }

    ssize_t received = recvmsg(connection->socket, &message, MSG_CMSG_CLOEXEC);
    if (received > 0 && rights->cmsg_type == SCM_RIGHTS) {
        memcpy(&connection->memory_fd, CMSG_DATA(rights), sizeof(int));
        shoal_fork_guard_fd(connection->memory_fd);
    }
    return received;
}

static shoal_negotiation_status advance_link_handshake(shoal_negotiation *negotiation)
{
    shoal_handshake *handshake = &negotiation->handshake;
    shoal_handshake_phase final_phase =
        handshake->is_initiator ? SHOAL_HANDSHAKE_DONE : SHOAL_HANDSHAKE_ACK;
    while (handshake->phase != final_phase) {
        ssize_t transferred = transfer_handshake_bytes(negotiation);
        if (transferred < 0 && errno == EAGAIN) {
            return shoal_handshake_is_sending(handshake) ? SHOAL_NEGOTIATION_AWAITS_WRITABLE
                                                         : SHOAL_NEGOTIATION_AWAITS_READABLE;
        }
        if (transferred <= 0 || !shoal_handshake_advance(handshake, (size_t)transferred)) {
            return SHOAL_NEGOTIATION_FAILED;
        }
    }
    return SHOAL_NEGOTIATION_COMPLETE;
}

shoal_negotiation_status shoal_negotiation_advance(shoal_negotiation *negotiation)
{
    shoal_negotiation_status status = SHOAL_NEGOTIATION_COMPLETE;
    if (negotiation->stage == SHOAL_NEGOTIATION_DETECT_TLS) {
        status = detect_tls(negotiation);
    }
    if (negotiation->stage == SHOAL_NEGOTIATION_TLS_HANDSHAKE) {
        status = advance_tls_handshake(negotiation);
    }
    if (negotiation->stage == SHOAL_NEGOTIATION_LINK_HANDSHAKE) {
        status = advance_link_handshake(negotiation);
    }
    return status;
}

bool shoal_negotiation_has_valid_hello(const shoal_negotiation *negotiation)
{
    const shoal_tls_session *tls = negotiation->connection->tls;
    return tls != nullptr ? shoal_tls_session_has_valid_hello(tls)
                          : negotiation->handshake.phase != SHOAL_HANDSHAKE_HELLO;
}
