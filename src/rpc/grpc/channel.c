/* A connection attempt resolves the target and connects to each of its addresses in turn, until a
 * server sends its SETTINGS. Calls are queued until then, so a call that fails before its
 * `on_start` has certainly not reached a server. */
#include "rpc/grpc/channel.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/secret.h"
#include "rpc/grpc/call_state.h"
#include "rpc/grpc/http2_connection.h"
#include "rpc/net/backoff.h"
#include "rpc/net/resolve.h"
#include "rpc/net/socket.h"
#include "rpc/tls/job_servers.h"

struct shoal_channel {
    shoal_rpc_context *rpc_context;
    shoal_host_port target;
    char authority[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_list waiting_calls; /* Calls that have no connection yet. */

    uv_timer_t connect_timer;
    shoal_backoff backoff;
    shoal_lookup *lookup;
    shoal_address_list addresses;
    size_t next_address_index;

    shoal_http2_connection *connection; /* For new calls. It may still be connecting. */
    shoal_http2_connection_observer observer;
    bool awaits_tls_offer; /* It uses plain text until the server offers TLS with its secret. */
};

static void on_connect_timer(uv_timer_t *timer);

static void fail_connect_attempt(shoal_channel *channel, const shoal_error *cause)
{
    for (shoal_list *link = channel->waiting_calls.next; link != &channel->waiting_calls;) {
        shoal_call *call = SHOAL_CONTAINER_OF(link, shoal_call, link);
        link = link->next;
        shoal_call_on_connect_failed(call, cause);
    }
    uv_timer_start(&channel->connect_timer, on_connect_timer,
                   shoal_backoff_next_ms(&channel->backoff), 0);
}

/* `cause` holds the error of the previous address, and is overwritten by later ones. */
static void try_next_address(shoal_channel *channel, shoal_error *cause)
{
    while (channel->next_address_index < channel->addresses.count) {
        const shoal_address *address = &channel->addresses.items[channel->next_address_index++];
        int fd;
        if (shoal_socket_connect(address, &fd, cause) == SHOAL_OK &&
            shoal_http2_connection_new(channel->rpc_context, fd, address, &channel->observer,
                                       &channel->connection, cause) == SHOAL_OK) {
            return;
        }
    }
    fail_connect_attempt(channel, cause);
}

static void on_resolved(void *context, const shoal_address_list *addresses,
                        const shoal_error *error)
{
    shoal_channel *channel = context;
    channel->lookup = nullptr;
    if (addresses == nullptr) {
        fail_connect_attempt(channel, error);
        return;
    }
    channel->addresses = *addresses;
    channel->next_address_index = 0;
    try_next_address(channel, &(shoal_error){});
}

static void on_connect_timer(uv_timer_t *timer)
{
    shoal_channel *channel = SHOAL_CONTAINER_OF(timer, shoal_channel, connect_timer);
    shoal_error error;
    if (!shoal_list_is_empty(&channel->waiting_calls) &&
        shoal_lookup_start(timer->loop, channel->target.host, channel->target.port, on_resolved,
                           channel, &channel->lookup, &error) != SHOAL_OK) {
        fail_connect_attempt(channel, &error);
    }
}

/* A call without `wait_for_ready` sets `skip_backoff`, so that it fails only on the result of a
 * current attempt. */
static void schedule_connect(shoal_channel *channel, bool skip_backoff)
{
    bool is_connecting = channel->lookup != nullptr || channel->connection != nullptr;
    if (!is_connecting && (skip_backoff || !uv_is_active((uv_handle_t *)&channel->connect_timer))) {
        uv_timer_start(&channel->connect_timer, on_connect_timer, 0, 0);
    }
}

/* Closes the connection once its calls have ended, and opens another for new calls. */
static void replace_connection(shoal_http2_connection *connection)
{
    shoal_http2_session_submit_goaway(&connection->session);
    shoal_http2_connection_flush(connection);
    shoal_http2_connection_set_draining(connection);
}

static void start_waiting_calls(shoal_channel *channel)
{
    shoal_http2_connection *connection = channel->connection;
    while (!shoal_list_is_empty(&channel->waiting_calls)) {
        if (!shoal_http2_session_has_stream_ids(&connection->session)) {
            replace_connection(connection);
            return;
        }
        shoal_call *call = SHOAL_CONTAINER_OF(channel->waiting_calls.next, shoal_call, link);
        shoal_call_attach(call, connection);
        if (!shoal_http2_session_submit_request(call, channel->authority)) {
            shoal_call_end(call, SHOAL_RESOURCE_EXHAUSTED, "no memory for a call");
        }
    }
}

static void on_ready(shoal_http2_connection_observer *observer)
{
    shoal_channel *channel = SHOAL_CONTAINER_OF(observer, shoal_channel, observer);
    shoal_http2_connection *connection = channel->connection;
    channel->backoff.failure_count = 0;
    if (channel->awaits_tls_offer && connection->session.has_tls_offer &&
        shoal_encryption_should_start(SHOAL_ENCRYPTION_ON, connection->fd, &connection->peer)) {
        channel->awaits_tls_offer = false;
        channel->rpc_context->encryption = SHOAL_ENCRYPTION_ON;
        replace_connection(connection);
    } else {
        start_waiting_calls(channel);
    }
}

static void on_draining(shoal_http2_connection_observer *observer, const shoal_error *cause)
{
    shoal_channel *channel = SHOAL_CONTAINER_OF(observer, shoal_channel, observer);
    bool was_ready = channel->connection->ready;
    channel->connection = nullptr;
    if (was_ready) {
        schedule_connect(channel, true);
    } else {
        shoal_error last_cause = *cause;
        try_next_address(channel, &last_cause);
    }
}

shoal_code shoal_channel_new(uv_loop_t *loop, const char *target, size_t message_bytes_max,
                             shoal_channel **out, shoal_error *error)
{
    shoal_host_port parsed;
    SHOAL_TRY(shoal_host_port_parse(target, -1, &parsed, error));
    if (parsed.host[0] == '\0' || parsed.port == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "invalid address \"%s\": it lacks a %s",
                          target, parsed.port == 0 ? "port" : "host");
    }

