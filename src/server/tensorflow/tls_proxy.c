#include "server/tensorflow/tls_proxy.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utlist.h>

#include "base/error.h"
#include "rpc/grpc/service.h"
#include "rpc/net/loop.h"
#include "rpc/tls/detector.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 20000;
constexpr size_t RELAY_BUFFER_BYTES = 128 * SHOAL_KIB;

/* One socket of a relay, and the plain text read from it: bytes [`start`, `end`) of `buffer`. */
typedef struct relay_side {
    int fd;
    shoal_tls_session *tls; /* nullptr on the server's side. */
    uv_poll_t poll;
    size_t start;
    size_t end;
    char buffer[RELAY_BUFFER_BYTES];
} relay_side;

typedef struct relay {
    shoal_tls_proxy *proxy;
    relay_side client;
    relay_side server; /* Its `fd` is -1 until the handshake is complete. */
    uv_timer_t handshake_timer;
    int open_handle_count;
    struct relay *prev, *next;
} relay;

struct shoal_tls_proxy {
    const shoal_secret *secret;
    shoal_tls_proxy_callback *on_connection;
    void *context;
    shoal_loop *loop;
    shoal_tls_detector detector;
    relay *relays;
};

static void on_handle_closed(uv_handle_t *handle)
{
    relay *self = handle->data;
    if (--self->open_handle_count == 0) {
        free(self);
    }
}

static void close_side(relay_side *side)
{
    if (side->fd >= 0) {
        uv_close((uv_handle_t *)&side->poll, on_handle_closed);
        shoal_tls_session_free(side->tls);
        close(side->fd);
    }
}

static void close_relay(relay *self)
{
    DL_DELETE(self->proxy->relays, self);
    close_side(&self->client);
    close_side(&self->server);
    uv_close((uv_handle_t *)&self->handshake_timer, on_handle_closed);
}

/* Takes ownership of `fd`, even on failure. */
static bool open_side(relay *self, relay_side *side, int fd)
{
    if (uv_poll_init_socket(self->handshake_timer.loop, &side->poll, fd) != 0) {
        close(fd);
        return false;
    }
    side->fd = fd;
    side->poll.data = self;
    self->open_handle_count++;
    return true;
}

static ssize_t fill_buffer(relay_side *side)
{
    struct iovec space = {side->buffer, sizeof side->buffer};
    ssize_t size_bytes = side->tls != nullptr ? shoal_tls_session_receive(side->tls, &space, 1)
                                              : recv(side->fd, space.iov_base, space.iov_len, 0);
    side->start = 0;
    side->end = size_bytes > 0 ? (size_t)size_bytes : 0;
    return size_bytes;
}

static ssize_t drain_buffer(relay_side *source, const relay_side *destination)
{
    struct iovec data = {source->buffer + source->start, source->end - source->start};
    ssize_t size_bytes = destination->tls != nullptr
                             ? shoal_tls_session_send(destination->tls, &data, 1)
                             : send(destination->fd, data.iov_base, data.iov_len, MSG_NOSIGNAL);
    source->start += size_bytes > 0 ? (size_t)size_bytes : 0;
    return size_bytes;
}

/* Forwards what is buffered, or else the result of one read, so that a busy connection cannot
 * starve the others. Returns false if either side is closed. */
static bool forward_data(relay_side *source, const relay_side *destination)
{
    ssize_t result = source->start == source->end ? fill_buffer(source) : 1;
    while (result > 0) {
        if (source->start < source->end) {
            result = drain_buffer(source, destination);
        } else if (source->tls != nullptr && shoal_tls_session_has_buffered_input(source->tls)) {
            result = fill_buffer(source);
        } else {
            return true;
        }
    }
    return result < 0 && errno == EAGAIN;
}

static void on_poll(uv_poll_t *poll, int status, int events);

static void update_poll(relay_side *side, const relay_side *other)
{
    int events = (side->start == side->end ? UV_READABLE : 0) |
                 (other->start < other->end ? UV_WRITABLE : 0);
    uv_poll_start(&side->poll, events, on_poll);
}

static bool connect_server(relay *self)
{
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) != 0) {
        return false;
    }
    uv_timer_stop(&self->handshake_timer);
    self->proxy->on_connection(self->proxy->context, fds[0]);
    return open_side(self, &self->server, fds[1]);
}

