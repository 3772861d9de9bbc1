#include "group/connect/connector.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "base/error.h"
#include "group/connect/negotiation.h"
#include "group/os/fork_guard.h"
#include "rpc/net/listener.h"
#include "rpc/net/socket.h"
#include "rpc/net/timeout.h"

/* The limit on TCP connections that have not sent a valid HELLO. A member's HELLO arrives with its
 * connection (TCP_DEFER_ACCEPT), so such connections are rarely from members. */
constexpr unsigned UNAUTHENTICATED_MAX = 64;

enum {
    LISTENER_TCP,
    LISTENER_UNIX,
    LISTENER_COUNT
};

/* A finished connection attempt, queued for shoal_connector_take. */
typedef struct ready_connection {
    shoal_link_key key;
    shoal_peer_connection connection;
    struct ready_connection *prev, *next;
} ready_connection;

/* A handshake in progress. Accessed only on the loop's thread, once `start` is posted. */
typedef struct pending_connection {
    shoal_connector *connector;
    shoal_loop_task start;
    shoal_peer_address peer;
    shoal_negotiation negotiation;
    ready_connection *result; /* Preallocated, so that publishing the result cannot fail. */
    bool is_unauthenticated;
    uv_poll_t poll;
    uv_timer_t timer;
    uint64_t timer_remaining_ms;
    int open_handles;
    struct pending_connection *prev, *next;
} pending_connection;

struct shoal_connector {
    shoal_connector_options options;
    shoal_listener *listeners[LISTENER_COUNT];
    int listening_fds[LISTENER_COUNT];
    pending_connection *pending;
    unsigned unauthenticated_count;
    pthread_mutex_t lock; /* Guards `ready`. */
    ready_connection *ready;
};

static void discard_connection(ready_connection *ready)
{
    if (ready != nullptr) {
        shoal_peer_connection_close(&ready->connection);
        free(ready);
    }
}

static void publish_connection(shoal_connector *connector, ready_connection *ready)
{
    uint64_t group = ready->key.group;
    pthread_mutex_lock(&connector->lock);
    DL_APPEND(connector->ready, ready);
    pthread_mutex_unlock(&connector->lock);
    connector->options.on_connection(connector->options.context, group);
}

static pending_connection *create_pending(shoal_connector *connector, const shoal_link_key *key)
{
    pending_connection *pending = calloc(1, sizeof *pending);
    ready_connection *result = calloc(1, sizeof *result);
    if (pending == nullptr || result == nullptr) {
        free(pending);
        free(result);
        return nullptr;
    }
    result->connection = (shoal_peer_connection){.socket = -1, .memory_fd = -1};
    pending->connector = connector;
    pending->result = result;
    shoal_negotiation_init(&pending->negotiation, &result->connection, connector->options.secret,
                           key);
    return pending;
}

static void on_handle_closed(uv_handle_t *handle)
{
    pending_connection *pending = handle->data;
    if (--pending->open_handles == 0) {
        free(pending);
    }
}

static void set_unauthenticated(pending_connection *pending, bool is_unauthenticated)
{
    pending->connector->unauthenticated_count +=
        (unsigned)(is_unauthenticated - pending->is_unauthenticated);
    pending->is_unauthenticated = is_unauthenticated;
}

/* Frees `pending` once its handles are closed. The caller owns the returned result. */
static ready_connection *release_pending(pending_connection *pending)
{
    ready_connection *result = pending->result;
    result->key = pending->negotiation.handshake.transcript.key;
    set_unauthenticated(pending, false);
    if (pending->open_handles == 0) {
        free(pending);
        return result;
    }
    DL_DELETE(pending->connector->pending, pending);
    uv_close((uv_handle_t *)&pending->poll, on_handle_closed);
    uv_close((uv_handle_t *)&pending->timer, on_handle_closed);
    return result;
}

/* Only the initiator publishes a failure. The acceptor cannot trust the key that it received. */
static void fail_handshake(pending_connection *pending, bool is_exhausted)
{
    shoal_connector *connector = pending->connector;
    bool is_initiator = pending->negotiation.handshake.is_initiator;
    ready_connection *result = release_pending(pending);
    if (!is_initiator) {
        discard_connection(result);
        return;
    }
    shoal_peer_connection_close(&result->connection);
    result->connection.is_exhausted = is_exhausted;
    publish_connection(connector, result);
}

