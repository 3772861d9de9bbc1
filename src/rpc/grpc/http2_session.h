/* The mapping of gRPC onto HTTP/2: converts a connection's input into events of its calls, and
 * their output into frames. It is the only user of an nghttp2 session, and does no I/O. */
#ifndef SHOAL_RPC_GRPC_HTTP2_SESSION_H
#define SHOAL_RPC_GRPC_HTTP2_SESSION_H

#include <sys/uio.h>

#include "rpc/grpc/service.h"

constexpr size_t SHOAL_FRAME_HEADER_BYTES = 9;

struct shoal_http2_connection;

/* The relevant fields of the header block that is being received. HTTP/2 never interleaves
 * blocks. */
typedef struct shoal_header_block {
    bool is_grpc;
    const shoal_method *method;
    uint64_t timeout_ms;
    int http_status;
    char status[4]; /* grpc-status. */
    char *text;     /* Owned: grpc-message, or the :path of an unknown method. */
} shoal_header_block;

typedef struct shoal_http2_session {
    struct nghttp2_session *http2;
    shoal_header_block headers;
    bool out_of_memory; /* A frame could not be queued, so the connection must close. */
    bool has_tls_offer; /* The peer's SETTINGS say that it accepts TLS with this side's secret. */

    /* The DATA frame that is being received. For a padded frame, `frame_remaining_bytes` is 0. */
    int32_t frame_stream_id;
    size_t frame_remaining_bytes;
} shoal_http2_session;

/* Returns false if an allocation fails. The session must be freed in either case. */
bool shoal_http2_session_init(struct shoal_http2_connection *connection);
void shoal_http2_session_free(shoal_http2_session *session);

/* The first parses received bytes, and the second appends pending frames to the connection's
 * `write_buffer`. Both return nullptr, or a static description of a fatal error. */
const char *shoal_http2_session_receive(struct shoal_http2_connection *connection,
                                        const uint8_t *data, size_t size_bytes);
const char *shoal_http2_session_serialize(struct shoal_http2_connection *connection);

/* Returns the part of a receive buffer in which the rest of the current frame belongs, or an empty
 * range. Sets `*continues` if the receive buffer extends past this frame. */
struct iovec shoal_http2_session_get_read_target(const shoal_http2_session *session,
                                                 bool *continues);

/* Queues GOAWAY, which finishes the session once its calls have ended. */
void shoal_http2_session_submit_goaway(shoal_http2_session *session);
bool shoal_http2_session_is_finished(const shoal_http2_session *session);

/* Returns whether a client has an unused stream id. */
bool shoal_http2_session_has_stream_ids(const shoal_http2_session *session);

/* The functions below require a call that has a connection. They return false if an allocation
 * fails. */

/* Opens a stream for a client's call. */
bool shoal_http2_session_submit_request(shoal_call *call, const char *authority);

/* Schedules the call's queued messages, half-close or status to be sent. */
bool shoal_http2_session_submit_output(shoal_call *call);

/* Returns `size_bytes` of flow control window to the peer. */
void shoal_http2_session_consume(shoal_call *call, size_t size_bytes);

/* Unlinks the call from its stream, and resets the stream if it is still open. */
void shoal_http2_session_detach_call(shoal_call *call);

#endif
