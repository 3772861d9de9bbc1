/* The primary's side of the Replication service: it streams the log to each backup. */
#include <stdlib.h>

#include <utlist.h>

#include "rpc/codec/zero_copy_codec.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"
#include "server/replication/replica_state.h"

/* A frame stays in the backup's cache between its arrival and its use. */
constexpr size_t FRAME_BYTES_MAX = 256 * SHOAL_KIB;
constexpr size_t FRAME_CHUNKS_MAX = 256;
constexpr size_t HANDSHAKE_BYTES_MAX = SHOAL_KIB;

typedef struct shoal_follower_link {
    struct shoal_follower_link *prev, *next;
    shoal_replica *replica;
    shoal_call *call;
    uint64_t copy_id;
    uint64_t start_position;
    uint64_t sent_position;
    shoal_log_record *sent_record; /* At `sent_position`, unless it is nullptr or discarded. */
    shoal_record_cursor cursor;    /* In the record after it. */
    uint64_t discard_position;     /* As last sent. */
} follower_link;

/* ---- Sending ---- */

/* Returns nullptr if the log has a gap after `link->sent_position`. */
static shoal_log_record *find_next_record(const follower_link *link)
{
    shoal_log_record *record = link->replica->oldest_record;
    if (record != nullptr && record->position <= link->sent_position &&
        link->sent_record != nullptr) {
        record = link->sent_record;
    }
    while (record != nullptr && record->position <= link->sent_position) {
        record = record->next;
    }
    return record != nullptr && record->position == link->sent_position + 1 ? record : nullptr;
}

static void release_record(void *record)
{
    shoal_record_release(record);
}

/* Adds chunks of the records up to `limit`. */
static shoal_code fill_frame(follower_link *link, uint64_t limit, Shoal__ToBackup__Frame *frame,
                             shoal_outgoing_message *outgoing)
{
    size_t free_bytes = FRAME_BYTES_MAX;
    while (link->sent_position < limit && free_bytes > 0 && frame->n_chunks < FRAME_CHUNKS_MAX) {
        shoal_log_record *record = find_next_record(link);
        if (record == nullptr) {
            return SHOAL_DATA_LOSS;
        }
        struct iovec range = shoal_record_take_range(record, &link->cursor, free_bytes);
        frame->chunks[frame->n_chunks++] = (ProtobufCBinaryData){range.iov_len, range.iov_base};
        free_bytes -= range.iov_len;
        if (range.iov_len >= SHOAL_ZERO_COPY_BYTES_MIN) {
            record->reference_count++;
            const shoal_byte_slice slice = {
                range.iov_base, range.iov_len, {release_record, record}};
            SHOAL_TRY(shoal_outgoing_borrow(outgoing, slice, nullptr));
        }
        if (shoal_record_is_at_end(record, &link->cursor)) {
            link->cursor = (shoal_record_cursor){};
            link->sent_record = record;
            link->sent_position++;
        }
    }
    return SHOAL_OK;
}

/* A follower that cannot be sent its next record counts as stalled, so the driver replaces it. */
static void send_frames(follower_link *link)
{
    shoal_replica_protocol *protocol = &link->replica->protocol;
    shoal_follower *follower = shoal_replica_protocol_find_follower(protocol, link->copy_id);
    uint64_t limit = shoal_replica_protocol_get_send_limit(protocol, follower);
    uint64_t discard_position = shoal_replica_protocol_get_discard_position(protocol, follower);
    shoal_code code = SHOAL_OK;
    while (code == SHOAL_OK && !shoal_call_is_congested(link->call) &&
           (link->sent_position < limit || link->discard_position != discard_position)) {
        ProtobufCBinaryData chunks[FRAME_CHUNKS_MAX];
        Shoal__ToBackup__Frame frame = SHOAL__TO_BACKUP__FRAME__INIT;
        frame.start_position = link->start_position;
        frame.discard_position = link->discard_position = discard_position;
        frame.chunks = chunks;
        shoal_outgoing_message outgoing = {};
        code = fill_frame(link, limit, &frame, &outgoing);
        if (code == SHOAL_OK) {
            code = shoal_outgoing_send(&outgoing, link->call,
                                       &SHOAL_TO_BACKUP(FRAME, frame, &frame).base, nullptr);
        }
        shoal_outgoing_clear(&outgoing);
    }
    if (code != SHOAL_OK) {
        follower->silence_ms = link->replica->stall_timeout_ms;
        shoal_call_cancel(link->call);
    }
}