static void complete_handshake(pending_connection *pending)
{
    shoal_connector *connector = pending->connector;
    bool is_initiator = pending->negotiation.handshake.is_initiator;
    ready_connection *result = release_pending(pending);
    if (!is_initiator) {
        /* The initiator's departure is also delivered on this thread, so it cannot be observed
         * before the connection is published. */
        shoal_peer_connection_send(&result->connection, &(struct iovec){"", 1}, 1);
    }
    publish_connection(connector, result);
}

static void on_ready(uv_poll_t *poll, int, int)
{
    pending_connection *pending = poll->data;
    shoal_negotiation_status status = shoal_negotiation_advance(&pending->negotiation);
    if (shoal_negotiation_has_valid_hello(&pending->negotiation)) {
        set_unauthenticated(pending, false);
    }
    if (status == SHOAL_NEGOTIATION_COMPLETE) {
        complete_handshake(pending);
    } else if (status == SHOAL_NEGOTIATION_FAILED ||
               (pending->is_unauthenticated &&
                pending->connector->unauthenticated_count > UNAUTHENTICATED_MAX)) {
        fail_handshake(pending, pending->result->connection.is_exhausted);
    } else {
        uv_poll_start(poll, status == SHOAL_NEGOTIATION_AWAITS_WRITABLE ? UV_WRITABLE : UV_READABLE,
                      on_ready);
    }
}

static void on_timeout(uv_timer_t *timer)
{
    pending_connection *pending = timer->data;
    if (!shoal_timeout_continue(timer, on_timeout, &pending->timer_remaining_ms)) {
        fail_handshake(pending, false);
    }
}

static void start_handshake(pending_connection *pending, int fd)
{
    shoal_connector *connector = pending->connector;
    uv_loop_t *loop = shoal_loop_get_uv(connector->options.loop);
    shoal_fork_guard_fd(fd);
    pending->result->connection.socket = fd;
    if (uv_poll_init(loop, &pending->poll, fd) != 0) {
        fail_handshake(pending, true);
        return;
    }
    uv_timer_init(loop, &pending->timer);
    pending->poll.data = pending;
    pending->timer.data = pending;
    pending->open_handles = 2;
    DL_APPEND(connector->pending, pending);
    shoal_timeout_start(&pending->timer, on_timeout, *connector->options.timeout_ms,
                        &pending->timer_remaining_ms);
    on_ready(&pending->poll, 0, 0);
}

static void accept_connection(shoal_connector *connector, int fd, bool is_tcp)
{
    pending_connection *pending = create_pending(connector, nullptr);
    if (pending == nullptr) {
        close(fd);
        return;
    }
    set_unauthenticated(pending, is_tcp);
    if (is_tcp) {
        shoal_negotiation_accept_tls(
            &pending->negotiation, shoal_encryption_is_required(connector->options.encryption, fd));
    }
    start_handshake(pending, fd);
}

static void on_accept_tcp(void *context, int fd, const shoal_address *)
{
    shoal_socket_tune(fd);
    accept_connection(context, fd, true);
}

static void on_accept_local(void *context, int fd, const shoal_address *)
{
    struct ucred credentials;
    socklen_t size = sizeof credentials;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0 ||
        credentials.uid != geteuid()) {
        close(fd);
        return;
    }
    accept_connection(context, fd, false);
}

static void start_connecting(shoal_loop_task *task)
{
    pending_connection *pending = SHOAL_CONTAINER_OF(task, pending_connection, start);
    int fd;
    bool is_local = pending->result->connection.memory_fd >= 0;
    shoal_code code = shoal_peer_address_connect(&pending->peer, is_local, &fd, nullptr);
    if (code != SHOAL_OK) {
        fail_handshake(pending, code == SHOAL_RESOURCE_EXHAUSTED);
        return;
    }
    if (!is_local && shoal_encryption_should_start(pending->connector->options.encryption, fd,
                                                   &pending->peer.address)) {
        shoal_negotiation_request_tls(&pending->negotiation);
    }
    start_handshake(pending, fd);
}

