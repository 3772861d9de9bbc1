#include "launch/agent/announcement_listener.h"

#include "base/error.h"
#include "rpc/net/socket.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 10000;

static void on_request(shoal_call *call, void *context, const void *envelope)
{
    const shoal_announcement_listener *self = context;
    shoal_call_finish(call, nullptr);
    self->on_announcement(self->context, ((const Shoal__FromAnnouncer *)envelope)->announcement);
}

static void on_accept(void *context, int fd, const shoal_address *)
{
    shoal_auth_server_adopt(((shoal_announcement_listener *)context)->server, fd);
}

shoal_code shoal_announcement_listener_open(shoal_announcement_listener *self, uv_loop_t *loop,
                                            shoal_address address, const shoal_secret *secret,
                                            shoal_encryption encryption, shoal_error *error)
{
    static const shoal_auth_method method = {&shoal_announcement_protocol, on_request};
    const shoal_auth_server_options options = {
        .methods = &method,
        .method_count = 1,
        .context = self,
        .secret = *secret,
        .encryption = encryption,
        .handshake_bytes_max = shoal_announcement_protocol.client_envelope_bytes_max,
        .handshake_timeout_ms = HANDSHAKE_TIMEOUT_MS,
        .calls_max = 1};
    SHOAL_TRY(shoal_auth_server_new(loop, &options, &self->server, error));
    int fd;
    shoal_address_set_port(&address, 0);
    SHOAL_TRY(shoal_socket_listen(&address, &fd, error));
    address = shoal_socket_get_local_address(fd);
    SHOAL_TRY(shoal_listener_new(loop, fd, on_accept, self, &self->listener, error));
    self->port = shoal_address_get_port(&address);
    return SHOAL_OK;
}

void shoal_announcement_listener_close(shoal_announcement_listener *self)
{
    if (self->listener != nullptr) {
        shoal_listener_close(self->listener);
    }
    shoal_auth_server_close(self->server);
    self->listener = nullptr;
    self->server = nullptr;
    self->port = 0;
}