/* Keeps two pieces in flight, so that an update waits behind no more than that. */
static void continue_copy(shoal_replica *replica)
{
    uint64_t *positions = replica->piece_positions;
    while (replica->copy.ids != nullptr && positions[0] <= replica->protocol.committed_position) {
        shoal_commit_log_continue_copy(&replica->gate.log, &replica->copy);
        positions[0] = positions[1];
        positions[1] = replica->gate.log.position;
    }
}

static void take_records(shoal_replica *replica)
{
    uint64_t position;
    shoal_replica_keep_records(replica, shoal_commit_log_take(&replica->gate.log, &position));
    /* The log's position is stale until it starts to record. */
    shoal_replica_protocol_on_append(&replica->protocol,
                                     shoal_max(position, replica->protocol.position));
}

/* Releases the committed records first, so that the next write finds its tensor exclusive. */
static void publish_commit(shoal_replica *replica)
{
    shoal_shard_gate *gate = &replica->gate;
    uint64_t position = replica->protocol.committed_position;
    if (position == gate->committed_position) {
        return;
    }
    uint64_t created_ms = 0; /* As in the records of an earlier primary. */
    for (const shoal_log_record *record = replica->oldest_record;
         record != nullptr && record->position <= position; record = record->next) {
        created_ms = record->created_ms;
    }
    shoal_replica_discard_records(replica, position);
    if (created_ms != 0) {
        gate->lease_end_ms = created_ms + SHOAL_LEASE_MS;
    }
    gate->committed_position = position;
    shoal_shard_gate_notify(gate);
}

void shoal_primary_advance(shoal_replica *replica)
{
    continue_copy(replica);
    take_records(replica);
    publish_commit(replica);
    for (follower_link *link = replica->follower_links; link != nullptr; link = link->next) {
        send_frames(link);
    }
}

/* ---- Streams ---- */

static void remove_link(shoal_replica *replica, follower_link *link)
{
    DL_DELETE(replica->follower_links, link);
    free(link);
}

/* Removes the links of former followers, and that of `replaced_id`. */
static void drop_links(shoal_replica *replica, uint64_t replaced_id)
{
    for (follower_link *link = replica->follower_links, *next; link != nullptr; link = next) {
        next = link->next;
        if (link->copy_id == replaced_id ||
            shoal_replica_protocol_find_follower(&replica->protocol, link->copy_id) == nullptr) {
            shoal_call_abandon(link->call);
            remove_link(replica, link);
        }
    }
}

void shoal_primary_drop_former_followers(shoal_replica *replica)
{
    drop_links(replica, 0);
    if (shoal_replica_protocol_find_follower(&replica->protocol, replica->copy_follower_id) ==
        nullptr) {
        shoal_log_copy_clear(&replica->copy);
    }
}

static void on_link_message(shoal_call *call, void *context, shoal_message *message)
{
    const follower_link *link = context;
    const Shoal__FromBackup *envelope = message->proto;
    shoal_replica_protocol *protocol = &link->replica->protocol;
    if (envelope->message_case != SHOAL__FROM_BACKUP__MESSAGE_ACK) {
        shoal_call_cancel(call);
        return;
    }
    shoal_replica_protocol_on_ack(protocol,
                                  shoal_replica_protocol_find_follower(protocol, link->copy_id),
                                  shoal_min(envelope->ack->position, link->sent_position));
    shoal_replica_advance(link->replica);
}

