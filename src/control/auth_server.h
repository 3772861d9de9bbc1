/* The server side of authenticated streams: a gRPC service that runs the handshake on each call,
 * and passes the call to its method only after the client has proved that it has the job's secret.
 *
 * An unauthenticated client is limited to small messages and a short timeout, and reaches no code
 * of the method. Use the server only on the thread of its loop, where its callbacks run too. */
#ifndef SHOAL_CONTROL_AUTH_SERVER_H
#define SHOAL_CONTROL_AUTH_SERVER_H

#include <uv.h>

#include "control/auth_protocol.h"
#include "rpc/tls/policy.h"

typedef struct shoal_auth_server shoal_auth_server;

typedef struct shoal_auth_method {
    const shoal_auth_protocol *protocol;

    /* Takes ownership of an authenticated `call`, which has no timeout. `context` is the server's,
     * and `envelope` is the protocol's `client_envelope` that holds the request. The function must
     * either call shoal_call_set_callbacks(), with that type and `streaming`, or end the call. */
    void (*on_request)(shoal_call *call, void *context, const void *envelope);
} shoal_auth_method;

typedef struct shoal_auth_server_options {
    const shoal_auth_method *methods; /* Must outlive the server. */
    size_t method_count;
    void *context;
    shoal_secret secret;
    shoal_encryption encryption; /* Unless it is off, plain text from another host is refused. */
    size_t handshake_bytes_max;  /* The size limit for an unauthenticated client's messages. */

    /* Bounds each handshake, and the time for which a connection may have no call. */
    uint64_t handshake_timeout_ms;
    uint32_t calls_max; /* Concurrent calls on one connection. */
} shoal_auth_server_options;

/* Fails only if an allocation fails. */
[[nodiscard]] shoal_code shoal_auth_server_new(uv_loop_t *loop,
                                               const shoal_auth_server_options *options,
                                               shoal_auth_server **out, shoal_error *error);

/* Takes ownership of the connected socket `fd`, and serves the calls on it. */
void shoal_auth_server_adopt(shoal_auth_server *server, int fd);

/* Returns whether any call has started and is not yet authenticated. */
bool shoal_auth_server_has_handshakes(const shoal_auth_server *server);

/* Frees `server`, which may be nullptr, and ends its unfinished calls with SHOAL_UNAVAILABLE as
 * shoal_service_close() does. May be called from any callback. */
void shoal_auth_server_close(shoal_auth_server *server);

#endif
