/* The socket I/O of one HTTP/2 connection. http2_session.h parses and produces the frames. */
#ifndef SHOAL_RPC_GRPC_HTTP2_CONNECTION_H
#define SHOAL_RPC_GRPC_HTTP2_CONNECTION_H

#include "rpc/framing/slice_buffer.h"
#include "rpc/grpc/http2_session.h"
#include "rpc/grpc/rpc_context.h"
#include "rpc/tls/session.h"

/* Frame serialization pauses while the write buffer holds this many bytes. */
constexpr size_t SHOAL_WRITE_BUFFER_BYTES_MAX = 2 * SHOAL_MIB;

/* The callbacks through which a channel tracks its connection. */
typedef struct shoal_http2_connection_observer {
    /* The server's SETTINGS have arrived, so calls can start. */
    void (*on_ready)(struct shoal_http2_connection_observer *observer);
    /* The connection accepts no new calls. This is the last callback, and the observer must drop
     * its pointer to the connection. */
    void (*on_draining)(struct shoal_http2_connection_observer *observer, const shoal_error *cause);
} shoal_http2_connection_observer;

typedef struct shoal_http2_connection {
    shoal_rpc_context *rpc_context;
    shoal_list link; /* In `rpc_context->connections`. */
    shoal_list calls;
    shoal_http2_connection_observer *observer;
    shoal_address peer;
    shoal_http2_session session;

    int fd;                 /* -1 once closed. */
    shoal_tls_session *tls; /* nullptr for plain text. */
    bool is_negotiating;    /* Detecting TLS or in its handshake, so no frame is transferred yet. */
    uv_poll_t poll;
    int polled_events;
    uv_timer_t timer; /* The handshake, idle, partial-record or linger timeout. */
    uint64_t timer_remaining_ms;
    shoal_deferred_task flush_task;
    shoal_slice_buffer write_buffer; /* Frames not yet written to the socket. */
    bool ready;                      /* The peer's SETTINGS have arrived. */
    bool lingering; /* The service is closed, and the remaining output is being written. */
} shoal_http2_connection;

/* Takes ownership of `fd`, even on failure. `fd` may still be connecting. The connection frees
 * itself when it closes. `observer` and `out` may be nullptr. */
[[nodiscard]] shoal_code shoal_http2_connection_new(shoal_rpc_context *rpc_context, int fd,
                                                    const shoal_address *peer,
                                                    shoal_http2_connection_observer *observer,
                                                    shoal_http2_connection **out,
                                                    shoal_error *error);

/* Schedules a write of the session's pending frames. */
void shoal_http2_connection_flush(shoal_http2_connection *connection);

/* Reports that the peer's first SETTINGS frame has arrived. */
void shoal_http2_connection_set_ready(shoal_http2_connection *connection);

/* Notifies the observer that the connection accepts no new calls. */
void shoal_http2_connection_set_draining(shoal_http2_connection *connection);

/* Add and remove a call's `link`, and update the idle timeout. */
void shoal_http2_connection_add_call(shoal_http2_connection *connection, shoal_list *link);
void shoal_http2_connection_remove_call(shoal_http2_connection *connection, shoal_list *link);

/* Schedules every connection of `rpc_context` to end its calls and close. */
void shoal_http2_connection_close_all(shoal_rpc_context *rpc_context);

#endif
