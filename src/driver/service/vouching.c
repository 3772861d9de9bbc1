/* A host may have several vouchers, which may run as different users. A query visits them in turn,
 * and the driver last, until one of them reports JOB_USER. */
#include "driver/service/vouching.h"

#include <stdlib.h>

#include <utlist.h>

#include "control/voucher.h"
#include "driver/common/text.h"
#include "rpc/oneof.h"

/* Bounds the memory that a suspended voucher can hold. */
constexpr size_t UNANSWERED_QUERIES_MAX = 16384;

typedef struct routed_query {
    shoal_vouching_stream *server; /* nullptr once its stream has ended. */
    uint64_t id;
    shoal_address client_address;
    shoal_address server_address;

    /* The most informative reply so far. */
    Shoal__OwnerReply__Result result;
    char text[SHOAL_USER_NAME_BYTES];
    struct routed_query *prev, *next;
} routed_query;

struct shoal_vouching_stream {
    shoal_vouching_router *router;
    shoal_call *call;
    bool is_agent;
    routed_query *queries; /* Sent to this voucher and unanswered, oldest first. */
    size_t query_count;
    struct shoal_vouching_stream *prev, *next;
    size_t address_count;
    shoal_address addresses[];
};

/* ---- Routing ---- */

static bool has_address(const shoal_vouching_stream *stream, const shoal_address *address)
{
    for (size_t i = 0; i < stream->address_count; i++) {
        if (shoal_address_is_same_host(&stream->addresses[i], address)) {
            return true;
        }
    }
    return false;
}

static void merge_result(routed_query *query, Shoal__OwnerReply__Result result, const char *text)
{
    if (result == SHOAL__OWNER_REPLY__RESULT__JOB_USER ||
        result == SHOAL__OWNER_REPLY__RESULT__OTHER_USER ||
        query->result == SHOAL__OWNER_REPLY__RESULT__FOREIGN_HOST) {
        query->result = result;
        shoal_text_copy(query->text, sizeof query->text, text);
    }
}

static void finish_query(routed_query *query)
{
    if (query->server != nullptr) {
        Shoal__OwnerReply reply = SHOAL__OWNER_REPLY__INIT;
        reply.id = query->id;
        reply.result = query->result;
        reply.text = query->text;
        shoal_call_send(query->server->call, &SHOAL_TO_VOUCHING_CLIENT(REPLY, reply, &reply).base);
    }
    free(query);
}

/* Sends `query` to the first voucher of its host from `first` onwards, or else finishes it. */
static void route_query(routed_query *query, shoal_vouching_stream *first)
{
    if (query->server == nullptr || query->result == SHOAL__OWNER_REPLY__RESULT__JOB_USER) {
        finish_query(query);
        return;
    }
    char client_address[SHOAL_ADDRESS_TEXT_BYTES], server_address[SHOAL_ADDRESS_TEXT_BYTES];
    Shoal__OwnerQuery message = SHOAL__OWNER_QUERY__INIT;
    message.id = query->id;
    message.client_address = (char *)shoal_address_format(&query->client_address, client_address);
    message.server_address = (char *)shoal_address_format(&query->server_address, server_address);

    for (shoal_vouching_stream *voucher = first; voucher != nullptr; voucher = voucher->next) {
        if (!has_address(voucher, &query->client_address)) {
            continue;
        }
        if (voucher->query_count == UNANSWERED_QUERIES_MAX) {
            merge_result(query, SHOAL__OWNER_REPLY__RESULT__UNKNOWN,
                         "its host's agent has too many unanswered queries");
            continue;
        }
        shoal_call_send(voucher->call,
                        voucher->is_agent ? &SHOAL_TO_AGENT(OWNER_QUERY, owner_query, &message).base
                                          : &SHOAL_TO_VOUCHING_CLIENT(QUERY, query, &message).base);
        DL_APPEND(voucher->queries, query);
        voucher->query_count++;
        return;
    }
    char text[SHOAL_USER_NAME_BYTES];
    merge_result(query, shoal_voucher_answer_query(&message, text).result, text);
    finish_query(query);
}

static void complete_oldest_query(shoal_vouching_stream *voucher, Shoal__OwnerReply__Result result,
                                  const char *text)
{
    routed_query *query = voucher->queries;
    DL_DELETE(voucher->queries, query);
    voucher->query_count--;
    merge_result(query, result, text);
    route_query(query, voucher->next);
}

void shoal_vouching_handle_reply(shoal_vouching_stream *voucher, const Shoal__OwnerReply *reply)
{
    if (voucher == nullptr) {
        return;
    }
    if (voucher->queries == nullptr || voucher->queries->id != reply->id) {
        shoal_call_fail(voucher->call, SHOAL_INVALID_ARGUMENT,
                        "protocol error: unexpected OwnerReply.id %llu",
                        (unsigned long long)reply->id);
        return;
    }
    complete_oldest_query(voucher, reply->result, reply->text);
}

