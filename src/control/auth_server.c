#include "control/auth_server.h"

#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "rpc/grpc/service.h"

/* The context of a call from its start until it is authenticated or ends. */
typedef struct pending_call {
    shoal_auth_server *server;
    const shoal_auth_method *method;
    shoal_call *call;
    shoal_auth_handshake handshake;
    bool is_encrypted; /* TLS has proved the secret, so the request is the first message. */
    bool is_challenged;
    struct pending_call *prev, *next;
} pending_call;

struct shoal_auth_server {
    shoal_auth_server_options options;
    shoal_service *service;
    pending_call *pending_calls;
    shoal_method rpc_methods[]; /* One for each of `options.methods`. */
};

/* `path` is always one that the server registered. */
static const shoal_auth_method *find_method(const shoal_auth_server *server, const char *path)
{
    const shoal_auth_method *method = server->options.methods;
    while (strcmp(method->protocol->path, path) != 0) {
        method++;
    }
    return method;
}

static void on_start(shoal_call *call, void *context)
{
    shoal_auth_server *server = context;
    bool is_encrypted = shoal_call_is_encrypted(call);
    if (!is_encrypted &&
        shoal_encryption_is_required(server->options.encryption, shoal_call_get_socket(call))) {
        shoal_call_fail(
            call, SHOAL_UNAUTHENTICATED,
            "the job requires encryption, and this connection from another host is in plain "
            "text; set SHOAL_ENCRYPTION=on, or =always behind a forwarded port");
        shoal_call_abandon(call);
        return;
    }
    pending_call *pending = malloc(sizeof *pending);
    if (pending == nullptr) {
        shoal_call_abandon(call);
        return;
    }
    *pending = (pending_call){.server = server,
                              .method = find_method(server, shoal_call_get_path(call)),
                              .call = call,
                              .is_encrypted = is_encrypted};
    DL_APPEND(server->pending_calls, pending);
    shoal_call_set_context(call, pending);
    /* This replaces the client's grpc-timeout, so that a client can extend its own timeout. */
    shoal_call_set_timeout(call, server->options.handshake_timeout_ms);
}

static void remove_pending_call(shoal_auth_server *server, pending_call *pending)
{
    DL_DELETE(server->pending_calls, pending);
    free(pending);
}

static shoal_code handle_hello(pending_call *pending, const ProtobufCMessage *envelope,
                               shoal_error *error)
{
    const Shoal__Hello *hello = shoal_envelope_get_handshake(envelope);
    if (hello == nullptr) {
        return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                          "handshake failed: expected message 'hello', received '%s'",
                          shoal_envelope_get_field_name(envelope));
    }
    Shoal__Challenge challenge;
    SHOAL_TRY(shoal_auth_make_challenge(&pending->handshake, &pending->server->options.secret,
                                        hello, &challenge, error));
    shoal_envelope_send_handshake(pending->call, pending->method->protocol->server_envelope,
                                  &challenge.base);
    pending->is_challenged = true;
    return SHOAL_OK;
}

/* On success, frees `pending` and passes its call to the method, which may close the server. */
static shoal_code handle_request(pending_call *pending, const ProtobufCMessage *envelope,
                                 shoal_error *error)
{
    shoal_auth_server *server = pending->server;
    const shoal_auth_method *method = pending->method;
    const ProtobufCBinaryData *proof = shoal_envelope_get_proof(envelope);
    if (proof == nullptr) {
        return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                          "handshake failed: expected a request with a proof, received '%s'",
                          shoal_envelope_get_field_name(envelope));
    }
    if (!pending->is_encrypted) {
        SHOAL_TRY(shoal_auth_verify_proof(&pending->handshake, &server->options.secret,
                                          method->protocol->role, *proof, error));
    }

    static const shoal_call_callbacks no_callbacks;
    shoal_call *call = pending->call;
    remove_pending_call(server, pending);
    shoal_call_set_callbacks(call, &no_callbacks, nullptr);
    shoal_call_set_timeout(call, 0);
    shoal_call_set_message_limit(call, method->protocol->client_envelope_bytes_max);
    method->on_request(call, server->options.context, envelope);
    return SHOAL_OK;
}

static void on_message(shoal_call *call, void *context, shoal_message *message)
{
    pending_call *pending = context;
    shoal_error error;
    shoal_code code = pending->is_encrypted || pending->is_challenged
                          ? handle_request(pending, message->proto, &error)
                          : handle_hello(pending, message->proto, &error);
    if (code != SHOAL_OK) {
        shoal_call_finish(call, &error);
    }
}

static void on_end(shoal_call *, void *context, const shoal_error *)
{
    pending_call *pending = context;
    remove_pending_call(pending->server, pending);
}

shoal_code shoal_auth_server_new(uv_loop_t *loop, const shoal_auth_server_options *options,
                                 shoal_auth_server **out, shoal_error *error)
{
    shoal_auth_server *server =
        malloc(sizeof *server + options->method_count * sizeof *server->rpc_methods);
    if (server == nullptr) {
        return shoal_fail_memory(error, "an authenticated server");
    }
    *server = (shoal_auth_server){.options = *options};
    for (size_t i = 0; i < options->method_count; i++) {
        const shoal_auth_protocol *protocol = options->methods[i].protocol;
        server->rpc_methods[i] = (shoal_method){.path = protocol->path,
                                                .callbacks = {.type = protocol->client_envelope,
                                                              .streaming = true,
                                                              .on_start = on_start,
                                                              .on_message = on_message,
                                                              .on_end = on_end}};
    }

    const shoal_service_options service_options = {
        .methods = server->rpc_methods,
        .method_count = options->method_count,
        .context = server,
        .message_bytes_max = options->handshake_bytes_max,
        .calls_max = options->calls_max,
        .idle_timeout_ms = options->handshake_timeout_ms,
        .secret = &options->secret,
    };
    shoal_code code = shoal_service_new(loop, &service_options, &server->service, error);
    if (code != SHOAL_OK) {
        free(server);
        return code;
    }
    *out = server;
    return SHOAL_OK;
}

void shoal_auth_server_adopt(shoal_auth_server *server, int fd)
{
    shoal_service_adopt(server->service, fd);
}

bool shoal_auth_server_has_handshakes(const shoal_auth_server *server)
{
    return server->pending_calls != nullptr;
}

void shoal_auth_server_close(shoal_auth_server *server)
{
    if (server == nullptr) {
        return;
    }
    /* Pending calls point into `rpc_methods`, so they cannot outlive the server. */
    while (server->pending_calls != nullptr) {
        shoal_call *call = server->pending_calls->call;
        shoal_call_fail(call, SHOAL_UNAVAILABLE, "the server is stopping");
        shoal_call_abandon(call);
        remove_pending_call(server, server->pending_calls);
    }
    shoal_service_close(server->service);
    free(server);
}
