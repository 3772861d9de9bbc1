#include "control/auth_handshake.h"

#include <string.h>

#include "base/error.h"

static const char SERVER_PURPOSE[] = "driver";
static const char *const CLIENT_PURPOSES[] = {
    [SHOAL_AUTH_MEMBER] = "member", [SHOAL_AUTH_AGENT] = "agent",
    [SHOAL_AUTH_OWNER] = "owner",   [SHOAL_AUTH_VOUCHING] = "vouching",
    [SHOAL_AUTH_SERVER] = "server", [SHOAL_AUTH_BACKUP] = "backup",
};

static ProtobufCBinaryData make_proof(shoal_auth_handshake *handshake, const shoal_secret *secret,
                                      const char *purpose)
{
    shoal_secret_compute_proof(secret, purpose, handshake->nonces, sizeof handshake->nonces,
                               handshake->proof);
    return (ProtobufCBinaryData){.data = handshake->proof, .len = sizeof handshake->proof};
}

static bool is_valid_proof(const shoal_auth_handshake *handshake, const shoal_secret *secret,
                           const char *purpose, ProtobufCBinaryData proof)
{
    return shoal_secret_verify_proof(secret, purpose, handshake->nonces, sizeof handshake->nonces,
                                     proof.data, proof.len);
}

static ProtobufCBinaryData make_nonce(uint8_t *nonce)
{
    shoal_random_bytes(nonce, SHOAL_NONCE_BYTES);
    return (ProtobufCBinaryData){.data = nonce, .len = SHOAL_NONCE_BYTES};
}

static shoal_code copy_peer_nonce(uint8_t *nonce, ProtobufCBinaryData received, shoal_error *error)
{
    if (received.len != SHOAL_NONCE_BYTES) {
        return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                          "authentication failed: nonce has %zu bytes, expected %zu", received.len,
                          (size_t)SHOAL_NONCE_BYTES);
    }
    memcpy(nonce, received.data, SHOAL_NONCE_BYTES);
    return SHOAL_OK;
}

void shoal_auth_make_hello(shoal_auth_handshake *handshake, Shoal__Hello *hello)
{
    shoal__hello__init(hello);
    hello->nonce = make_nonce(handshake->nonces);
}

shoal_code shoal_auth_make_challenge(shoal_auth_handshake *handshake, const shoal_secret *secret,
                                     const Shoal__Hello *hello, Shoal__Challenge *challenge,
                                     shoal_error *error)
{
    SHOAL_TRY(copy_peer_nonce(handshake->nonces, hello->nonce, error));
    shoal__challenge__init(challenge);
    challenge->nonce = make_nonce(handshake->nonces + SHOAL_NONCE_BYTES);
    challenge->proof = make_proof(handshake, secret, SERVER_PURPOSE);
    return SHOAL_OK;
}

shoal_code shoal_auth_answer_challenge(shoal_auth_handshake *handshake, const shoal_secret *secret,
                                       shoal_auth_role role, const Shoal__Challenge *challenge,
                                       ProtobufCBinaryData *proof, shoal_error *error)
{
    SHOAL_TRY(copy_peer_nonce(handshake->nonces + SHOAL_NONCE_BYTES, challenge->nonce, error));
    if (!is_valid_proof(handshake, secret, SERVER_PURPOSE, challenge->proof)) {
        return shoal_fail(
            error, SHOAL_UNAUTHENTICATED,
            "authentication failed: invalid HMAC proof from the driver; the secret is "
            "wrong or belongs to another job");
    }
    *proof = make_proof(handshake, secret, CLIENT_PURPOSES[role]);
    return SHOAL_OK;
}

shoal_code shoal_auth_verify_proof(const shoal_auth_handshake *handshake,
                                   const shoal_secret *secret, shoal_auth_role role,
                                   ProtobufCBinaryData proof, shoal_error *error)
{
    if (!is_valid_proof(handshake, secret, CLIENT_PURPOSES[role], proof)) {
        return shoal_fail(
            error, SHOAL_UNAUTHENTICATED,
            "authentication failed: invalid HMAC proof from the client; check the job's secret");
    }
    return SHOAL_OK;
}
