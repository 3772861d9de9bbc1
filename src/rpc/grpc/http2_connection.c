#include "rpc/grpc/http2_connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "rpc/grpc/call_state.h"
#include "rpc/net/socket.h"
#include "rpc/net/timeout.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 20000;
constexpr uint64_t PARTIAL_RECORD_TIMEOUT_MS = 60000;
constexpr uint64_t LINGER_TIMEOUT_MS = 1000;

/* Bounded so that one busy peer cannot starve the loop. */
constexpr int READS_PER_ITERATION = 4;
constexpr size_t IOVECS_PER_WRITE = 64;

/* For a shorter direct read into a receive buffer, the extra system call costs more than the copy
 * that it saves. */
constexpr size_t DIRECT_READ_BYTES_MIN = 16 * SHOAL_KIB;

static void on_timer_closed(uv_handle_t *timer)
{
    shoal_http2_connection *connection = SHOAL_CONTAINER_OF(timer, shoal_http2_connection, timer);
    shoal_http2_session_free(&connection->session);
    shoal_tls_session_free(connection->tls);
    shoal_rpc_context_release(connection->rpc_context);
    free(connection);
}

static void on_poll_closed(uv_handle_t *poll)
{
    shoal_http2_connection *connection = SHOAL_CONTAINER_OF(poll, shoal_http2_connection, poll);
    uv_close((uv_handle_t *)&connection->timer, on_timer_closed);
}

static void notify_draining(shoal_http2_connection *connection, const shoal_error *cause)
{
    shoal_http2_connection_observer *observer = connection->observer;
    connection->observer = nullptr;
    if (observer != nullptr) {
        observer->on_draining(observer, cause);
    }
}

