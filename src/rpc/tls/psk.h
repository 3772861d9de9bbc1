/* The OpenSSL configuration: TLS 1.3 only, with an external pre-shared key (RFC 8446, section 2.2),
 * an ephemeral X25519 exchange for forward secrecy, and AES-128-GCM. There are no certificates,
 * tickets or early data. Private to this directory. */
#ifndef SHOAL_RPC_TLS_PSK_H
#define SHOAL_RPC_TLS_PSK_H

#include <openssl/ssl.h>

#include "base/secret.h"

typedef struct shoal_psk {
    uint8_t key[SHOAL_PROOF_BYTES];
} shoal_psk;

/* Derives the key of `protocol` from the job's secret. */
shoal_psk shoal_psk_derive(const shoal_secret *secret, const char *protocol);

/* Returns an SSL object that authenticates with `psk`, which must outlive it, or nullptr if an
 * allocation fails. Initializes OpenSSL on first use, so that a process without encrypted
 * connections never does. Thread-safe. */
SSL *shoal_psk_create_ssl(shoal_psk *psk, bool is_client);

#endif
