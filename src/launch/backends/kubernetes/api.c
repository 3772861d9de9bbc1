/* Each request is HTTP/1.0 on a connection of its own, so that a response is never chunked and ends
 * with the connection. */
#include "launch/backends/kubernetes/api.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/file.h"
#include "base/text.h"
#include "launch/backends/kubernetes/object.h"
#include "rpc/net/address.h"

#define ACCOUNT_DIRECTORY "/var/run/secrets/kubernetes.io/serviceaccount"

constexpr int IO_TIMEOUT_S = 15;
constexpr size_t TOKEN_BYTES = 16 * SHOAL_KIB;

shoal_code shoal_kubernetes_api_open(shoal_kubernetes_api *api, shoal_error *error)
{
    *api = (shoal_kubernetes_api){.host = getenv("KUBERNETES_SERVICE_HOST"),
                                  .port = getenv("KUBERNETES_SERVICE_PORT")};
    shoal_file_read_text(ACCOUNT_DIRECTORY "/namespace", api->namespace, sizeof api->namespace);
    api->namespace[strcspn(api->namespace, "\n")] = '\0';
    if (api->host == nullptr || api->port == nullptr || api->namespace[0] == '\0') {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "the pod lacks KUBERNETES_SERVICE_HOST or " ACCOUNT_DIRECTORY);
    }
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    X509_VERIFY_PARAM *identity = context != nullptr ? SSL_CTX_get0_param(context) : nullptr;
    if (context == nullptr || SSL_CTX_load_verify_file(context, ACCOUNT_DIRECTORY "/ca.crt") != 1 ||
        (X509_VERIFY_PARAM_set1_ip_asc(identity, api->host) != 1 &&
         X509_VERIFY_PARAM_set1_host(identity, api->host, 0) != 1)) {
        SSL_CTX_free(context);
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "cannot load the API server's certificate from " ACCOUNT_DIRECTORY);
    }
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF); /* Truncated JSON is an error. */
    api->tls_context = context;
    return SHOAL_OK;
}

void shoal_kubernetes_api_close(shoal_kubernetes_api *api)
{
    SSL_CTX_free(api->tls_context);
}

static shoal_code connect_socket(const shoal_kubernetes_api *api, int *out, shoal_error *error)
{
    struct addrinfo *address;
    int result =
        getaddrinfo(api->host, api->port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address);
    if (result != 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "%s", gai_strerror(result));
    }
    const struct timeval timeout = {.tv_sec = IO_TIMEOUT_S};
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool is_connected = fd >= 0 &&
                        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 &&
                        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
                        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0 &&
                        connect(fd, address->ai_addr, address->ai_addrlen) == 0;
    int connect_errno = errno == EINPROGRESS ? ETIMEDOUT : errno;
    freeaddrinfo(address);
    if (!is_connected) {
        if (fd >= 0) {
            close(fd);
        }
        return shoal_fail(error, SHOAL_UNAVAILABLE, "%s", strerror(connect_errno));
    }
    *out = fd;
    return SHOAL_OK;
}

/* Sends `request`, and copies the response to `output`. Returns false if the connection fails. */
static bool exchange_over_tls(SSL *tls, const char *request, FILE *output)
{
    size_t size_bytes;
    if (SSL_connect(tls) != 1 || SSL_write_ex(tls, request, strlen(request), &size_bytes) != 1) {
        return false;
    }
    char buffer[16 * SHOAL_KIB];
    for (size_t total_bytes = 0; SSL_read_ex(tls, buffer, sizeof buffer, &size_bytes) == 1;) {
        total_bytes += size_bytes;
        if (total_bytes > SHOAL_KUBERNETES_RESPONSE_BYTES_MAX) {
            errno = EMSGSIZE;
            return false;
        }
        fwrite(buffer, 1, size_bytes, output);
    }
    return SSL_get_error(tls, 0) == SSL_ERROR_ZERO_RETURN;
}

