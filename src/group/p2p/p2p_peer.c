#include "group/p2p/p2p_peer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "base/error.h"

typedef struct shoal_unexpected_message {
    shoal_envelope envelope;
    struct shoal_unexpected_message *prev, *next;
    char data[];
} unexpected_message;

static size_t get_buffer_bytes(const shoal_request *request)
{
    return request->call->count * shoal_dtype_size(request->call->dtype);
}

static shoal_link_key make_link_key(const shoal_p2p_peer *self, bool is_outbound)
{
    uint32_t own_member = self->context->self->member;
    uint32_t peer = self->peer->member;
    return (shoal_link_key){self->context->group, 0, SHOAL_LINK_P2P,
                            is_outbound ? own_member : peer, is_outbound ? peer : own_member};
}

/* If `*link` is nullptr and its connection is established, creates it. */
static shoal_code take_link(shoal_p2p_peer *self, bool is_outbound, shoal_link **link,
                            shoal_error *error)
{
    shoal_link_key key = make_link_key(self, is_outbound);
    shoal_peer_connection connection;
    if (*link != nullptr || !shoal_connector_take(self->context->connector, &key, &connection)) {
        return SHOAL_OK;
    }
    self->context->made_progress = true;
    return shoal_link_new(connection, is_outbound, self->context->heartbeat_timeout_ms, link,
                          error);
}

static void count_message(shoal_p2p_peer *self, size_t size_bytes)
{
    shoal_call_stats *stats = self->context->queue->waiter.stats;
    shoal_counter_add(&stats->calls, 1);
    shoal_counter_add(&stats->bytes, size_bytes);
}

shoal_code shoal_p2p_peer_send(shoal_p2p_peer *self, shoal_request *request, bool *sent,
                               shoal_error *error)
{
    shoal_p2p_context *context = self->context;
    *sent = false;
    if (!self->has_connected) {
        shoal_link_key key = make_link_key(self, true);
        SHOAL_TRY(shoal_link_connect(context->connector, &key, context->self, self->peer, error));
        self->has_connected = true;
    }
    SHOAL_TRY(take_link(self, true, &self->out, error));
    if (self->out == nullptr) {
        return SHOAL_OK;
    }

    shoal_envelope envelope = {request->call->tag, get_buffer_bytes(request)};
    size_t header_bytes = shoal_min(request->sent_bytes, sizeof envelope);
    size_t body_bytes = request->sent_bytes - header_bytes;
    struct iovec slices[2] = {{(char *)&envelope + header_bytes, sizeof envelope - header_bytes}};
    if (envelope.size_bytes > 0) {
        slices[1] = (struct iovec){(char *)request->call->in + body_bytes,
                                   envelope.size_bytes - body_bytes};
    }
    ssize_t written = shoal_link_write(self->out, slices, envelope.size_bytes > 0 ? 2 : 1);
    self->out_broken = written < 0;
    if (written > 0) {
        context->made_progress = true;
        request->sent_bytes += (size_t)written;
    }
    *sent = request->sent_bytes == sizeof envelope + envelope.size_bytes;
    if (*sent) {
        count_message(self, envelope.size_bytes);
        shoal_queue_finish_request(context->queue, request, SHOAL_OK);
    }
    return SHOAL_OK;
}

/* Returns whether the message fits the buffer of `request`. If not, fails the request. */
static bool check_message_size(shoal_p2p_peer *self, shoal_request *request,
                               shoal_envelope envelope)
{
    if (envelope.size_bytes <= get_buffer_bytes(request) &&
        envelope.size_bytes % shoal_dtype_size(request->call->dtype) == 0) {
        return true;
    }
    shoal_queue_finish_request(self->context->queue, request,
                               shoal_fail(request->error, SHOAL_INVALID_ARGUMENT,
                                          "%s sent %" PRIu64 " bytes with tag %" PRIu64
                                          ", which do not fit a receive of %zu elements of %s",
                                          self->peer->name, envelope.size_bytes, envelope.tag,
                                          request->call->count,
                                          shoal_dtype_name(request->call->dtype)));
    return false;
}

static void complete_receive(shoal_p2p_peer *self, shoal_request *request, size_t size_bytes)
{
    request->source = shoal_view_find_rank(request->view, self->peer->member);
    request->count = size_bytes / shoal_dtype_size(request->call->dtype);
    count_message(self, size_bytes);
    shoal_queue_finish_request(self->context->queue, request, SHOAL_OK);
}

static void free_unexpected(shoal_p2p_peer *self, unexpected_message *message)
{
    if (message != nullptr) {
        self->context->unexpected_bytes -= sizeof *message + message->envelope.size_bytes;
        free(message);
    }
}

