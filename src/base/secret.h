/* Challenge-response proofs of the job's secret, which itself is never sent. */
#ifndef SHOAL_BASE_SECRET_H
#define SHOAL_BASE_SECRET_H

#include <stddef.h>
#include <stdint.h>

#define SHOAL_NONCE_BYTES 16
#define SHOAL_SHA256_BYTES 32
#define SHOAL_PROOF_BYTES SHOAL_SHA256_BYTES
#define SHOAL_SECRET_TEXT_BYTES 65 /* With the NUL. */

/* The HMAC key derived from a secret's text. */
typedef struct shoal_secret {
    uint8_t key[SHOAL_SHA256_BYTES];
} shoal_secret;

/* Fills `out` from the kernel's cryptographic generator. */
void shoal_random_bytes(void *out, size_t size_bytes);

void shoal_sha256(const void *data, size_t size_bytes, uint8_t digest[SHOAL_SHA256_BYTES]);

/* Generates the text of a random secret. */
void shoal_secret_generate(char text[SHOAL_SECRET_TEXT_BYTES]);

/* Derives the key. Surrounding white space is ignored, since secrets are read from files. */
shoal_secret shoal_secret_from_text(const char *text);

/* Computes the HMAC-SHA-256 of `purpose` and `challenge`. Each side of each protocol has its own
 * `purpose`, so a proof cannot be replayed elsewhere. */
void shoal_secret_compute_proof(const shoal_secret *secret, const char *purpose,
                                const void *challenge, size_t challenge_bytes,
                                uint8_t proof[SHOAL_PROOF_BYTES]);
bool shoal_secret_verify_proof(const shoal_secret *secret, const char *purpose,
                               const void *challenge, size_t challenge_bytes, const uint8_t *proof,
                               size_t proof_bytes);

#endif