/* Returns false if the relay must close. */
static bool advance_relay(relay *self)
{
    if (self->server.fd < 0) {
        shoal_tls_progress progress;
        if (shoal_tls_session_handshake(self->client.tls, &progress, nullptr) != SHOAL_OK) {
            return false;
        }
        if (progress != SHOAL_TLS_ESTABLISHED) {
            uv_poll_start(&self->client.poll,
                          progress == SHOAL_TLS_AWAITS_READABLE ? UV_READABLE : UV_WRITABLE,
                          on_poll);
            return true;
        }
        if (!connect_server(self)) {
            return false;
        }
    }
    if (!forward_data(&self->server, &self->client) ||
        !forward_data(&self->client, &self->server)) {
        return false;
    }
    update_poll(&self->client, &self->server);
    update_poll(&self->server, &self->client);
    return true;
}

static void on_poll(uv_poll_t *poll, int status, int)
{
    relay *self = poll->data;
    if (status != 0 || !advance_relay(self)) {
        close_relay(self);
    }
}

static void on_handshake_timeout(uv_timer_t *timer)
{
    close_relay(timer->data);
}

static void start_relay(shoal_tls_proxy *proxy, int fd)
{
    relay *self = calloc(1, sizeof *self);
    if (self == nullptr) {
        close(fd);
        return;
    }
    self->proxy = proxy;
    self->client.fd = self->server.fd = -1;
    DL_APPEND(proxy->relays, self);
    uv_timer_init(shoal_loop_get_uv(proxy->loop), &self->handshake_timer);
    self->handshake_timer.data = self;
    self->open_handle_count = 1;
    uv_timer_start(&self->handshake_timer, on_handshake_timeout, HANDSHAKE_TIMEOUT_MS, 0);

    const shoal_tls_options options = {.secret = proxy->secret, .protocol = SHOAL_RPC_TLS_PROTOCOL};
    if (!open_side(self, &self->client, fd) ||
        shoal_tls_session_new(fd, &options, &self->client.tls, nullptr) != SHOAL_OK ||
        !advance_relay(self)) {
        close_relay(self);
    }
}

static void on_detected(void *context, int fd, shoal_tls_detection detection)
{
    shoal_tls_proxy *proxy = context;
    switch (detection) {
    case SHOAL_TLS_DETECTION_TLS:
        start_relay(proxy, fd);
        break;
    case SHOAL_TLS_DETECTION_PLAIN_TEXT:
        proxy->on_connection(proxy->context, fd);
        break;
    case SHOAL_TLS_DETECTION_PENDING:
        close(fd);
        break;
    }
}

shoal_code shoal_tls_proxy_start(const shoal_secret *secret,
                                 shoal_tls_proxy_callback *on_connection, void *context,
                                 shoal_tls_proxy **out, shoal_error *error)
{
    shoal_tls_proxy *proxy = malloc(sizeof *proxy);
    if (proxy == nullptr) {
        return shoal_fail_memory(error, "a TLS proxy");
    }
    *proxy =
        (shoal_tls_proxy){.secret = secret, .on_connection = on_connection, .context = context};
    shoal_code code = shoal_loop_start("shoal-tls", &proxy->loop, error);
    if (code != SHOAL_OK) {
        free(proxy);
        return code;
    }
    proxy->detector = (shoal_tls_detector){.loop = shoal_loop_get_uv(proxy->loop),
                                           .timeout_ms = HANDSHAKE_TIMEOUT_MS,
                                           .on_detected = on_detected,
                                           .context = proxy};
    *out = proxy;
    return SHOAL_OK;
}

typedef struct adopt_request {
    shoal_tls_proxy *proxy;
    int fd;
} adopt_request;

static void run_adopt_request(void *context)
{
    const adopt_request *request = context;
    shoal_tls_detector_add(&request->proxy->detector, request->fd);
}

void shoal_tls_proxy_adopt(shoal_tls_proxy *proxy, int fd)
{
    shoal_loop_call(proxy->loop, run_adopt_request, &(adopt_request){proxy, fd});
}

static void close_handles(void *context)
{
    shoal_tls_proxy *proxy = context;
    shoal_tls_detector_close(&proxy->detector);
    while (proxy->relays != nullptr) {
        close_relay(proxy->relays);
    }
}

void shoal_tls_proxy_stop(shoal_tls_proxy *proxy)
{
    if (proxy != nullptr) {
        shoal_loop_call(proxy->loop, close_handles, proxy);
        shoal_loop_stop(proxy->loop);
        free(proxy);
    }
}
