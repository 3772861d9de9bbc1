#include "rpc/tls/session.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <openssl/err.h>

#include "base/error.h"
#include "base/log.h"
#include "rpc/net/socket.h"
#include "rpc/tls/ciphertext.h"
#include "rpc/tls/psk.h"

constexpr size_t RECORD_PLAINTEXT_BYTES_MAX = SSL3_RT_MAX_PLAIN_LENGTH;

/* The space that a full record needs, with its header and tag and a preceding KeyUpdate. */
constexpr size_t RECORD_SPACE_BYTES = RECORD_PLAINTEXT_BYTES_MAX + 128;

struct shoal_tls_session {
    SSL *ssl;
    int fd;
    shoal_psk psk;
    uint32_t records_per_key;
    uint32_t record_count; /* Sent under the current key. */

    /* The last encrypted byte is reported as sent only when the output is empty. The caller thus
     * keeps calling, and needs no separate flush. */
    bool has_unreported_byte;
    bool awaits_input; /* The last receive found no complete record. */
    bool has_failed;
    shoal_ciphertext ciphertext;
};

shoal_tls_detection shoal_tls_detect(int fd)
{
    uint8_t first_byte;
    ssize_t received_bytes = recv(fd, &first_byte, 1, MSG_PEEK | MSG_DONTWAIT);
    if (received_bytes < 0 && (errno == EAGAIN || errno == EINTR)) {
        return SHOAL_TLS_DETECTION_PENDING;
    }
    return received_bytes == 1 && first_byte == SSL3_RT_HANDSHAKE ? SHOAL_TLS_DETECTION_TLS
                                                                  : SHOAL_TLS_DETECTION_PLAIN_TEXT;
}

shoal_code shoal_tls_session_new(int fd, const shoal_tls_options *options, shoal_tls_session **out,
                                 shoal_error *error)
{
    shoal_tls_session *session = malloc(sizeof *session);
    if (session == nullptr) {
        return shoal_fail_memory(error, "a TLS session");
    }
    memset(session, 0, offsetof(shoal_tls_session, ciphertext));
    session->fd = fd;
    session->psk = shoal_psk_derive(options->secret, options->protocol);
    session->records_per_key =
        options->records_per_key > 0 ? options->records_per_key : SHOAL_TLS_RECORDS_PER_KEY;
    session->ssl = shoal_psk_create_ssl(&session->psk, options->is_client);
    if (session->ssl == nullptr || !shoal_ciphertext_attach(&session->ciphertext, session->ssl)) {
        ERR_clear_error();
        shoal_tls_session_free(session);
        return shoal_fail_memory(error, "a TLS session");
    }
    *out = session;
    return SHOAL_OK;
}

void shoal_tls_session_free(shoal_tls_session *session)
{
    if (session != nullptr) {
        SSL_free(session->ssl);
        OPENSSL_cleanse(&session->psk, sizeof session->psk);
        free(session);
    }
}

/* Returns the reason for OpenSSL's last error, and empties this thread's error queue. */
static const char *take_error_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    return reason != nullptr ? reason : "unknown error";
}

/* SSL_get_error() is correct only if the error queue was empty before the operation. */
static void clear_stale_errors(void)
{
    if (ERR_peek_error() != 0) {
        ERR_clear_error();
    }
}

/* Returns whether `result`, that of the last operation, is an error other than a lack of input. */
static bool is_fatal_result(const shoal_tls_session *session, int result)
{
    return result <= 0 && SSL_get_error(session->ssl, result) != SSL_ERROR_WANT_READ;
}

/* ---- Records ---- */

