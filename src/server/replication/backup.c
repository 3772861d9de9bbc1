/* A backup's side of the Replication service: it applies and acknowledges its primary's records. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "rpc/oneof.h"
#include "server/replication/replica_state.h"

constexpr uint64_t RETRY_DELAY_MS_MIN = 1;
constexpr uint64_t RETRY_DELAY_MS_MAX = 250;

static shoal_code on_authenticated(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    shoal_replica *replica = context;
    Shoal__FromBackup__Subscribe request = SHOAL__FROM_BACKUP__SUBSCRIBE__INIT;
    request.proof = proof;
    request.shard = replica->options.shard;
    request.copy_id = replica->protocol.copy_id;
    request.primary_id = replica->backup.primary_id;
    request.position = replica->protocol.position;
    shoal_auth_client_send(&replica->backup.stream,
                           &SHOAL_FROM_BACKUP(SUBSCRIBE, subscribe, &request).base);
    shoal_auth_client_set_timeout(&replica->backup.stream, 0);
    return SHOAL_OK;
}

/* Takes ownership of `record`. */
static shoal_code apply_record(shoal_replica *replica, shoal_log_record *record,
                               const Shoal__ToBackup__Frame *frame, shoal_error *error)
{
    shoal_replica_protocol *protocol = &replica->protocol;
    uint32_t flags = record->header.flags;
    bool is_needed = !protocol->is_complete || (flags & SHOAL_RECORD_COPY) == 0;
    uint64_t position = record->position = shoal_max(protocol->position, frame->start_position) + 1;
    shoal_code code =
        is_needed ? shoal_commit_log_apply(&replica->gate.log, record, error) : SHOAL_OK;
    shoal_replica_keep_records(replica, record);
    shoal_replica_discard_records(replica, frame->discard_position);
    if (code == SHOAL_OK) {
        shoal_replica_protocol_on_apply(protocol, position, flags & SHOAL_RECORD_COPY_END,
                                        shoal_now_ms());
    }
    return code;
}

static shoal_code apply_frame(shoal_replica *replica, const Shoal__ToBackup__Frame *frame,
                              shoal_error *error)
{
    shoal_replica_discard_records(replica, frame->discard_position);
    for (size_t i = 0; i < frame->n_chunks; i++) {
        struct iovec input = {frame->chunks[i].data, frame->chunks[i].len};
        while (input.iov_len > 0) {
            shoal_log_record *record;
            SHOAL_TRY(shoal_record_parser_consume(&replica->backup.parser, &input, &record, error));
            SHOAL_TRY(record != nullptr ? apply_record(replica, record, frame, error) : SHOAL_OK);
        }
    }
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *message, shoal_error *error)
{
    shoal_replica *replica = context;
    const Shoal__ToBackup *envelope = message->proto;
    if (envelope->message_case != SHOAL__TO_BACKUP__MESSAGE_FRAME ||
        !shoal_replica_protocol_accepts(&replica->protocol, replica->backup.primary_id)) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "unexpected message '%s' from copy %" PRIu64,
                          shoal_envelope_get_field_name(&envelope->base),
                          replica->backup.primary_id);
    }
    shoal_code code = apply_frame(replica, envelope->frame, error);
    if (code != SHOAL_OK) {
        shoal_replica_fail(replica, error);
        return code;
    }
    /* Part of a long record is acknowledged too, as a sign of progress. */
    Shoal__FromBackup__Ack ack = SHOAL__FROM_BACKUP__ACK__INIT;
    ack.position = replica->protocol.position;
    shoal_auth_client_send(&replica->backup.stream, &SHOAL_FROM_BACKUP(ACK, ack, &ack).base);
    replica->backup.retry_delay_ms = RETRY_DELAY_MS_MIN;
    shoal_replica_advance(replica);
    return SHOAL_OK;
}

static void connect_to_primary(uv_timer_t *timer);

static void on_end(void *context, const shoal_error *)
{
    shoal_replica *replica = context;
    shoal_backup_link *link = &replica->backup;
    shoal_record_parser_reset(&link->parser);
    if (replica->status.failure.code == SHOAL_OK) {
        uv_timer_start(&link->retry_timer, connect_to_primary, link->retry_delay_ms, 0);
        link->retry_delay_ms = shoal_min(2 * link->retry_delay_ms, RETRY_DELAY_MS_MAX);
    }
}

static void connect_to_primary(uv_timer_t *timer)
{
    static const shoal_auth_client_callbacks callbacks = {on_authenticated, on_message, on_end};
    shoal_replica *replica = SHOAL_CONTAINER_OF(timer, shoal_replica, backup.retry_timer);
    const shoal_server_settings *settings = replica->options.engine->settings;
    const shoal_auth_client_options options = {.protocol = &shoal_backup_protocol,
                                               .address = replica->backup.address,
                                               .secret = settings->job_secret,
                                               .encryption = settings->encryption,
                                               .timeout_ms = SHOAL_FOLLOW_TIMEOUT_MS,
                                               .callbacks = &callbacks,
                                               .context = replica};
    shoal_error error;
    if (shoal_auth_client_open(&replica->backup.stream, timer->loop, &options, &error) !=
        SHOAL_OK) {
        on_end(replica, &error);
    }
}

void shoal_backup_follow(shoal_replica *replica, const char *address)
{
    shoal_backup_link *link = &replica->backup;
    if (link->primary_id == replica->protocol.primary_id && strcmp(link->address, address) == 0) {
        return;
    }
    shoal_auth_client_close(&link->stream);
    shoal_record_parser_reset(&link->parser);
    uv_timer_stop(&link->retry_timer);
    link->primary_id = replica->protocol.primary_id;
    link->retry_delay_ms = RETRY_DELAY_MS_MIN;
    snprintf(link->address, sizeof link->address, "%s", address);
    if (address[0] != '\0') {
        connect_to_primary(&link->retry_timer);
    }
}
