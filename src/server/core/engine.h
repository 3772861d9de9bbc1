/* The interface between shoal_server and an engine. The server listens and applies the address
 * allowlist. It serializes its calls: `start`, any number of `adopt_connection`, then `stop`. */
#ifndef SHOAL_SERVER_CORE_ENGINE_H
#define SHOAL_SERVER_CORE_ENGINE_H

#include "server/core/settings.h"

/* Valid, with everything that it points to, from `start` until `stop` returns. */
typedef struct shoal_engine_config {
    const shoal_server_settings *settings;
    uint16_t port; /* The server already listens on it. */

    /* Called from any thread if the engine terminates unexpectedly. Wakes the threads in
     * shoal_server_join. `stop` is still called. */
    void (*on_failure)(void *context, const shoal_error *error);
    void *context;
} shoal_engine_config;

typedef struct shoal_engine_ops {
    /* Returns when the engine can serve calls. Sets `*instance` on success. */
    shoal_code (*start)(const shoal_engine_config *config, void **instance, shoal_error *error);

    /* Takes ownership of `fd`, a non-blocking connection from an allowed peer. If the server has a
     * secret, a connection that starts with TLS must be served only after its handshake. */
    void (*adopt_connection)(void *instance, int fd);

    /* Ends all calls with SHOAL_UNAVAILABLE, and frees `instance`. */
    void (*stop)(void *instance);
} shoal_engine_ops;

#endif
