/* The gRPC server: handles calls on the connections that it adopts. A server with several loops has
 * one listener, and a service on each loop. See call.h for the threading rules. */
#ifndef SHOAL_RPC_GRPC_SERVICE_H
#define SHOAL_RPC_GRPC_SERVICE_H

#include <uv.h>

#include "base/secret.h"
#include "rpc/grpc/call.h"

constexpr uint32_t SHOAL_RPC_CALLS_DEFAULT = 100;

/* The `protocol` of shoal_tls_options for gRPC. */
#define SHOAL_RPC_TLS_PROTOCOL "grpc"

typedef struct shoal_service shoal_service;

typedef struct shoal_method {
    const char *path; /* "/package.Service/Method". An unknown path gets SHOAL_UNIMPLEMENTED. */
    shoal_call_callbacks callbacks;
} shoal_method;

typedef struct shoal_service_options {
    const shoal_method *methods; /* Must outlive the service and its calls. */
    size_t method_count;
    void *context;            /* The initial context of each call. */
    size_t message_bytes_max; /* Incoming limit. 0 means SHOAL_RPC_MESSAGE_BYTES_DEFAULT. */
    uint32_t calls_max;       /* For each connection. 0 means SHOAL_RPC_CALLS_DEFAULT. */
    uint64_t idle_timeout_ms; /* For a connection without calls. 0 means no timeout. */

    /* If set, the service accepts TLS with this secret, which is copied, as well as plain text. A
     * method that requires TLS checks shoal_call_is_encrypted(). */
    const shoal_secret *secret;
} shoal_service_options;

[[nodiscard]] shoal_code shoal_service_new(uv_loop_t *loop, const shoal_service_options *options,
                                           shoal_service **out, shoal_error *error);

/* Takes ownership of the connected socket `fd`. The connection is closed if the HTTP/2 handshake
 * takes more than 20 s. */
void shoal_service_adopt(shoal_service *service, int fd);

/* May be called from any thread until the service is closed. */
size_t shoal_service_get_connection_count(const shoal_service *service);

/* Ends unfinished calls with SHOAL_UNAVAILABLE, and closes each connection once its output is
 * written, or after one second. The calls' `on_end` runs, and the memory is freed, in later loop
 * iterations. `service` may be nullptr. */
void shoal_service_close(shoal_service *service);

#endif
