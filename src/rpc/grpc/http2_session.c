#include "rpc/grpc/http2_session.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <nghttp2/nghttp2.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory_limit.h"
#include "base/text.h"
#include "rpc/framing/headers.h"
#include "rpc/grpc/call_retry.h"
#include "rpc/grpc/call_state.h"
#include "rpc/grpc/http2_connection.h"

/* A stream's flow control window bounds the backlog of a paused call. The connection's window is
 * large and is replenished immediately, so a paused call cannot block another call. */
constexpr size_t WINDOW_BYTES_MIN = 64 * SHOAL_KIB;
constexpr size_t WINDOW_BYTES_MAX = 16 * SHOAL_MIB;
constexpr size_t WINDOWS_PER_MEMORY_LIMIT = 256;

constexpr size_t FRAME_BYTES_DEFAULT = 16 * SHOAL_KIB;
constexpr size_t FRAME_OUT_BYTES_MAX = SHOAL_MIB;
constexpr size_t FRAME_IN_BYTES_MAX = 4 * SHOAL_MIB;

/* A server closes a connection with more than UNSENT_FRAMES_MAX queued frames plus FRAMES_PER_CALL
 * for each permitted call, since its client is not reading. */
constexpr size_t UNSENT_FRAMES_MAX = 10000;
constexpr size_t FRAMES_PER_CALL = 4;

/* An identifier from HTTP/2's experimental range. Other implementations ignore it. */
constexpr int32_t SETTINGS_TLS_OFFER = 0xf5a1;

#define GRPC_CONTENT_TYPE "application/grpc"

static nghttp2_nv make_header(const char *name, const char *value)
{
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value),
                        NGHTTP2_NV_FLAG_NO_COPY_NAME};
}

/* Tells the peer that no compression algorithm is supported. */
static nghttp2_nv make_accept_encoding_header(void)
{
    return make_header("grpc-accept-encoding", "identity");
}

static shoal_call *find_call(nghttp2_session *http2, int32_t stream_id)
{
    return nghttp2_session_get_stream_user_data(http2, stream_id);
}

/* ---- Sending ----
 * Message bytes never pass through nghttp2, which only decides the length of each DATA frame. */

static bool submit_status(shoal_call *call)
{
    char number[4];
    char text[SHOAL_STATUS_TEXT_BYTES];
    snprintf(number, sizeof number, "%u", (uint8_t)call->code);
    shoal_status_text_encode(shoal_call_get_status_message(call), text);
    const nghttp2_nv fields[] = {make_header(":status", "200"),
                                 make_header("content-type", GRPC_CONTENT_TYPE),
                                 make_accept_encoding_header(), make_header("grpc-status", number),
                                 make_header("grpc-message", text)};
    constexpr size_t trailers_index = 3;
    size_t count = SHOAL_COUNT_OF(fields) - (*text == '\0');

    nghttp2_session *http2 = call->connection->session.http2;
    return (call->headers_sent
                ? nghttp2_submit_trailer(http2, call->stream_id, fields + trailers_index,
                                         count - trailers_index)
                : nghttp2_submit_response(http2, call->stream_id, fields, count, nullptr)) == 0;
}

/* nghttp2 allocates a buffer of the size returned here, so only large messages get large frames. */
static ssize_t choose_frame_size(nghttp2_session *http2, uint8_t /* type */, int32_t stream_id,
                                 int32_t /* session_window */, int32_t /* stream_window */,
                                 uint32_t /* frame_max */, void *)
{
    const shoal_call *call = find_call(http2, stream_id);
    return call != nullptr && call->send_buffer.size_bytes > FRAME_BYTES_DEFAULT
               ? FRAME_OUT_BYTES_MAX
               : FRAME_BYTES_DEFAULT;
}

/* nghttp2's read callback. Returns the length of the next DATA frame without copying its bytes. */
static ssize_t get_data_frame_length(nghttp2_session *http2, int32_t stream_id,
                                     uint8_t * /* buffer */, size_t size_bytes, uint32_t *flags,
                                     nghttp2_data_source *, void *)
{
    const shoal_call *call = find_call(http2, stream_id);
    if (call == nullptr || (shoal_call_get_sendable_bytes(call) == 0 && !call->half_closed)) {
        return NGHTTP2_ERR_DEFERRED;
    }
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (call->half_closed && call->send_buffer.size_bytes <= size_bytes) {
        *flags |= NGHTTP2_DATA_FLAG_EOF;
    }
    return (ssize_t)shoal_min(size_bytes, shoal_call_get_sendable_bytes(call));
}

