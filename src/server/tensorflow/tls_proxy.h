/* Terminates TLS for TensorFlow's server, which cannot. On a thread of its own, the proxy passes a
 * plain-text connection on unchanged. For a TLS connection it passes on one end of a socket pair,
 * and relays between the session and the other end. */
#ifndef SHOAL_SERVER_TENSORFLOW_TLS_PROXY_H
#define SHOAL_SERVER_TENSORFLOW_TLS_PROXY_H

#include <shoal/error.h>

#include "base/secret.h"

typedef struct shoal_tls_proxy shoal_tls_proxy;

/* Takes ownership of `fd`, a plain-text connection. Runs on the proxy's thread. */
typedef void shoal_tls_proxy_callback(void *context, int fd);

/* `secret` must outlive the proxy. */
[[nodiscard]] shoal_code shoal_tls_proxy_start(const shoal_secret *secret,
                                               shoal_tls_proxy_callback *on_connection,
                                               void *context, shoal_tls_proxy **out,
                                               shoal_error *error);

/* Takes ownership of `fd`, an accepted connection. Thread-safe. */
void shoal_tls_proxy_adopt(shoal_tls_proxy *proxy, int fd);

/* Closes the relayed connections, and frees `proxy`, which may be nullptr. */
void shoal_tls_proxy_stop(shoal_tls_proxy *proxy);

#endif