static void on_link_drained(shoal_call *, void *link)
{
    shoal_replica_advance(((follower_link *)link)->replica);
}

static void on_link_end(shoal_call *, void *context, const shoal_error *)
{
    follower_link *link = context;
    remove_link(link->replica, link);
}

/* Returns nullptr if the backup should try again, since one of the two has an older configuration.
 */
static shoal_follower *admit_follower(shoal_replica *replica,
                                      const Shoal__FromBackup__Subscribe *request)
{
    shoal_replica_protocol *protocol = &replica->protocol;
    shoal_follower *follower = shoal_replica_protocol_find_follower(protocol, request->copy_id);
    if (follower == nullptr || request->shard != replica->options.shard ||
        request->primary_id != protocol->copy_id || request->position > protocol->position ||
        (!follower->is_counted && !replica->gate.is_serving)) {
        return nullptr;
    }
    if (!follower->is_counted) {
        shoal_log_copy_clear(&replica->copy);
        replica->copy_follower_id = follower->copy_id;
        shoal_replica_protocol_on_copy_start(
            follower, shoal_commit_log_begin_copy(&replica->gate.log, &replica->copy));
    }
    shoal_replica_protocol_on_ack(protocol, follower, request->position);
    return follower;
}

static void on_subscribe(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__from_backup__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_link_message,
                                                   .on_drained = on_link_drained,
                                                   .on_end = on_link_end};
    shoal_replica *replica = context;
    const shoal_follower *follower =
        admit_follower(replica, ((const Shoal__FromBackup *)envelope)->subscribe);
    follower_link *link = follower != nullptr ? malloc(sizeof *link) : nullptr;
    if (link == nullptr) {
        shoal_call_fail(call, SHOAL_UNAVAILABLE,
                        "this copy cannot be the primary of that backup yet");
        return;
    }
    drop_links(replica, follower->copy_id);
    *link = (follower_link){.replica = replica,
                            .call = call,
                            .copy_id = follower->copy_id,
                            .start_position = follower->acknowledged_position,
                            .sent_position = follower->acknowledged_position};
    DL_APPEND(replica->follower_links, link);
    shoal_call_set_callbacks(call, &callbacks, link);
    shoal_replica_advance(replica);
}

static void on_connection(void *replica, int fd, const shoal_address *)
{
    shoal_auth_server_adopt(((shoal_replica *)replica)->follow_server, fd);
}

shoal_code shoal_primary_listen(shoal_replica *replica, shoal_error *error)
{
    static const shoal_auth_method method = {&shoal_backup_protocol, on_subscribe};
    const shoal_server_settings *settings = replica->options.engine->settings;
    const shoal_auth_server_options options = {.methods = &method,
                                               .method_count = 1,
                                               .context = replica,
                                               .secret = settings->job_secret,
                                               .encryption = settings->encryption,
                                               .handshake_bytes_max = HANDSHAKE_BYTES_MAX,
                                               .handshake_timeout_ms = SHOAL_FOLLOW_TIMEOUT_MS,
                                               .calls_max = 1};
    uv_loop_t *loop = shoal_loop_get_uv(replica->loop);
    SHOAL_TRY(shoal_auth_server_new(loop, &options, &replica->follow_server, error));

    shoal_address address;
    if (!shoal_address_from_host(settings->address.host, 0, &address) ||
        !shoal_address_is_local(&address)) {
        shoal_address_from_host("", 0, &address);
    }
    int fd;
    SHOAL_TRY(shoal_socket_listen(&address, &fd, error));
    address = shoal_socket_get_local_address(fd);
    replica->status.replication_port = shoal_address_get_port(&address);
    return shoal_listener_new(loop, fd, on_connection, replica, &replica->listener, error);
}