/* Moves one DATA frame from the call's `send_buffer` to the connection's `write_buffer`. */
static int send_data(nghttp2_session *http2, nghttp2_frame *frame, const uint8_t *frame_header,
                     size_t size_bytes, nghttp2_data_source *, void *context)
{
    shoal_http2_connection *connection = context;
    shoal_call *call = find_call(http2, frame->hd.stream_id);
    shoal_call_record_sent(call, size_bytes);
    if (!shoal_slice_buffer_write(&connection->write_buffer, frame_header,
                                  SHOAL_FRAME_HEADER_BYTES) ||
        !shoal_slice_buffer_move(&connection->write_buffer, &call->send_buffer, size_bytes)) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    call->sent_bytes += size_bytes;
    if (call->phase == SHOAL_CALL_FINISHING && call->send_buffer.size_bytes == 0 &&
        call->first_hold == nullptr && !submit_status(call)) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    shoal_call_on_data_sent(call);
    return connection->write_buffer.size_bytes < SHOAL_WRITE_BUFFER_BYTES_MAX ? 0
                                                                              : NGHTTP2_ERR_PAUSE;
}

static const nghttp2_data_provider data_provider = {.read_callback = get_data_frame_length};

bool shoal_http2_session_submit_request(shoal_call *call, const char *authority)
{
    char timeout[SHOAL_TIMEOUT_TEXT_BYTES] = "";
    if (call->deadline_ms != 0) {
        uint64_t now_ms = shoal_now_ms();
        shoal_timeout_format(shoal_max(call->deadline_ms, now_ms + 1) - now_ms, timeout);
    }
    const nghttp2_nv fields[] = {
        make_header(":method", "POST"),
        make_header(":scheme", shoal_call_is_encrypted(call) ? "https" : "http"),
        make_header(":path", call->path),
        make_header(":authority", authority),
        make_header("te", "trailers"),
        make_header("content-type", GRPC_CONTENT_TYPE),
        make_accept_encoding_header(),
        make_header("grpc-timeout", timeout),
    };
    size_t count = SHOAL_COUNT_OF(fields) - (call->deadline_ms == 0);

    int32_t stream_id = nghttp2_submit_request(call->connection->session.http2, nullptr, fields,
                                               count, &data_provider, call);
    if (stream_id < 0) {
        return false;
    }
    call->stream_id = stream_id;
    call->headers_sent = true;
    shoal_http2_connection_flush(call->connection);
    return true;
}

bool shoal_http2_session_submit_output(shoal_call *call)
{
    nghttp2_session *http2 = call->connection->session.http2;
    shoal_http2_connection_flush(call->connection);
    /* If messages are queued, send_data() submits the status after the last of them. */
    if (call->phase == SHOAL_CALL_FINISHING && call->send_buffer.size_bytes == 0) {
        return call->first_hold != nullptr || submit_status(call);
    }
    if (call->headers_sent) {
        return nghttp2_session_resume_data(http2, call->stream_id) != NGHTTP2_ERR_NOMEM;
    }

    call->headers_sent = true;
    const nghttp2_nv fields[] = {make_header(":status", "200"),
                                 make_header("content-type", GRPC_CONTENT_TYPE),
                                 make_accept_encoding_header()};
    return nghttp2_submit_response(http2, call->stream_id, fields, SHOAL_COUNT_OF(fields),
                                   &data_provider) == 0;
}

/* The peer would wait indefinitely for a frame that could not be queued, so a failure closes the
 * connection. */
static void check_submit_status(shoal_http2_session *session, int status)
{
    session->out_of_memory |= status == NGHTTP2_ERR_NOMEM;
}

void shoal_http2_session_consume(shoal_call *call, size_t size_bytes)
{
    shoal_http2_session *session = &call->connection->session;
    check_submit_status(
        session, nghttp2_session_consume_stream(session->http2, call->stream_id, size_bytes));
    shoal_http2_connection_flush(call->connection);
}