bool shoal_p2p_peer_match_unexpected(shoal_p2p_peer *self, shoal_request *request)
{
    unexpected_message *message;
    DL_SEARCH_SCALAR(self->unexpected_messages, message, envelope.tag, request->call->tag);
    if (message == nullptr) {
        return false;
    }
    if (check_message_size(self, request, message->envelope)) {
        if (message->envelope.size_bytes > 0) {
            memcpy(request->call->out, message->data, message->envelope.size_bytes);
        }
        complete_receive(self, request, message->envelope.size_bytes);
        DL_DELETE(self->unexpected_messages, message);
        free_unexpected(self, message);
    }
    return true;
}

static bool accepts_source(const shoal_p2p_peer *self, const shoal_request *request)
{
    uint32_t member = self->peer->member;
    return request->call->kind == SHOAL_RECEIVE && !request->is_receiving &&
           (request->call_context.root == member ||
            (request->call->root == SHOAL_ANY_SOURCE &&
             shoal_view_find_rank(request->view, member) != SHOAL_NO_RANK));
}

static shoal_code allocate_unexpected(shoal_p2p_peer *self, shoal_error *error)
{
    size_t size_bytes = self->envelope.size_bytes;
    if (size_bytes > SHOAL_UNEXPECTED_BYTES_MAX ||
        self->context->unexpected_bytes + size_bytes > SHOAL_UNEXPECTED_BYTES_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "unmatched messages from %s exceed the limit of %zu bytes",
                          self->peer->name, SHOAL_UNEXPECTED_BYTES_MAX);
    }
    self->current_unexpected = malloc(sizeof(unexpected_message) + size_bytes);
    if (self->current_unexpected == nullptr) {
        return shoal_fail_memory(error, "an unmatched message");
    }
    self->current_unexpected->envelope = self->envelope;
    self->context->unexpected_bytes += sizeof(unexpected_message) + size_bytes;
    return SHOAL_OK;
}

/* Chooses the destination of the message whose envelope was read: a matching receive, or an
 * unexpected-message buffer if a receive needs a later message. Otherwise the payload stays in the
 * link, which applies backpressure to the sender. */
static shoal_code match_message(shoal_p2p_peer *self, shoal_error *error)
{
    bool blocks_receive = false;
    for (shoal_request *request = self->context->queue->active; request != nullptr;
         request = request->next) {
        if (!accepts_source(self, request)) {
            continue;
        }
        if (request->call->tag != self->envelope.tag) {
            blocks_receive = true;
            continue;
        }
        if (check_message_size(self, request, self->envelope)) {
            self->current_receive = request;
            request->is_receiving = true;
        }
        return SHOAL_OK;
    }
    return blocks_receive || self->context->phase != SHOAL_P2P_OPEN
               ? allocate_unexpected(self, error)
               : SHOAL_OK;
}

/* Reads bytes [`start`, `end`) of the current message into `part`. Returns true when complete. */
static bool read_part(shoal_p2p_peer *self, void *part, size_t start, size_t end)
{
    while (self->received_bytes < end) {
        ssize_t read = shoal_link_read(self->in, (char *)part + (self->received_bytes - start),
                                       end - self->received_bytes);
        if (read <= 0) {
            self->in_broken = read < 0;
            return false;
        }
        self->received_bytes += (size_t)read;
        self->context->made_progress = true;
    }
    return true;
}

shoal_code shoal_p2p_peer_read(shoal_p2p_peer *self, shoal_error *error)
{
    constexpr size_t header_bytes = sizeof self->envelope;
    SHOAL_TRY(take_link(self, false, &self->in, error));
    while (self->in != nullptr && self->context->queue->active != nullptr &&
           read_part(self, &self->envelope, 0, header_bytes)) {
        if (self->current_receive == nullptr && self->current_unexpected == nullptr) {
            SHOAL_TRY(match_message(self, error));
        }
        if ((self->current_receive == nullptr && self->current_unexpected == nullptr) ||
            !read_part(self,
                       self->current_receive != nullptr ? self->current_receive->call->out
                                                        : self->current_unexpected->data,
                       header_bytes, header_bytes + self->envelope.size_bytes)) {
            break;
        }
        self->received_bytes = 0;
        if (self->current_receive == nullptr) {
            DL_APPEND(self->unexpected_messages, self->current_unexpected);
            self->current_unexpected = nullptr;
            break;
        }
        complete_receive(self, self->current_receive, self->envelope.size_bytes);
        self->current_receive = nullptr;
    }
    return SHOAL_OK;
}

static void discard_connection(const shoal_p2p_peer *self, bool is_outbound)
{
    shoal_link_key key = make_link_key(self, is_outbound);
    shoal_peer_connection connection;
    if (shoal_connector_take(self->context->connector, &key, &connection)) {
        shoal_peer_connection_close(&connection);
    }
}

void shoal_p2p_peer_clear(shoal_p2p_peer *self)
{
    discard_connection(self, true);
    discard_connection(self, false);
    shoal_link_free(self->out);
    shoal_link_free(self->in);
    free_unexpected(self, self->current_unexpected);
    unexpected_message *message;
    unexpected_message *next;
    DL_FOREACH_SAFE(self->unexpected_messages, message, next)
    {
        free_unexpected(self, message);
    }
}
