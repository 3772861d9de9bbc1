/* OpenSSL 3 deprecates its SHA256_* functions in favour of EVP. They are used here because they
 * need no initialization, which takes milliseconds in every process, and cannot fail. */
#define OPENSSL_SUPPRESS_DEPRECATED

#include "base/secret.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "base/log.h"

/* The padding bytes of RFC 2104. */
constexpr uint8_t HMAC_INNER_PAD = 0x36;
constexpr uint8_t HMAC_OUTER_PAD = 0x5c;

void shoal_random_bytes(void *out, size_t size_bytes)
{
    for (size_t filled_bytes = 0; filled_bytes < size_bytes;) {
        ssize_t result =
            TEMP_FAILURE_RETRY(getrandom((char *)out + filled_bytes, size_bytes - filled_bytes, 0));
        if (result < 0) {
            /* Only a kernel before 3.17 or a seccomp filter causes this, and no result is safe. */
            shoal_log(SHOAL_LOG_ERROR, "getrandom failed with errno %d", errno);
            abort();
        }
        filled_bytes += (size_t)result;
    }
}

void shoal_sha256(const void *data, size_t size_bytes, uint8_t digest[SHOAL_SHA256_BYTES])
{
    SHA256_CTX state;
    SHA256_Init(&state);
    SHA256_Update(&state, data, size_bytes);
    SHA256_Final(digest, &state);
}

void shoal_secret_generate(char text[SHOAL_SECRET_TEXT_BYTES])
{
    uint8_t bytes[SHOAL_SECRET_TEXT_BYTES / 2];
    shoal_random_bytes(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(text + 2 * i, sizeof "ff", "%02x", bytes[i]);
    }
}

shoal_secret shoal_secret_from_text(const char *text)
{
    while (isspace((unsigned char)*text)) {
        text++;
    }
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1])) {
        length--;
    }

    shoal_secret secret;
    shoal_sha256(text, length, secret.key);
    return secret;
}

static void start_keyed_hash(SHA256_CTX *state, const shoal_secret *secret, uint8_t pad)
{
    uint8_t block[SHA256_CBLOCK];
    for (size_t i = 0; i < sizeof block; i++) {
        block[i] = i < sizeof secret->key ? secret->key[i] ^ pad : pad;
    }
    SHA256_Init(state);
    SHA256_Update(state, block, sizeof block);
}

void shoal_secret_compute_proof(const shoal_secret *secret, const char *purpose,
                                const void *challenge, size_t challenge_bytes,
                                uint8_t proof[SHOAL_PROOF_BYTES])
{
    SHA256_CTX state;
    uint8_t inner_digest[SHOAL_SHA256_BYTES];
    start_keyed_hash(&state, secret, HMAC_INNER_PAD);
    SHA256_Update(&state, purpose, strlen(purpose) + 1);
    SHA256_Update(&state, challenge, challenge_bytes);
    SHA256_Final(inner_digest, &state);

    start_keyed_hash(&state, secret, HMAC_OUTER_PAD);
    SHA256_Update(&state, inner_digest, sizeof inner_digest);
    SHA256_Final(proof, &state);
}

bool shoal_secret_verify_proof(const shoal_secret *secret, const char *purpose,
                               const void *challenge, size_t challenge_bytes, const uint8_t *proof,
                               size_t proof_bytes)
{
    uint8_t expected[SHOAL_PROOF_BYTES];
    shoal_secret_compute_proof(secret, purpose, challenge, challenge_bytes, expected);
    return proof_bytes == sizeof expected && CRYPTO_memcmp(expected, proof, sizeof expected) == 0;
}