    const shoal_service_options options = {.message_bytes_max = message_bytes_max};
    shoal_channel *channel = calloc(1, sizeof *channel);
    shoal_rpc_context *rpc_context =
        channel != nullptr ? shoal_rpc_context_new(loop, false, &options) : nullptr;
    if (rpc_context == nullptr) {
        free(channel);
        return shoal_fail_memory(error, "a channel");
    }

    channel->rpc_context = rpc_context;
    channel->target = parsed;
    channel->observer = (shoal_http2_connection_observer){on_ready, on_draining};
    shoal_host_port_format(parsed.host, parsed.port, channel->authority);
    shoal_list_init(&channel->waiting_calls);
    uv_timer_init(loop, &channel->connect_timer);
    shoal_random_bytes(&channel->backoff.rng_state, sizeof channel->backoff.rng_state);
    *out = channel;
    return SHOAL_OK;
}

void shoal_channel_set_encryption(shoal_channel *channel, const shoal_secret *secret,
                                  shoal_encryption encryption)
{
    shoal_rpc_context_set_secret(channel->rpc_context, secret);
    channel->rpc_context->encryption = encryption;
}

void shoal_channel_set_encryption_for_server(shoal_channel *channel, uint16_t port)
{
    shoal_secret secret;
    shoal_encryption encryption = shoal_encryption_read_environment();
    if (encryption == SHOAL_ENCRYPTION_OFF || !shoal_job_servers_read_secret(&secret)) {
        return;
    }
    channel->awaits_tls_offer = !shoal_job_servers_requires_tls(port, encryption);
    shoal_channel_set_encryption(channel, &secret,
                                 channel->awaits_tls_offer ? SHOAL_ENCRYPTION_OFF : encryption);
}

static void on_closed(uv_handle_t *timer)
{
    free(SHOAL_CONTAINER_OF(timer, shoal_channel, connect_timer));
}

void shoal_channel_close(shoal_channel *channel)
{
    if (channel == nullptr) {
        return;
    }
    shoal_rpc_context *rpc_context = channel->rpc_context;
    shoal_lookup_cancel(channel->lookup);
    shoal_call_end_all(&channel->waiting_calls, SHOAL_CANCELLED, SHOAL_CHANNEL_CLOSED_MESSAGE);
    shoal_call_end_all(&rpc_context->detached_calls, SHOAL_CANCELLED, SHOAL_CHANNEL_CLOSED_MESSAGE);
    shoal_http2_connection_close_all(rpc_context);
    shoal_rpc_context_release(rpc_context);
    uv_close((uv_handle_t *)&channel->connect_timer, on_closed);
}

static void start_or_connect(shoal_channel *channel, bool skip_backoff)
{
    if (channel->connection != nullptr && channel->connection->ready) {
        start_waiting_calls(channel);
    } else {
        schedule_connect(channel, skip_backoff);
    }
}

void shoal_channel_requeue_call(shoal_channel *channel, shoal_call *call)
{
    shoal_list_append(&channel->waiting_calls, &call->link);
    start_or_connect(channel, true);
}

shoal_code shoal_channel_start_call(shoal_channel *channel, const shoal_call_options *options,
                                    shoal_call **out, shoal_error *error)
{
    shoal_call *call = shoal_call_new(channel->rpc_context, options->callbacks, options->context);
    if (call == nullptr) {
        return shoal_fail_memory(error, "a call");
    }
    call->path = options->path;
    call->wait_for_ready = options->wait_for_ready;
    call->retry_channel = channel;
    shoal_list_append(&channel->waiting_calls, &call->link);
    shoal_call_set_timeout(call, options->timeout_ms);
    start_or_connect(channel, !options->wait_for_ready);
    *out = call;
    return SHOAL_OK;
}

shoal_code shoal_channel_send_request(shoal_channel *channel, const shoal_call_options *options,
                                      const ProtobufCMessage *request, shoal_call **out,
                                      shoal_error *error)
{
    shoal_call *call;
    SHOAL_TRY(shoal_channel_start_call(channel, options, &call, error));
    shoal_call_send(call, request);
    shoal_call_half_close(call);
    if (out != nullptr) {
        *out = call;
    }
    return SHOAL_OK;
}