static void fail_session(shoal_tls_session *session)
{
    session->has_failed = true;
    shoal_address peer = shoal_socket_get_peer_address(session->fd);
    char peer_text[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_log(SHOAL_LOG_WARNING, "closing the TLS connection with %s: invalid record (%s)",
              peer.any.sa_family != AF_UNSPEC ? shoal_address_format(&peer, peer_text) : "a peer",
              take_error_reason());
}

/* A position in an array of iovecs. */
typedef struct iovec_cursor {
    const struct iovec *current;
    const struct iovec *end;
    size_t offset;
} iovec_cursor;

/* Advances by `size_bytes` within the current iovec, and then past all exhausted ones. */
static void advance_cursor(iovec_cursor *cursor, size_t size_bytes)
{
    cursor->offset += size_bytes;
    while (cursor->current != cursor->end && cursor->offset == cursor->current->iov_len) {
        cursor->current++;
        cursor->offset = 0;
    }
}

static iovec_cursor make_cursor(const struct iovec *iovecs, size_t iovec_count)
{
    iovec_cursor cursor = {iovecs, iovecs + iovec_count, 0};
    advance_cursor(&cursor, 0);
    return cursor;
}

/* Returns the rest of the current iovec, up to `size_bytes_max`. */
static struct iovec peek_cursor(const iovec_cursor *cursor, size_t size_bytes_max)
{
    return (struct iovec){(char *)cursor->current->iov_base + cursor->offset,
                          shoal_min(size_bytes_max, cursor->current->iov_len - cursor->offset)};
}

/* Returns the plain text of the next record. Short iovecs are gathered into `staging`. */
static struct iovec take_record(iovec_cursor *cursor, char staging[RECORD_PLAINTEXT_BYTES_MAX])
{
    size_t staged_bytes = 0;
    while (cursor->current != cursor->end && staged_bytes < RECORD_PLAINTEXT_BYTES_MAX) {
        struct iovec part = peek_cursor(cursor, RECORD_PLAINTEXT_BYTES_MAX - staged_bytes);
        advance_cursor(cursor, part.iov_len);
        if (staged_bytes == 0 &&
            (part.iov_len == RECORD_PLAINTEXT_BYTES_MAX || cursor->current == cursor->end)) {
            return part;
        }
        memcpy(staging + staged_bytes, part.iov_base, part.iov_len);
        staged_bytes += part.iov_len;
    }
    return (struct iovec){staging, staged_bytes};
}

static bool encrypt_record(shoal_tls_session *session, struct iovec plaintext)
{
    if (session->record_count == session->records_per_key) {
        session->record_count = 0;
        if (!SSL_key_update(session->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) {
            return false;
        }
    }
    session->record_count++;
    return SSL_write(session->ssl, plaintext.iov_base, (int)plaintext.iov_len) > 0;
}

/* Encrypts until the output is full, and returns the number of bytes consumed. */
static size_t encrypt_batch(shoal_tls_session *session, iovec_cursor *cursor)
{
    char staging[RECORD_PLAINTEXT_BYTES_MAX];
    size_t consumed_bytes = 0;
    while (cursor->current != cursor->end &&
           session->ciphertext.output.end + RECORD_SPACE_BYTES <= SHOAL_CIPHERTEXT_BUFFER_BYTES) {
        struct iovec plaintext = take_record(cursor, staging);
        if (!encrypt_record(session, plaintext)) {
            fail_session(session);
            break;
        }
        consumed_bytes += plaintext.iov_len;
    }
    return consumed_bytes;
}

ssize_t shoal_tls_session_send(shoal_tls_session *session, const struct iovec *iovecs,
                               size_t iovec_count)
{
    iovec_cursor cursor = make_cursor(iovecs, iovec_count);
    size_t encrypted_bytes = session->has_unreported_byte ? 1 : 0;
    advance_cursor(&cursor, encrypted_bytes);
    while (!session->has_failed) {
        if (!shoal_ciphertext_flush(&session->ciphertext, session->fd)) {
            session->has_unreported_byte = encrypted_bytes > 0;
            return errno == EAGAIN && encrypted_bytes > 1 ? (ssize_t)encrypted_bytes - 1 : -1;
        }
        if (cursor.current == cursor.end) {
            session->has_unreported_byte = false;
            return (ssize_t)encrypted_bytes;
        }
        encrypted_bytes += encrypt_batch(session, &cursor);
    }
    errno = EBADMSG;
    return -1;
}

/* Decrypts the next buffered record, if it is complete, so that SSL_pending() reports it. */
static void decrypt_ahead(shoal_tls_session *session)
{
    if (session->has_failed || session->ciphertext.input.end == 0 ||
        SSL_pending(session->ssl) > 0) {
        return;
    }
    char byte;
    clear_stale_errors();
    if (is_fatal_result(session, SSL_peek(session->ssl, &byte, 1))) {
        fail_session(session);
    }
}

bool shoal_tls_session_has_buffered_input(const shoal_tls_session *session)
{
    return session->has_failed || SSL_pending(session->ssl) > 0;
}

/* Copies the buffered records to `cursor`, and returns the number of bytes copied. */
static size_t copy_plaintext(shoal_tls_session *session, iovec_cursor cursor)
{
    size_t copied_bytes = 0;
    while (cursor.current != cursor.end && !session->has_failed && SSL_pending(session->ssl) > 0) {
        struct iovec part = peek_cursor(&cursor, RECORD_PLAINTEXT_BYTES_MAX);
        int read_bytes = SSL_read(session->ssl, part.iov_base, (int)part.iov_len);
        if (read_bytes <= 0) {
            fail_session(session);
            break;
        }
        advance_cursor(&cursor, (size_t)read_bytes);
        copied_bytes += (size_t)read_bytes;
        decrypt_ahead(session);
    }
    return copied_bytes;
}

ssize_t shoal_tls_session_receive(shoal_tls_session *session, const struct iovec *iovecs,
                                  size_t iovec_count)
{
    while (!shoal_tls_session_has_buffered_input(session)) {
        ssize_t received_bytes = shoal_ciphertext_receive(&session->ciphertext, session->fd);
        if (received_bytes <= 0) {
            session->awaits_input = true;
            return received_bytes;
        }
        decrypt_ahead(session);
    }
    size_t copied_bytes = copy_plaintext(session, make_cursor(iovecs, iovec_count));
    session->awaits_input = false;
    if (copied_bytes == 0 && session->has_failed) {
        errno = EBADMSG;
        return -1;
    }
    return (ssize_t)copied_bytes;
}

bool shoal_tls_session_has_partial_record(const shoal_tls_session *session)
{
    /* "RB" means that the header was read, and the body was not. */
    return strcmp(SSL_rstate_string(session->ssl), "RB") == 0;
}

bool shoal_tls_session_awaits_record_end(const shoal_tls_session *session)
{
    return session->awaits_input && shoal_tls_session_has_partial_record(session);
}

/* ---- Handshake ---- */

static shoal_code fail_authentication(shoal_tls_session *session, shoal_error *error)
{
    const char *reason = take_error_reason();
    (void)shoal_ciphertext_flush(&session->ciphertext, session->fd); /* The alert. */
    return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                      "authentication failed in the TLS handshake (%s); the secret is wrong or "
                      "belongs to another job, or the peer cannot encrypt",
                      reason);
}

/* `errno_value` is 0 for end of file. */
static shoal_code fail_connection(int errno_value, shoal_error *error)
{
    char text[128];
    return shoal_fail(error, SHOAL_UNAVAILABLE, "%s",
                      errno_value == 0 ? "closed by the peer during the TLS handshake"
                                       : strerror_r(errno_value, text, sizeof text));
}

shoal_code shoal_tls_session_handshake(shoal_tls_session *session, shoal_tls_progress *progress,
                                       shoal_error *error)
{
    for (;;) {
        clear_stale_errors();
        int result = SSL_do_handshake(session->ssl);
        bool is_complete = result == 1;
        if (is_complete ? !SSL_session_reused(session->ssl) : is_fatal_result(session, result)) {
            return fail_authentication(session, error);
        }
        if (!shoal_ciphertext_flush(&session->ciphertext, session->fd)) {
            *progress = SHOAL_TLS_AWAITS_WRITABLE;
            return errno == EAGAIN ? SHOAL_OK : fail_connection(errno, error);
        }
        if (is_complete) {
            decrypt_ahead(session);
            *progress = SHOAL_TLS_ESTABLISHED;
            return SHOAL_OK;
        }
        ssize_t received_bytes = shoal_ciphertext_receive(&session->ciphertext, session->fd);
        if (received_bytes == 0) {
            return fail_connection(0, error);
        }
        if (received_bytes < 0) {
            *progress = SHOAL_TLS_AWAITS_READABLE;
            return errno == EAGAIN ? SHOAL_OK : fail_connection(errno, error);
        }
    }
}

bool shoal_tls_session_has_valid_hello(const shoal_tls_session *session)
{
    return SSL_session_reused(session->ssl);
}
