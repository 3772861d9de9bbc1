#include "rpc/grpc/service.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "rpc/grpc/http2_connection.h"
#include "rpc/net/socket.h"

struct shoal_service {
    shoal_rpc_context *rpc_context;
};

shoal_code shoal_service_new(uv_loop_t *loop, const shoal_service_options *options,
                             shoal_service **out, shoal_error *error)
{
    shoal_service *service = malloc(sizeof *service);
    shoal_rpc_context *rpc_context =
        service != nullptr ? shoal_rpc_context_new(loop, true, options) : nullptr;
    if (rpc_context == nullptr) {
        free(service);
        return shoal_fail_memory(error, "a service");
    }
    service->rpc_context = rpc_context;
    *out = service;
    return SHOAL_OK;
}

void shoal_service_adopt(shoal_service *service, int fd)
{
    shoal_socket_tune(fd);
    shoal_address peer = shoal_socket_get_peer_address(fd);
    shoal_error error;
    if (shoal_http2_connection_new(service->rpc_context, fd, &peer, nullptr, nullptr, &error) !=
        SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
    }
}

size_t shoal_service_get_connection_count(const shoal_service *service)
{
    return service->rpc_context->connection_count;
}

void shoal_service_close(shoal_service *service)
{
    if (service == nullptr) {
        return;
    }
    /* Lingering connections still parse request headers, and the caller may free the methods. */
    service->rpc_context->options.method_count = 0;
    shoal_http2_connection_close_all(service->rpc_context);
    shoal_rpc_context_release(service->rpc_context);
    free(service);
}
