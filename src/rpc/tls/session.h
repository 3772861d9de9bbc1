/* A TLS 1.3 session on a non-blocking socket, in which both sides prove that they have the job's
 * secret. It depends on no event loop, and serves both gRPC connections and members' links.
 *
 * A session may move between threads, but only one may use it at a time. Receiving never needs the
 * socket to be writable, and sending never needs it to be readable. */
#ifndef SHOAL_RPC_TLS_SESSION_H
#define SHOAL_RPC_TLS_SESSION_H

#include <sys/types.h>
#include <sys/uio.h>

#include <shoal/error.h>

#include "base/secret.h"

/* A sender updates its key after this many records, which hold at most 16 GiB. RFC 8446 allows
 * 2^24.5 records under one AES-GCM key. */
constexpr uint32_t SHOAL_TLS_RECORDS_PER_KEY = 1 << 20;

typedef struct shoal_tls_session shoal_tls_session;

typedef enum shoal_tls_detection {
    SHOAL_TLS_DETECTION_PENDING, /* Nothing has arrived yet. */
    SHOAL_TLS_DETECTION_TLS,
    SHOAL_TLS_DETECTION_PLAIN_TEXT, /* Or the connection is closed. */
} shoal_tls_detection;

/* Classifies an accepted connection by its first byte, which it does not consume. */
shoal_tls_detection shoal_tls_detect(int fd);

typedef struct shoal_tls_options {
    const shoal_secret *secret;
    const char *protocol; /* Each protocol has its own key, so none can be redirected to another. */
    bool is_client;
    uint32_t records_per_key; /* 0 means SHOAL_TLS_RECORDS_PER_KEY. */
} shoal_tls_options;

/* Borrows `fd`, which may still be connecting. Fails only if an allocation fails. */
[[nodiscard]] shoal_code shoal_tls_session_new(int fd, const shoal_tls_options *options,
                                               shoal_tls_session **out, shoal_error *error);

/* Does not use the socket. `session` may be nullptr. */
void shoal_tls_session_free(shoal_tls_session *session);

typedef enum shoal_tls_progress {
    SHOAL_TLS_ESTABLISHED,
    SHOAL_TLS_AWAITS_READABLE,
    SHOAL_TLS_AWAITS_WRITABLE,
} shoal_tls_progress;

/* Advances the handshake as far as possible, and sets `*progress`. Fails with
 * SHOAL_UNAUTHENTICATED if the peer does not prove the secret, and with SHOAL_UNAVAILABLE if the
 * connection is lost. */
[[nodiscard]] shoal_code shoal_tls_session_handshake(shoal_tls_session *session,
                                                     shoal_tls_progress *progress,
                                                     shoal_error *error);

/* Returns whether the peer's hello was made with the secret. It may be a replay until the session
 * is established. */
bool shoal_tls_session_has_valid_hello(const shoal_tls_session *session);

/* The functions below require an established session. The first two return what sendmsg() and
 * recvmsg() do, and set errno to EBADMSG once a record has failed its integrity check. */

/* Reports all of `iovecs` as sent only once the socket has accepted all of their ciphertext. After
 * any other result, the next call must begin with the first byte that was not reported. */
ssize_t shoal_tls_session_send(shoal_tls_session *session, const struct iovec *iovecs,
                               size_t iovec_count);

/* Writes only authenticated data to `iovecs`. Reads the socket only if no input is buffered. */
ssize_t shoal_tls_session_receive(shoal_tls_session *session, const struct iovec *iovecs,
                                  size_t iovec_count);

/* Returns whether a receive would succeed or fail without reading the socket. While it does, the
 * caller must not wait for the socket to become readable. */
bool shoal_tls_session_has_buffered_input(const shoal_tls_session *session);

/* The first returns whether a record has arrived only in part, and the second whether the last
 * receive also failed for that reason. The state persists if the record's length was corrupted,
 * since that is authenticated only with the whole record, so the caller must bound its duration. */
bool shoal_tls_session_has_partial_record(const shoal_tls_session *session);
bool shoal_tls_session_awaits_record_end(const shoal_tls_session *session);

#endif
