/* The driver's client of the API server. It uses the pod's service account, so that the image needs
 * no kubectl. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_API_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_API_H

#include <jansson.h>

#include "base/error.h"
#include "launch/backends/kubernetes/manifest.h"

constexpr size_t SHOAL_KUBERNETES_RESPONSE_BYTES_MAX = 256 * SHOAL_MIB;

/* The values of `group`. */
#define SHOAL_KUBERNETES_CORE "api/v1"
#define SHOAL_KUBERNETES_BATCH "apis/batch/v1"

typedef struct shoal_kubernetes_api {
    const char *host;
    const char *port;
    char namespace[SHOAL_KUBERNETES_NAME_BYTES + 1];
    struct ssl_ctx_st *tls_context;
} shoal_kubernetes_api;

typedef struct shoal_kubernetes_request {
    const char *method;
    const char *group;
    const json_t *body; /* May be nullptr. For PATCH, a JSON merge patch. */
    json_t **response;  /* Unless nullptr, set to a new reference on success. */
} shoal_kubernetes_request;

/* Reads the server's address, its certificate authority and the namespace from the pod. */
[[nodiscard]] shoal_code shoal_kubernetes_api_open(shoal_kubernetes_api *api, shoal_error *error);
void shoal_kubernetes_api_close(shoal_kubernetes_api *api);

/* Sends `request` for the formatted path within the namespace, such as "pods?labelSelector=a=b",
 * and blocks for the response. Thread-safe. Fails with SHOAL_NOT_FOUND for status 404,
 * SHOAL_ABORTED for 409, SHOAL_PERMISSION_DENIED for 403, SHOAL_INVALID_ARGUMENT for a rejected
 * body, and otherwise with SHOAL_UNAVAILABLE. */
[[nodiscard]] shoal_code shoal_kubernetes_api_call(const shoal_kubernetes_api *api,
                                                   const shoal_kubernetes_request *request,
                                                   shoal_error *error, const char *path_format, ...)
    SHOAL_PRINTF(4, 5);

/* Parses an HTTP `response`, a string, with the results of shoal_kubernetes_api_call. */
[[nodiscard]] shoal_code shoal_kubernetes_parse_response(const char *response, json_t **out,
                                                         shoal_error *error);

#endif