static uint32_t choose_reset_code(const shoal_call *call)
{
    if (!call->rpc_context->is_service) {
        return NGHTTP2_CANCEL;
    }
    if (call->end_sent) {
        return NGHTTP2_NO_ERROR; /* After the status, this only stops the client from sending. */
    }
    return call->code == SHOAL_RESOURCE_EXHAUSTED ? NGHTTP2_ENHANCE_YOUR_CALM : NGHTTP2_CANCEL;
}

void shoal_http2_session_detach_call(shoal_call *call)
{
    if (call->stream_id == 0) {
        return;
    }
    nghttp2_session *http2 = call->connection->session.http2;
    nghttp2_session_set_stream_user_data(http2, call->stream_id, nullptr);
    bool closed = call->stream_closed || (call->end_received && call->end_sent);
    if (!closed) {
        check_submit_status(&call->connection->session,
                            nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, call->stream_id,
                                                      choose_reset_code(call)));
        shoal_http2_connection_flush(call->connection);
    }
}

static bool ends_stream(const nghttp2_frame *frame)
{
    return (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
           (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
}

static int on_frame_sent(nghttp2_session *http2, const nghttp2_frame *frame, void *)
{
    shoal_call *call = ends_stream(frame) ? find_call(http2, frame->hd.stream_id) : nullptr;
    if (call != nullptr) {
        shoal_call_on_end_sent(call);
    }
    return 0;
}

static int on_frame_not_sent(nghttp2_session *http2, const nghttp2_frame *frame, int cause, void *)
{
    shoal_call *call = find_call(http2, frame->hd.stream_id);
    if (call != nullptr && frame->hd.type == NGHTTP2_HEADERS &&
        !(cause == NGHTTP2_ERR_START_STREAM_NOT_ALLOWED && shoal_call_retry(call))) {
        shoal_call_end(call, SHOAL_UNAVAILABLE, nghttp2_strerror(cause));
    }
    return 0;
}

const char *shoal_http2_session_serialize(shoal_http2_connection *connection)
{
    while (connection->write_buffer.size_bytes < SHOAL_WRITE_BUFFER_BYTES_MAX) {
        const uint8_t *data;
        ssize_t size_bytes = nghttp2_session_mem_send(connection->session.http2, &data);
        if (connection->session.out_of_memory) {
            return nghttp2_strerror(NGHTTP2_ERR_NOMEM);
        }
        if (size_bytes <= 0) {
            return size_bytes == 0 ? nullptr : nghttp2_strerror((int)size_bytes);
        }
        if (!shoal_slice_buffer_write(&connection->write_buffer, data, (size_t)size_bytes)) {
            return nghttp2_strerror(NGHTTP2_ERR_NOMEM);
        }
    }
    return nullptr;
}

/* ---- Receiving ---- */

static void clear_headers(shoal_header_block *block)
{
    free(block->text);
    *block = (shoal_header_block){};
}

static int on_frame_begin(nghttp2_session *, const nghttp2_frame_hd *frame, void *context)
{
    shoal_http2_session *session = &((shoal_http2_connection *)context)->session;
    bool is_unpadded_data = frame->type == NGHTTP2_DATA && !(frame->flags & NGHTTP2_FLAG_PADDED);
    session->frame_stream_id = frame->stream_id;
    session->frame_remaining_bytes = is_unpadded_data ? frame->length : 0;
    if (frame->type == NGHTTP2_HEADERS) {
        clear_headers(&session->headers);
    }
    return 0;
}

static const shoal_method *find_method(const shoal_service_options *options, const char *path)
{
    for (size_t i = 0; i < options->method_count; i++) {
        if (strcmp(options->methods[i].path, path) == 0) {
            return &options->methods[i];
        }
    }
    return nullptr;
}

static int store_text(shoal_header_block *block, const char *text)
{
    free(block->text);
    block->text = strdup(text);
    return block->text != nullptr ? 0 : NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
}

/* nghttp2 terminates `name_bytes` and `value_bytes` with a NUL. */
static int on_header(nghttp2_session *, const nghttp2_frame *, const uint8_t *name_bytes, size_t,
                     const uint8_t *value_bytes, size_t, uint8_t /* flags */, void *context)
{
    shoal_http2_connection *connection = context;
    shoal_header_block *block = &connection->session.headers;
    const char *name = (const char *)name_bytes;
    const char *value = (const char *)value_bytes;

    if (strcmp(name, "content-type") == 0) {
        block->is_grpc = shoal_starts_with(value, GRPC_CONTENT_TYPE);
    } else if (connection->rpc_context->is_service) {
        if (strcmp(name, ":path") == 0) {
            block->method = find_method(&connection->rpc_context->options, value);
            return block->method != nullptr ? 0 : store_text(block, value);
        }
        if (strcmp(name, "grpc-timeout") == 0) {
            block->timeout_ms = shoal_timeout_parse_ms(value);
        }
    } else if (strcmp(name, ":status") == 0) {
        block->http_status = (int)strtol(value, nullptr, 10);
    } else if (strcmp(name, "grpc-status") == 0) {
        snprintf(block->status, sizeof block->status, "%s", value);
    } else if (strcmp(name, "grpc-message") == 0) {
        return store_text(block, value);
    }
    return 0;
}

/* Server: starts a call for the completed header block, or rejects the stream. Returns an nghttp2
 * error code, or 0. */
static int handle_request_headers(shoal_http2_connection *connection, int32_t stream_id)
{
    static const shoal_call_callbacks no_callbacks;
    nghttp2_session *http2 = connection->session.http2;
    const shoal_header_block *block = &connection->session.headers;
    shoal_rpc_context *rpc_context = connection->rpc_context;
    if (!block->is_grpc) {
        const nghttp2_nv unsupported_media_type = make_header(":status", "415");
        return nghttp2_submit_response(http2, stream_id, &unsupported_media_type, 1, nullptr);
    }

    const shoal_call_callbacks *callbacks =
        block->method != nullptr ? &block->method->callbacks : &no_callbacks;
    shoal_call *call = rpc_context->closing
                           ? nullptr
                           : shoal_call_new(rpc_context, callbacks, rpc_context->options.context);
    if (call == nullptr) {
        return nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, stream_id,
                                         NGHTTP2_REFUSED_STREAM);
    }

    call->path = block->method != nullptr ? block->method->path : nullptr;
    call->stream_id = stream_id;
    nghttp2_session_set_stream_user_data(http2, stream_id, call);
    shoal_call_attach(call, connection);
    shoal_call_set_timeout(call, block->timeout_ms);
    shoal_call_deliver_start(call);
    if (block->method == nullptr) {
        shoal_call_fail(call, SHOAL_UNIMPLEMENTED, "unknown method %.200s",
                        block->text != nullptr ? block->text : "");
    }
    return 0;
}

/* Client: handles the completed response headers or trailers of `call`. */
static void handle_response_headers(shoal_call *call, const nghttp2_frame *frame,
                                    shoal_header_block *block)
{
    if (ends_stream(frame) && *block->status != '\0') {
        char *text = block->text != nullptr ? block->text : (char[]){""};
        shoal_status_text_decode(text);
        shoal_call_receive_end(call, shoal_status_parse(block->status, text), text);
    } else if (block->http_status >= 200 && (block->http_status != 200 || !block->is_grpc)) {
        char text[80];
        snprintf(text, sizeof text, "the peer is not a gRPC server: it sent HTTP status %d",
                 block->http_status);
        shoal_call_end(call, shoal_status_from_http(block->http_status), text);
    }
}

static int handle_stream_frame(shoal_http2_connection *connection, const nghttp2_frame *frame)
{
    bool is_service = connection->rpc_context->is_service;
    if (frame->hd.type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST &&
        handle_request_headers(connection, frame->hd.stream_id) != 0) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }

    shoal_call *call = find_call(connection->session.http2, frame->hd.stream_id);
    if (call != nullptr && !is_service && frame->hd.type == NGHTTP2_HEADERS) {
        shoal_call_commit(call);
        handle_response_headers(call, frame, &connection->session.headers);
    }
    if (call != nullptr && ends_stream(frame) && !call->end_received) {
        shoal_call_receive_end(call, SHOAL_UNKNOWN, "the server ended the call with no status");
    }
    return 0;
}