static void handle_query(shoal_vouching_stream *server, const Shoal__OwnerQuery *message)
{
    routed_query *query = malloc(sizeof *query);
    if (query == nullptr) {
        shoal_call_fail(server->call, SHOAL_RESOURCE_EXHAUSTED, "no memory for an OwnerQuery");
        return;
    }
    *query = (routed_query){
        .server = server, .id = message->id, .result = SHOAL__OWNER_REPLY__RESULT__FOREIGN_HOST};
    shoal_error error;
    if (shoal_address_parse(message->client_address, &query->client_address, &error) != SHOAL_OK ||
        shoal_address_parse(message->server_address, &query->server_address, &error) != SHOAL_OK) {
        shoal_call_finish(server->call, &error);
        free(query);
        return;
    }
    route_query(query, server->router->streams);
}

/* ---- Streams ---- */

static void add_address(shoal_vouching_stream *stream, const char *text)
{
    if (shoal_address_from_host(text, 0, &stream->addresses[stream->address_count])) {
        stream->address_count++;
    }
}

/* The stream has capacity for one more address than `address_count`. */
static shoal_vouching_stream *create_stream(shoal_vouching_router *router, shoal_call *call,
                                            char *const *addresses, size_t address_count)
{
    shoal_vouching_stream *stream =
        calloc(1, sizeof *stream + (address_count + 1) * sizeof *stream->addresses);
    if (stream == nullptr) {
        shoal_call_fail(call, SHOAL_RESOURCE_EXHAUSTED, "no memory for a vouching stream");
        return nullptr;
    }
    stream->router = router;
    stream->call = call;
    for (size_t i = 0; i < address_count; i++) {
        add_address(stream, addresses[i]);
    }
    DL_APPEND(router->streams, stream);
    return stream;
}

shoal_vouching_stream *shoal_vouching_add_agent(shoal_vouching_router *router, shoal_call *call,
                                                const Shoal__Offer *offer)
{
    shoal_vouching_stream *stream =
        create_stream(router, call, offer->host_addresses, offer->n_host_addresses);
    if (stream != nullptr) {
        stream->is_agent = true;
        add_address(stream, offer->address);
    }
    return stream;
}

void shoal_vouching_remove_stream(shoal_vouching_stream *stream)
{
    if (stream == nullptr) {
        return;
    }
    for (shoal_vouching_stream *other = stream->router->streams; other != nullptr;
         other = other->next) {
        for (routed_query *query = other->queries; query != nullptr; query = query->next) {
            query->server = query->server == stream ? nullptr : query->server;
        }
    }
    while (stream->queries != nullptr) {
        complete_oldest_query(stream, SHOAL__OWNER_REPLY__RESULT__UNKNOWN,
                              "its host's agent has left the job");
    }
    DL_DELETE(stream->router->streams, stream);
    free(stream);
}

static void on_message(shoal_call *call, void *context, shoal_message *received)
{
    const Shoal__FromVouchingClient *message = received->proto;
    if (message->message_case == SHOAL__FROM_VOUCHING_CLIENT__MESSAGE_QUERY) {
        handle_query(context, message->query);
    } else if (message->message_case == SHOAL__FROM_VOUCHING_CLIENT__MESSAGE_REPLY) {
        shoal_vouching_handle_reply(context, message->reply);
    } else {
        shoal_call_fail(call, SHOAL_INVALID_ARGUMENT,
                        "protocol error: unexpected message type %d after Open",
                        message->message_case);
    }
}

static void on_half_close(shoal_call *call, void *)
{
    shoal_call_finish(call, nullptr);
}

static void on_end(shoal_call *, void *context, const shoal_error *)
{
    shoal_vouching_remove_stream(context);
}

void shoal_vouching_adopt_call(shoal_vouching_router *router, shoal_call *call,
                               const Shoal__FromVouchingClient__Open *open)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_vouching_client__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_message,
                                                   .on_half_close = on_half_close,
                                                   .on_end = on_end};
    shoal_vouching_stream *stream =
        create_stream(router, call, open->host_addresses, open->n_host_addresses);
    if (stream != nullptr) {
        shoal_call_set_callbacks(call, &callbacks, stream);
    } else {
        shoal_call_abandon(call);
    }
}

void shoal_vouching_close(shoal_vouching_router *router)
{
    for (shoal_vouching_stream *stream = router->streams, *next; stream != nullptr; stream = next) {
        next = stream->next;
        if (!stream->is_agent) {
            shoal_call_fail(stream->call, SHOAL_UNAVAILABLE, "the driver has shut down");
            shoal_call_abandon(stream->call);
        }
        for (routed_query *query = stream->queries, *later; query != nullptr; query = later) {
            later = query->next;
            free(query);
        }
        free(stream);
    }
    router->streams = nullptr;
}
