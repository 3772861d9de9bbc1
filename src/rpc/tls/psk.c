#include "rpc/tls/psk.h"

#include <stdatomic.h>
#include <string.h>

/* Sent in plain text, so it does not depend on the job. */
static const unsigned char IDENTITY[] = {'s', 'h', 'o', 'a', 'l'};

static const char CIPHER_SUITE[] = "TLS_AES_128_GCM_SHA256";
static const unsigned char CIPHER_SUITE_ID[] = {0x13, 0x01};

shoal_psk shoal_psk_derive(const shoal_secret *secret, const char *protocol)
{
    shoal_psk psk;
    shoal_secret_compute_proof(secret, "tls psk", protocol, strlen(protocol), psk.key);
    return psk;
}

/* OpenSSL takes a pre-shared key in the form of a session. Returns nullptr on failure. */
static SSL_SESSION *create_psk_session(SSL *ssl)
{
    const shoal_psk *psk = SSL_get_app_data(ssl);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session == nullptr || !SSL_SESSION_set1_master_key(session, psk->key, sizeof psk->key) ||
        !SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, CIPHER_SUITE_ID)) ||
        !SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
        SSL_SESSION_free(session);
        return nullptr;
    }
    return session;
}

static int offer_psk(SSL *ssl, const EVP_MD *, const unsigned char **identity,
                     size_t *identity_bytes, SSL_SESSION **session)
{
    *identity = IDENTITY;
    *identity_bytes = sizeof IDENTITY;
    *session = create_psk_session(ssl);
    return *session != nullptr;
}

/* A server has no certificate, so a handshake without the key fails. */
static int find_psk(SSL *ssl, const unsigned char *identity, size_t identity_bytes,
                    SSL_SESSION **session)
{
    bool is_known =
        identity_bytes == sizeof IDENTITY && memcmp(identity, IDENTITY, sizeof IDENTITY) == 0;
    *session = is_known ? create_psk_session(ssl) : nullptr;
    return *session != nullptr;
}

/* Without this, a client would accept a server that ignores the key and sends a certificate. */
static int reject_certificate(X509_STORE_CTX *, void *)
{
    return 0;
}

static SSL_CTX *create_context(void)
{
    /* The system's configuration may load modules built for another OpenSSL. An exit handler would
     * free OpenSSL's state while Shoal's threads still use it. */
    if (!OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr)) {
        return nullptr;
    }
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (context == nullptr || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, CIPHER_SUITE) ||
        !SSL_CTX_set1_groups_list(context, "X25519") || !SSL_CTX_set_num_tickets(context, 0)) {
        SSL_CTX_free(context);
        return nullptr;
    }
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_psk);
    SSL_CTX_set_psk_find_session_callback(context, find_psk);
    SSL_CTX_set_cert_verify_callback(context, reject_certificate, nullptr);
    return context;
}

/* Returns the process's context, which is never freed. A failure to create it is not cached. */
static SSL_CTX *get_context(void)
{
    static SSL_CTX *_Atomic shared_context;
    if (shared_context == nullptr) {
        SSL_CTX *context = create_context();
        SSL_CTX *expected = nullptr;
        if (!atomic_compare_exchange_strong(&shared_context, &expected, context)) {
            SSL_CTX_free(context);
        }
    }
    return shared_context;
}

SSL *shoal_psk_create_ssl(shoal_psk *psk, bool is_client)
{
    SSL_CTX *context = get_context();
    SSL *ssl = context != nullptr ? SSL_new(context) : nullptr;
    if (ssl == nullptr || !SSL_set_app_data(ssl, psk)) {
        SSL_free(ssl);
        return nullptr;
    }
    if (is_client) {
        SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
        SSL_set_connect_state(ssl);
    } else {
        SSL_set_accept_state(ssl);
    }
    return ssl;
}