static void format_disconnect_error(const shoal_http2_connection *connection, const char *reason,
                                    shoal_error *cause)
{
    char peer[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_error_set(cause, SHOAL_UNAVAILABLE, "%s %s: %s",
                    connection->ready ? "lost the connection to" : "cannot connect to",
                    shoal_address_format(&connection->peer, peer), reason);
}

static void close_socket(shoal_http2_connection *connection, const shoal_error *cause)
{
    int fd = connection->fd;
    connection->fd = -1;
    shoal_call_end_all(&connection->calls, cause->code, cause->message);
    notify_draining(connection, cause);

    shoal_list_remove(&connection->link);
    connection->rpc_context->connection_count--;
    shoal_list_remove(&connection->flush_task.link);
    shoal_slice_buffer_clear(&connection->write_buffer);
    uv_timer_stop(&connection->timer);
    uv_close((uv_handle_t *)&connection->poll, on_poll_closed);
    /* close() alone sends no FIN while a forked child still has the socket open. */
    shutdown(fd, SHUT_WR);
    close(fd);
}

static void drop_with_code(shoal_http2_connection *connection, shoal_code code, const char *reason)
{
    shoal_error cause;
    format_disconnect_error(connection, reason, &cause);
    cause.code = code;
    shoal_log(SHOAL_LOG_DEBUG, "%s", cause.message);
    close_socket(connection, &cause);
}

static void drop_connection(shoal_http2_connection *connection, const char *reason)
{
    drop_with_code(connection, SHOAL_UNAVAILABLE, reason);
}

/* `errno_value` is an errno value, or 0 for end of file. */
static void drop_with_errno(shoal_http2_connection *connection, int errno_value)
{
    char text[128];
    drop_connection(connection, errno_value == 0 ? "closed by the peer"
                                : errno_value == EBADMSG
                                    ? "a TLS record failed its integrity check"
                                    : strerror_r(errno_value, text, sizeof text));
}

typedef enum read_result {
    READ_MORE,    /* The buffers were filled, so more data may be available. */
    READ_PARTIAL, /* Fewer bytes were read than the buffers hold. */
    READ_DRAINED, /* No data is available. */
    READ_FAILED,  /* See errno, which is 0 for end of file. */
    READ_DROPPED, /* The input was invalid, and the connection is closed. */
} read_result;

static ssize_t receive_bytes(shoal_http2_connection *connection, struct iovec *iovecs, size_t count)
{
    return connection->tls != nullptr
               ? shoal_tls_session_receive(connection->tls, iovecs, count)
               : recvmsg(connection->fd, &(struct msghdr){.msg_iov = iovecs, .msg_iovlen = count},
                         0);
}

static ssize_t send_bytes(shoal_http2_connection *connection, struct iovec *iovecs, size_t count)
{
    return connection->tls != nullptr
               ? shoal_tls_session_send(connection->tls, iovecs, count)
               : sendmsg(connection->fd, &(struct msghdr){.msg_iov = iovecs, .msg_iovlen = count},
                         MSG_NOSIGNAL);
}

static bool has_buffered_input(const shoal_http2_connection *connection)
{
    return connection->tls != nullptr && shoal_tls_session_has_buffered_input(connection->tls);
}

/* Reads with one recvmsg(). If the current DATA frame belongs in a receive buffer, its payload is
 * read directly into that buffer. If the buffer continues in a later frame, only the next frame
 * header is read in addition, so that the following payload can be read directly too. */
static read_result read_once(shoal_http2_connection *connection)
{
    struct iovec iovecs[2] = {{}, {connection->rpc_context->read_buffer, SHOAL_READ_BUFFER_BYTES}};
    bool continues;
    struct iovec target = shoal_http2_session_get_read_target(&connection->session, &continues);
    if (target.iov_len >= DIRECT_READ_BYTES_MIN) {
        iovecs[0] = target;
        if (continues) {
            iovecs[1].iov_len = SHOAL_FRAME_HEADER_BYTES;
        }
    }

    ssize_t received_bytes = receive_bytes(connection, iovecs, SHOAL_COUNT_OF(iovecs));
    if (received_bytes == 0) {
        errno = 0;
    }
    if (received_bytes <= 0) {
        return errno == EAGAIN || errno == EINTR ? READ_DRAINED : READ_FAILED;
    }

    size_t remaining_bytes = (size_t)received_bytes;
    for (size_t i = 0; i < SHOAL_COUNT_OF(iovecs); i++) {
        size_t size_bytes = shoal_min(remaining_bytes, iovecs[i].iov_len);
        remaining_bytes -= size_bytes;
        const char *failure =
            shoal_http2_session_receive(connection, iovecs[i].iov_base, size_bytes);
        if (failure != nullptr) {
            drop_connection(connection, failure);
            return READ_DROPPED;
        }
    }
    shoal_http2_connection_flush(connection);
    return (size_t)received_bytes == iovecs[0].iov_len + iovecs[1].iov_len ? READ_MORE
                                                                           : READ_PARTIAL;
}

/* A failed socket may still hold received data, such as a call's status, so that is read first. */
static void drain_and_drop(shoal_http2_connection *connection, int errno_value)
{
    read_result result;
    do {
        result = read_once(connection);
    } while (result == READ_MORE || result == READ_PARTIAL);
    if (result != READ_DROPPED) {
        drop_with_errno(connection, errno_value);
    }
}

static void update_idle_timer(shoal_http2_connection *connection);

static void read_available(shoal_http2_connection *connection)
{
    read_result result = READ_MORE;
    for (int i = 0; i < READS_PER_ITERATION && result == READ_MORE; i++) {
        result = read_once(connection);
    }
    while ((result == READ_MORE || result == READ_PARTIAL) && has_buffered_input(connection)) {
        result = read_once(connection);
    }
    if (result == READ_FAILED) {
        drop_with_errno(connection, errno);
    } else if (connection->tls != nullptr && connection->ready) {
        update_idle_timer(connection);
    }
}

static void on_poll(uv_poll_t *poll, int status, int events)
{
    shoal_http2_connection *connection = SHOAL_CONTAINER_OF(poll, shoal_http2_connection, poll);
    if (connection->is_negotiating && status != 0) {
        drop_with_errno(connection, shoal_socket_get_error(connection->fd));
    } else if (connection->is_negotiating) {
        shoal_http2_connection_flush(connection);
    } else if (status != 0) {
        drain_and_drop(connection, shoal_socket_get_error(connection->fd));
    } else if (events & UV_READABLE) {
        read_available(connection);
    }
    if (events & UV_WRITABLE) {
        shoal_http2_connection_flush(connection);
    }
    shoal_rpc_context_run_deferred(connection->rpc_context);
}

static void set_poll_events(shoal_http2_connection *connection, int events)
{
    if (events != connection->polled_events) {
        connection->polled_events = events;
        uv_poll_start(&connection->poll, events, on_poll);
    }
}

/* Writes until the socket would block or no output remains. Returns false if the connection was
 * closed. */
static bool write_all(shoal_http2_connection *connection)
{
    for (;;) {
        const char *failure = shoal_http2_session_serialize(connection);
        if (failure != nullptr) {
            drop_connection(connection, failure);
            return false;
        }
        if (connection->write_buffer.size_bytes == 0) {
            return true;
        }

        struct iovec iovecs[IOVECS_PER_WRITE];
        size_t iovec_count =
            shoal_slice_buffer_peek(&connection->write_buffer, iovecs, IOVECS_PER_WRITE);
        ssize_t sent_bytes = send_bytes(connection, iovecs, iovec_count);
        if (sent_bytes >= 0) {
            shoal_slice_buffer_consume(&connection->write_buffer, (size_t)sent_bytes);
        } else if (errno == EAGAIN) {
            return true;
        } else if (errno != EINTR) {
            drain_and_drop(connection, errno);
            return false;
        }
    }
}

static void on_timeout(uv_timer_t *timer)
{
    shoal_http2_connection *connection = SHOAL_CONTAINER_OF(timer, shoal_http2_connection, timer);
    if (!shoal_timeout_continue(timer, on_timeout, &connection->timer_remaining_ms)) {
        drop_connection(connection, "timed out waiting for the peer");
    }
}

static void set_timer(shoal_http2_connection *connection, uint64_t timeout_ms)
{
    shoal_timeout_start(&connection->timer, on_timeout, timeout_ms,
                        &connection->timer_remaining_ms);
}

static void start_lingering(shoal_http2_connection *connection)
{
    connection->lingering = true;
    const shoal_error stopping = {SHOAL_UNAVAILABLE, "the server is stopping"};
    for (shoal_list *link = connection->calls.next; link != &connection->calls;) {
        shoal_call *call = SHOAL_CONTAINER_OF(link, shoal_call, link);
        link = link->next;
        shoal_call_finish(call, &stopping);
    }
    shoal_http2_session_submit_goaway(&connection->session);
    set_timer(connection, LINGER_TIMEOUT_MS);
}

/* Creates the TLS session if the connection needs one. A client decides by its policy, and a server
 * by the client's first byte. */
static shoal_code select_protocol(shoal_http2_connection *connection, shoal_tls_progress *progress,
                                  shoal_error *error)
{
    const shoal_rpc_context *rpc_context = connection->rpc_context;
    bool uses_tls;
    if (rpc_context->is_service) {
        shoal_tls_detection detection = shoal_tls_detect(connection->fd);
        uses_tls = detection == SHOAL_TLS_DETECTION_TLS;
        if (detection == SHOAL_TLS_DETECTION_PENDING) {
            *progress = SHOAL_TLS_AWAITS_READABLE;
        }
    } else {
        uses_tls = shoal_encryption_should_start(rpc_context->encryption, connection->fd,
                                                 &connection->peer);
    }
    const shoal_tls_options options = {.secret = rpc_context->options.secret,
                                       .protocol = SHOAL_RPC_TLS_PROTOCOL,
                                       .is_client = !rpc_context->is_service};
    return uses_tls ? shoal_tls_session_new(connection->fd, &options, &connection->tls, error)
                    : SHOAL_OK;
}

/* Advances the negotiation. Returns true if it is complete and the connection is still open. */
static bool negotiate_protocol(shoal_http2_connection *connection)
{
    if (connection->rpc_context->closing) {
        drop_connection(connection, "closed before the handshake");
        return false;
    }
    shoal_error error;
    shoal_tls_progress progress = SHOAL_TLS_ESTABLISHED;
    shoal_code code =
        connection->tls == nullptr ? select_protocol(connection, &progress, &error) : SHOAL_OK;
    if (code == SHOAL_OK && connection->tls != nullptr) {
        code = shoal_tls_session_handshake(connection->tls, &progress, &error);
    }
    if (code != SHOAL_OK) {
        drop_with_code(connection, code, error.message);
        return false;
    }
    if (progress != SHOAL_TLS_ESTABLISHED) {
        set_poll_events(connection,
                        progress == SHOAL_TLS_AWAITS_READABLE ? UV_READABLE : UV_WRITABLE);
        return false;
    }
    connection->is_negotiating = false;
    if (has_buffered_input(connection)) {
        read_available(connection);
    }
    return connection->fd >= 0;
}

static void run_flush(shoal_deferred_task *task)
{
    shoal_http2_connection *connection =
        SHOAL_CONTAINER_OF(task, shoal_http2_connection, flush_task);
    const shoal_rpc_context *rpc_context = connection->rpc_context;
    if (connection->is_negotiating && !negotiate_protocol(connection)) {
        return;
    }
    if (rpc_context->closing && rpc_context->is_service && !connection->lingering) {
        start_lingering(connection);
    }
    if (!write_all(connection)) {
        return;
    }

    if (rpc_context->closing && !rpc_context->is_service) {
        close_socket(connection, &(shoal_error){SHOAL_CANCELLED, SHOAL_CHANNEL_CLOSED_MESSAGE});
    } else if (connection->write_buffer.size_bytes > 0) {
        set_poll_events(connection, UV_READABLE | UV_WRITABLE);
    } else if (shoal_http2_session_is_finished(&connection->session)) {
        drop_connection(connection, "the HTTP/2 session has ended");
    } else {
        set_poll_events(connection, UV_READABLE);
    }
}

shoal_code shoal_http2_connection_new(shoal_rpc_context *rpc_context, int fd,
                                      const shoal_address *peer,
                                      shoal_http2_connection_observer *observer,
                                      shoal_http2_connection **out, shoal_error *error)
{
    int status = UV_ENOMEM;
    shoal_http2_connection *connection = malloc(sizeof *connection);
    if (connection == nullptr) {
        goto close_fd;
    }
    *connection =
        (shoal_http2_connection){.rpc_context = rpc_context,
                                 .observer = observer,
                                 .peer = *peer,
                                 .fd = fd,
                                 .is_negotiating = rpc_context->options.secret != nullptr};
    if (!shoal_http2_session_init(connection)) {
        goto free_connection;
    }
    status = uv_poll_init_socket(rpc_context->idle.loop, &connection->poll, fd);
    if (status != 0) {
        goto free_connection;
    }

    shoal_rpc_context_retain(rpc_context);
    shoal_list_append(&rpc_context->connections, &connection->link);
    rpc_context->connection_count++;
    shoal_list_init(&connection->calls);
    uv_timer_init(rpc_context->idle.loop, &connection->timer);
    set_timer(connection, HANDSHAKE_TIMEOUT_MS);
    shoal_deferred_task_init(&connection->flush_task, run_flush);
    shoal_http2_connection_flush(connection);
    if (out != nullptr) {
        *out = connection;
    }
    return SHOAL_OK;

free_connection:
    shoal_http2_session_free(&connection->session);
    free(connection);
close_fd:
    close(fd);
    return shoal_fail_errno(error, -status, "cannot set up a connection");
}

void shoal_http2_connection_flush(shoal_http2_connection *connection)
{
    if (connection->fd >= 0) {
        shoal_rpc_context_defer(connection->rpc_context, &connection->flush_task);
    }
}

static void update_idle_timer(shoal_http2_connection *connection)
{
    if (connection->lingering || connection->fd < 0) {
        return;
    }
    uint64_t timeout_ms = connection->rpc_context->options.idle_timeout_ms;
    if (timeout_ms > 0 && shoal_list_is_empty(&connection->calls)) {
        set_timer(connection, timeout_ms);
    } else if (connection->tls != nullptr &&
               shoal_tls_session_has_partial_record(connection->tls)) {
        set_timer(connection, PARTIAL_RECORD_TIMEOUT_MS);
    } else {
        uv_timer_stop(&connection->timer);
    }
}

void shoal_http2_connection_set_ready(shoal_http2_connection *connection)
{
    if (connection->ready) {
        return;
    }
    connection->ready = true;
    update_idle_timer(connection);
    if (connection->observer != nullptr) {
        connection->observer->on_ready(connection->observer);
    }
}

void shoal_http2_connection_set_draining(shoal_http2_connection *connection)
{
    shoal_error cause;
    format_disconnect_error(connection, "the connection accepts no new calls", &cause);
    notify_draining(connection, &cause);
}

void shoal_http2_connection_add_call(shoal_http2_connection *connection, shoal_list *link)
{
    shoal_list_append(&connection->calls, link);
    update_idle_timer(connection);
}

void shoal_http2_connection_remove_call(shoal_http2_connection *connection, shoal_list *link)
{
    shoal_list_remove(link);
    update_idle_timer(connection);
}

void shoal_http2_connection_close_all(shoal_rpc_context *rpc_context)
{
    rpc_context->closing = true;
    for (shoal_list *link = rpc_context->connections.next; link != &rpc_context->connections;
         link = link->next) {
        shoal_http2_connection *connection = SHOAL_CONTAINER_OF(link, shoal_http2_connection, link);
        connection->observer = nullptr;
        shoal_http2_connection_flush(connection);
    }
}