/* Returns the value of SETTINGS_TLS_OFFER, which tells one secret from another. */
static uint32_t compute_tls_offer(const shoal_secret *secret)
{
    uint8_t proof[SHOAL_PROOF_BYTES];
    shoal_secret_compute_proof(secret, "tls offer", "", 0, proof);
    uint32_t offer;
    memcpy(&offer, proof, sizeof offer);
    return offer;
}

static void handle_settings(shoal_http2_connection *connection, const nghttp2_settings *settings)
{
    const shoal_secret *secret = connection->rpc_context->options.secret;
    for (size_t i = 0; secret != nullptr && i < settings->niv; i++) {
        if (settings->iv[i].settings_id == SETTINGS_TLS_OFFER) {
            connection->session.has_tls_offer = settings->iv[i].value == compute_tls_offer(secret);
        }
    }
    shoal_http2_connection_set_ready(connection);
}

static int on_frame(nghttp2_session *, const nghttp2_frame *frame, void *context)
{
    shoal_http2_connection *connection = context;
    switch (frame->hd.type) {
    case NGHTTP2_HEADERS:
    case NGHTTP2_DATA:
        return handle_stream_frame(connection, frame);
    case NGHTTP2_SETTINGS:
        handle_settings(connection, &frame->settings);
        return 0;
    case NGHTTP2_GOAWAY:
        shoal_http2_connection_set_draining(connection);
        return 0;
    default:
        return 0;
    }
}