static shoal_code exchange(const shoal_kubernetes_api *api, const char *request, FILE *output,
                           shoal_error *error)
{
    int fd;
    SHOAL_TRY(connect_socket(api, &fd, error));
    ERR_clear_error();
    SSL *tls = SSL_new(api->tls_context);
    shoal_code code = SHOAL_OK;
    if (tls == nullptr || SSL_set_fd(tls, fd) != 1 || !exchange_over_tls(tls, request, output)) {
        const char *system_reason = strerror(errno == EAGAIN ? ETIMEDOUT : errno);
        const char *tls_reason = ERR_reason_error_string(ERR_get_error());
        code = shoal_fail(error, SHOAL_UNAVAILABLE, "%s",
                          tls_reason != nullptr ? tls_reason : system_reason);
    }
    ERR_clear_error();
    SSL_free(tls);
    close(fd);
    return code;
}

static shoal_code get_error_code(long http_status)
{
    switch (http_status) {
    case 400:
    case 413:
    case 422:
        return SHOAL_INVALID_ARGUMENT;
    case 403:
        return SHOAL_PERMISSION_DENIED;
    case 404:
        return SHOAL_NOT_FOUND;
    case 409:
        return SHOAL_ABORTED;
    default:
        return SHOAL_UNAVAILABLE;
    }
}

shoal_code shoal_kubernetes_parse_response(const char *response, json_t **out, shoal_error *error)
{
    const char *body = strstr(response, "\r\n\r\n");
    if (!shoal_starts_with(response, "HTTP/1.") || body == nullptr) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "the API server's response is not HTTP");
    }
    long status = strtol(response + strcspn(response, " "), nullptr, 10);
    json_t *object = json_loads(body, 0, nullptr);
    shoal_code code = SHOAL_OK;
    if (!json_is_object(object)) {
        code = shoal_fail(error, SHOAL_UNAVAILABLE,
                          "the API server's response (status %ld) is not a JSON object", status);
    } else if (status / 100 != 2) {
        code = get_error_code(status);
        shoal_error_set(error, code, "%s", shoal_kubernetes_get_string(object, "message"));
    } else if (out != nullptr) {
        *out = json_incref(object);
    }
    json_decref(object);
    return code;
}

/* Returns the text of the request, which the caller frees, or nullptr if allocation fails. */
static char *format_request(const shoal_kubernetes_api *api,
                            const shoal_kubernetes_request *request, const char *path)
{
    char token[TOKEN_BYTES]; /* The kubelet rotates it. */
    shoal_file_read_text(ACCOUNT_DIRECTORY "/token", token, sizeof token);
    char host[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_host_port_format(api->host, (uint16_t)strtoul(api->port, nullptr, 10), host);
    char *body = request->body != nullptr ? json_dumps(request->body, JSON_COMPACT) : strdup("");
    char *text;
    if (body == nullptr ||
        asprintf(&text,
                 "%s /%s/namespaces/%s/%s HTTP/1.0\r\nHost: %s\r\nUser-Agent: shoal\r\n"
                 "Authorization: Bearer %.*s\r\nContent-Type: application/%sjson\r\n"
                 "Content-Length: %zu\r\n\r\n%s",
                 request->method, request->group, api->namespace, path, host,
                 (int)strcspn(token, "\r\n"), token,
                 strcmp(request->method, "PATCH") == 0 ? "merge-patch+" : "", strlen(body),
                 body) < 0) {
        text = nullptr;
    }
    free(body);
    return text;
}

shoal_code shoal_kubernetes_api_call(const shoal_kubernetes_api *api,
                                     const shoal_kubernetes_request *request, shoal_error *error,
                                     const char *path_format, ...)
{
    char path[512];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    char *text = format_request(api, request, path);
    char *response = nullptr;
    size_t response_bytes;
    FILE *output = text != nullptr ? open_memstream(&response, &response_bytes) : nullptr;
    shoal_code code = output != nullptr ? exchange(api, text, output, error) : SHOAL_OK;
    if (output == nullptr || fclose(output) != 0 || response == nullptr) {
        code = shoal_fail_memory(error, "a request to the API server");
    } else if (code != SHOAL_OK) {
        shoal_error_prefix(error, "cannot reach the API server at %s", api->host);
    } else {
        code = shoal_kubernetes_parse_response(response, request->response, error);
    }
    free(response);
    free(text);
    return code;
}
