#include "server/vouching_client.h"

#include <stdlib.h>
#include <unistd.h>

#include <utlist.h>

#include "base/error.h"
#include "control/driver_location.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

constexpr uint64_t QUERY_TIMEOUT_MS = 20000;
constexpr size_t PENDING_QUERIES_MAX = 16384;

typedef struct shoal_pending_query {
    uint64_t id;
    int fd;
    shoal_address peer;
    uint64_t deadline_ms; /* On the loop's clock. */
    struct shoal_pending_query *prev, *next;
} pending_query;

static void finish_query(shoal_vouching_client *client, pending_query *query,
                         Shoal__OwnerReply__Result result, const char *text)
{
    DL_DELETE(client->queries, query);
    client->query_count--;
    client->on_reply(client->context, query->fd, &query->peer, result, text);
    free(query);
}

static void expire_queries(uv_timer_t *timer)
{
    shoal_vouching_client *client = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    while (client->queries != nullptr && client->queries->deadline_ms <= now_ms) {
        finish_query(client, client->queries, SHOAL__OWNER_REPLY__RESULT__UNKNOWN,
                     client->driver != nullptr && !shoal_reconnector_is_confirmed(client->driver)
                         ? "the job's driver is missing"
                         : "the query to its host's agent timed out");
    }
    if (client->queries != nullptr) {
        uv_timer_start(timer, expire_queries, client->queries->deadline_ms - now_ms, 0);
    }
}

static void send_query(shoal_vouching_client *client, const pending_query *query)
{
    char client_address[SHOAL_ADDRESS_TEXT_BYTES], server_address[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_address local = shoal_socket_get_local_address(query->fd);
    Shoal__OwnerQuery message = SHOAL__OWNER_QUERY__INIT;
    message.id = query->id;
    message.client_address = (char *)shoal_address_format(&query->peer, client_address);
    message.server_address = (char *)shoal_address_format(&local, server_address);
    shoal_auth_client_send(shoal_reconnector_get_stream(client->driver),
                           &SHOAL_FROM_VOUCHING_CLIENT(QUERY, query, &message).base);
}

static shoal_code on_authenticated(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    shoal_vouching_client *client = context;
    Shoal__FromVouchingClient__Open open = SHOAL__FROM_VOUCHING_CLIENT__OPEN__INIT;
    open.proof = proof;
    shoal_auth_client_send(shoal_reconnector_get_stream(client->driver),
                           &SHOAL_FROM_VOUCHING_CLIENT(OPEN, open, &open).base);
    (void)shoal_reconnector_confirm(client->driver, shoal_reconnector_get_term(client->driver));
    for (const pending_query *query = client->queries; query != nullptr; query = query->next) {
        send_query(client, query);
    }
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *received, shoal_error *error)
{
    shoal_vouching_client *client = context;
    const Shoal__ToVouchingClient *message = received->proto;
    if (message->message_case != SHOAL__TO_VOUCHING_CLIENT__MESSAGE_REPLY) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "protocol error: unexpected message '%s'",
                          shoal_envelope_get_field_name(&message->base));
    }
    pending_query *query;
    DL_SEARCH_SCALAR(client->queries, query, id, message->reply->id);
    if (query != nullptr) { /* Otherwise it has timed out. */
        finish_query(client, query, message->reply->result, message->reply->text);
    }
    return SHOAL_OK;
}

static void on_end(void *context, const shoal_error *status)
{
    shoal_vouching_client *client = context;
    shoal_error reason;
    shoal_error_set(&reason, SHOAL_UNAVAILABLE, "cannot query the job's driver at %s: %s",
                    client->driver_address, status->message);
    shoal_reconnector_close(client->driver);
    client->driver = nullptr;
    while (client->queries != nullptr) {
        finish_query(client, client->queries, SHOAL__OWNER_REPLY__RESULT__UNKNOWN, reason.message);
    }
}

static void connect_to_driver(shoal_vouching_client *client)
{
    static const shoal_auth_client_callbacks callbacks = {on_authenticated, on_message, on_end};
    const shoal_reconnector_options options = {.stream = {.protocol = &shoal_vouching_protocol,
                                                          .address = client->driver_address,
                                                          .secret = client->secret,
                                                          .encryption = client->encryption,
                                                          .timeout_ms = QUERY_TIMEOUT_MS,
                                                          .callbacks = &callbacks,
                                                          .context = client},
                                               .driver_file =
                                                   shoal_driver_file_find(client->driver_address)};
    shoal_error error;
    if (shoal_reconnector_open(client->timer.loop, &options, &client->driver, &error) != SHOAL_OK) {
        on_end(client, &error);
    }
}

void shoal_vouching_client_init(shoal_vouching_client *client, uv_loop_t *loop,
                                const char *driver_address, const shoal_secret *secret,
                                shoal_vouching_callback *on_reply, void *context)
{
    *client = (shoal_vouching_client){.driver_address = driver_address,
                                      .secret = *secret,
                                      .encryption = shoal_encryption_read_environment(),
                                      .on_reply = on_reply,
                                      .context = context};
    uv_timer_init(loop, &client->timer);
    client->timer.data = client;
}

void shoal_vouching_client_query(shoal_vouching_client *client, int fd, const shoal_address *peer)
{
    pending_query *query =
        client->query_count < PENDING_QUERIES_MAX ? malloc(sizeof *query) : nullptr;
    if (query == nullptr) {
        client->on_reply(client->context, fd, peer, SHOAL__OWNER_REPLY__RESULT__UNKNOWN,
                         "too many connections are waiting for the job's driver");
        return;
    }
    *query = (pending_query){.id = client->next_id++,
                             .fd = fd,
                             .peer = *peer,
                             .deadline_ms = uv_now(client->timer.loop) + QUERY_TIMEOUT_MS};
    DL_APPEND(client->queries, query);
    client->query_count++;
    if (!uv_is_active((uv_handle_t *)&client->timer)) {
        uv_timer_start(&client->timer, expire_queries, QUERY_TIMEOUT_MS, 0);
    }
    if (client->driver == nullptr) {
        connect_to_driver(client);
    } else if (shoal_reconnector_is_confirmed(client->driver)) {
        send_query(client, query);
    }
}

void shoal_vouching_client_close(shoal_vouching_client *client)
{
    shoal_reconnector_close(client->driver);
    for (pending_query *query = client->queries, *next; query != nullptr; query = next) {
        next = query->next;
        close(query->fd);
        free(query);
    }
    uv_close((uv_handle_t *)&client->timer, nullptr);
}