static int on_data(nghttp2_session *http2, uint8_t /* flags */, int32_t stream_id,
                   const uint8_t *data, size_t size_bytes, void *context)
{
    shoal_http2_session *session = &((shoal_http2_connection *)context)->session;
    session->frame_remaining_bytes -= shoal_min(size_bytes, session->frame_remaining_bytes);
    shoal_call *call = find_call(http2, stream_id);
    if (call != nullptr) {
        shoal_call_receive(call, data, size_bytes);
    }
    return nghttp2_session_consume_connection(http2, size_bytes) == 0
               ? 0
               : NGHTTP2_ERR_CALLBACK_FAILURE;
}

static int on_stream_closed(nghttp2_session *http2, int32_t stream_id, uint32_t cause, void *)
{
    shoal_call *call = find_call(http2, stream_id);
    if (call == nullptr) {
        return 0;
    }

    call->stream_closed = true;
    if (call->deadline_ms != 0 && shoal_now_ms() >= call->deadline_ms) {
        shoal_call_end(call, SHOAL_DEADLINE_EXCEEDED, SHOAL_DEADLINE_MESSAGE);
    } else if (call->rpc_context->is_service) {
        shoal_call_end(call, SHOAL_CANCELLED, "the client cancelled the call");
    } else if (cause != NGHTTP2_REFUSED_STREAM || !shoal_call_retry(call)) {
        char text[80];
        snprintf(text, sizeof text, "the server reset the call with %s",
                 nghttp2_http2_strerror(cause));
        shoal_call_end(call, shoal_status_from_reset(cause), text);
    }
    return 0;
}

const char *shoal_http2_session_receive(shoal_http2_connection *connection, const uint8_t *data,
                                        size_t size_bytes)
{
    if (size_bytes == 0) {
        return nullptr;
    }
    nghttp2_session *http2 = connection->session.http2;
    ssize_t result = nghttp2_session_mem_recv(http2, data, size_bytes);
    if (result < 0) {
        return nghttp2_strerror((int)result);
    }

    const shoal_rpc_context *rpc_context = connection->rpc_context;
    size_t unsent_max =
        UNSENT_FRAMES_MAX + (size_t)rpc_context->options.calls_max * FRAMES_PER_CALL;
    if (rpc_context->is_service && nghttp2_session_get_outbound_queue_size(http2) > unsent_max) {
        return "too many unsent frames: the peer is not reading";
    }
    return nullptr;
}

struct iovec shoal_http2_session_get_read_target(const shoal_http2_session *session,
                                                 bool *continues)
{
    const shoal_call *call = session->frame_remaining_bytes > 0
                                 ? find_call(session->http2, session->frame_stream_id)
                                 : nullptr;
    struct iovec target = call != nullptr ? shoal_call_get_read_target(call) : (struct iovec){};
    *continues = target.iov_len > session->frame_remaining_bytes;
    target.iov_len = shoal_min(target.iov_len, session->frame_remaining_bytes);
    return target;
}

/* ---- Session lifetime ---- */

static void set_callbacks(nghttp2_session_callbacks *callbacks)
{
    nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, choose_frame_size);
    nghttp2_session_callbacks_set_send_data_callback(callbacks, send_data);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
    nghttp2_session_callbacks_set_on_frame_not_send_callback(callbacks, on_frame_not_sent);
    nghttp2_session_callbacks_set_on_begin_frame_callback(callbacks, on_frame_begin);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_closed);
}