shoal_code shoal_connector_connect(shoal_connector *connector, const shoal_link_key *key,
                                   const shoal_peer_address *peer, int memory_fd,
                                   shoal_error *error)
{
    pending_connection *pending = create_pending(connector, key);
    if (pending == nullptr) {
        return shoal_fail_memory(error, "a link");
    }
    if (memory_fd >= 0) {
        pending->result->connection.memory_fd = fcntl(memory_fd, F_DUPFD_CLOEXEC, 0);
        if (pending->result->connection.memory_fd < 0) {
            shoal_code code = shoal_fail_errno(
                error, errno, "cannot duplicate a link's shared-memory descriptor");
            discard_connection(release_pending(pending));
            return code;
        }
        shoal_fork_guard_fd(pending->result->connection.memory_fd);
    }
    pending->peer = *peer;
    pending->start.run = start_connecting;
    shoal_loop_post(connector->options.loop, &pending->start);
    return SHOAL_OK;
}

bool shoal_connector_take(shoal_connector *connector, const shoal_link_key *key,
                          shoal_peer_connection *out)
{
    pthread_mutex_lock(&connector->lock);
    ready_connection *ready = connector->ready;
    while (ready != nullptr && memcmp(&ready->key, key, sizeof *key) != 0) {
        ready = ready->next;
    }
    bool found = ready != nullptr;
    if (found) {
        DL_DELETE(connector->ready, ready);
        *out = ready->connection;
        free(ready);
    }
    pthread_mutex_unlock(&connector->lock);
    return found;
}

void shoal_connector_purge(shoal_connector *connector, uint64_t group, uint64_t epoch)
{
    ready_connection *ready;
    ready_connection *next;
    pthread_mutex_lock(&connector->lock);
    DL_FOREACH_SAFE(connector->ready, ready, next)
    {
        bool outdated = ready->key.purpose != SHOAL_LINK_P2P && ready->key.epoch < epoch;
        if (ready->key.group == group && (outdated || epoch == UINT64_MAX)) {
            DL_DELETE(connector->ready, ready);
            discard_connection(ready);
        }
    }
    pthread_mutex_unlock(&connector->lock);
}

static shoal_code start_listener(shoal_connector *connector, int kind,
                                 shoal_peer_address *peer_address, shoal_error *error)
{
    int fd;
    SHOAL_TRY(kind == LISTENER_TCP ? shoal_peer_address_listen_tcp(peer_address, &fd, error)
                                   : shoal_peer_address_listen_local(peer_address, &fd, error));
    SHOAL_TRY(shoal_listener_new(shoal_loop_get_uv(connector->options.loop), fd,
                                 kind == LISTENER_TCP ? on_accept_tcp : on_accept_local, connector,
                                 &connector->listeners[kind], error));
    connector->listening_fds[kind] = fd;
    shoal_fork_guard_fd(fd);
    return SHOAL_OK;
}

shoal_code shoal_connector_new(const shoal_connector_options *options,
                               shoal_peer_address *peer_address, shoal_connector **out,
                               shoal_error *error)
{
    shoal_connector *connector = malloc(sizeof *connector);
    if (connector == nullptr) {
        return shoal_fail_memory(error, "a connector");
    }
    *connector = (shoal_connector){.options = *options, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int kind = 0; kind < LISTENER_COUNT; kind++) {
        shoal_code code = start_listener(connector, kind, peer_address, error);
        if (code != SHOAL_OK) {
            shoal_connector_free(connector);
            return code;
        }
    }
    *out = connector;
    return SHOAL_OK;
}

void shoal_connector_free(shoal_connector *connector)
{
    if (connector == nullptr) {
        return;
    }
    for (int kind = 0; kind < LISTENER_COUNT && connector->listeners[kind] != nullptr; kind++) {
        shoal_fork_unguard_fd(connector->listening_fds[kind]);
        shoal_listener_close(connector->listeners[kind]);
    }
    for (pending_connection *next_pending, *pending = connector->pending; pending != nullptr;
         pending = next_pending) {
        next_pending = pending->next;
        discard_connection(release_pending(pending));
    }
    ready_connection *ready;
    ready_connection *next;
    DL_FOREACH_SAFE(connector->ready, ready, next)
    {
        discard_connection(ready);
    }
    free(connector);
}
