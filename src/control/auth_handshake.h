/* Mutual HMAC challenge-response authentication with the job's secret. It does no I/O.
 * Only plain-text connections use it, since a TLS handshake proves the secret by itself.
 *
 *   client -> server   Hello      the client's nonce
 *   server -> client   Challenge  the server's nonce and proof
 *   client -> server   a request  the client's proof
 *
 * A proof is an HMAC, keyed by the secret, of a purpose string and both nonces. The nonces prevent
 * replay. The server and each client role have a different purpose, which prevents reflection. The
 * secret itself is never sent. */
#ifndef SHOAL_CONTROL_AUTH_HANDSHAKE_H
#define SHOAL_CONTROL_AUTH_HANDSHAKE_H

#include <shoal/error.h>

#include "base/secret.h"
#include "proto/member.pb-c.h"

typedef enum shoal_auth_role {
    SHOAL_AUTH_MEMBER,
    SHOAL_AUTH_AGENT,
    SHOAL_AUTH_OWNER,
    SHOAL_AUTH_VOUCHING,
    SHOAL_AUTH_SERVER,
    SHOAL_AUTH_BACKUP,
} shoal_auth_role;

/* One side's state. The messages and proofs that the functions below fill in point into it. */
typedef struct shoal_auth_handshake {
    uint8_t nonces[2 * SHOAL_NONCE_BYTES]; /* The client's, followed by the server's. */
    uint8_t proof[SHOAL_PROOF_BYTES];      /* This side's. */
} shoal_auth_handshake;

/* Client: initializes `hello` with a random nonce. */
void shoal_auth_make_hello(shoal_auth_handshake *handshake, Shoal__Hello *hello);

/* Server: initializes `challenge` as the reply to `hello`. Fails with SHOAL_UNAUTHENTICATED if the
 * client's nonce has the wrong size. */
[[nodiscard]] shoal_code shoal_auth_make_challenge(shoal_auth_handshake *handshake,
                                                   const shoal_secret *secret,
                                                   const Shoal__Hello *hello,
                                                   Shoal__Challenge *challenge, shoal_error *error);

/* Client: verifies the server's proof in `challenge`, and sets `*proof` to the proof for `role`.
 * Fails with SHOAL_UNAUTHENTICATED if the server's nonce or proof is invalid. */
[[nodiscard]] shoal_code
shoal_auth_answer_challenge(shoal_auth_handshake *handshake, const shoal_secret *secret,
                            shoal_auth_role role, const Shoal__Challenge *challenge,
                            ProtobufCBinaryData *proof, shoal_error *error);

/* Server: fails with SHOAL_UNAUTHENTICATED unless `proof` is valid for `role`. */
[[nodiscard]] shoal_code shoal_auth_verify_proof(const shoal_auth_handshake *handshake,
                                                 const shoal_secret *secret, shoal_auth_role role,
                                                 ProtobufCBinaryData proof, shoal_error *error);

#endif