/* The conditional options relax checks that older releases of nghttp2 do not have. */
static void set_options(nghttp2_option *options, uint32_t calls_max)
{
    nghttp2_option_set_no_auto_window_update(options, 1);
    nghttp2_option_set_no_closed_streams(options, 1);
#ifdef SHOAL_HAVE_NGHTTP2_SPACE_CHECK
    /* The reference gRPC library sends trailing spaces in grpc-message. */
    nghttp2_option_set_no_rfc9113_leading_and_trailing_ws_validation(options, 1);
#endif
    /* An aborted TensorFlow step cancels all of its calls at once, and steps may abort many times a
     * second, which would exceed the default rate limits. */
    [[maybe_unused]] uint64_t resets_max = shoal_max(1000, (uint64_t)calls_max * 10);
#ifdef SHOAL_HAVE_NGHTTP2_RESET_LIMIT
    nghttp2_option_set_stream_reset_rate_limit(options, resets_max, resets_max);
#endif
#ifdef SHOAL_HAVE_NGHTTP2_GLITCH_LIMIT
    nghttp2_option_set_glitch_rate_limit(options, resets_max, resets_max);
#endif
}

static bool submit_settings(nghttp2_session *http2, const shoal_rpc_context *rpc_context)
{
    size_t preferred_bytes = shoal_min(rpc_context->options.message_bytes_max,
                                       shoal_memory_get_limit() / WINDOWS_PER_MEMORY_LIMIT);
    size_t window_bytes = shoal_min(shoal_max(preferred_bytes, WINDOW_BYTES_MIN), WINDOW_BYTES_MAX);
    const shoal_secret *secret = rpc_context->is_service ? rpc_context->options.secret : nullptr;
    const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, (uint32_t)window_bytes},
        {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, (uint32_t)shoal_min(window_bytes, FRAME_IN_BYTES_MAX)},
        rpc_context->is_service ? (nghttp2_settings_entry){NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS,
                                                           rpc_context->options.calls_max}
                                : (nghttp2_settings_entry){NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
        {SETTINGS_TLS_OFFER, secret != nullptr ? compute_tls_offer(secret) : 0},
    };
    size_t setting_count = SHOAL_COUNT_OF(settings) - (secret == nullptr ? 1 : 0);
    return nghttp2_submit_settings(http2, NGHTTP2_FLAG_NONE, settings, setting_count) == 0 &&
           nghttp2_session_set_local_window_size(http2, NGHTTP2_FLAG_NONE, 0, SHOAL_GIB) == 0;
}

bool shoal_http2_session_init(shoal_http2_connection *connection)
{
    const shoal_rpc_context *rpc_context = connection->rpc_context;
    nghttp2_session *http2 = nullptr;
    nghttp2_session_callbacks *callbacks = nullptr;
    nghttp2_option *options = nullptr;
    bool created =
        nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0;
    if (created) {
        set_callbacks(callbacks);
        set_options(options, rpc_context->options.calls_max);
        created = (rpc_context->is_service
                       ? nghttp2_session_server_new2
                       : nghttp2_session_client_new2)(&http2, callbacks, connection, options) == 0;
    }
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
    connection->session.http2 = created ? http2 : nullptr;
    return created && submit_settings(http2, rpc_context);
}

void shoal_http2_session_free(shoal_http2_session *session)
{
    nghttp2_session_del(session->http2);
    clear_headers(&session->headers);
}

void shoal_http2_session_submit_goaway(shoal_http2_session *session)
{
    int32_t last_stream_id = nghttp2_session_get_last_proc_stream_id(session->http2);
    check_submit_status(session,
                        nghttp2_submit_goaway(session->http2, NGHTTP2_FLAG_NONE, last_stream_id,
                                              NGHTTP2_NO_ERROR, nullptr, 0));
}

bool shoal_http2_session_is_finished(const shoal_http2_session *session)
{
    return !nghttp2_session_want_read(session->http2) &&
           !nghttp2_session_want_write(session->http2);
}

bool shoal_http2_session_has_stream_ids(const shoal_http2_session *session)
{
    return nghttp2_session_get_next_stream_id(session->http2) <= INT32_MAX;
}
