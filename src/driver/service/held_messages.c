/* Sends on the driver's streams. If the job has a record, everything waits until its cause is
 * stored. */
#include <stdlib.h>
#include <string.h>

#include "base/varint.h"
#include "driver/members/member_record.h"
#include "driver/service/service_state.h"

/* Serialized bytes, which several streams may share. */
typedef struct shared_bytes {
    size_t reference_count;
    size_t size_bytes;
    uint8_t bytes[];
} shared_bytes;

/* A message that consists of `header` and `body`. */
typedef struct held_message {
    shoal_held_action action;
    shared_bytes *body;
    size_t header_bytes;
    uint8_t header[32];
} held_message;

typedef struct held_status {
    shoal_held_action action;
    shoal_error status;
} held_status;

/* Returns `message` with one reference, or nullptr if allocation fails. */
static shared_bytes *pack_shared(const ProtobufCMessage *message)
{
    shared_bytes *shared = malloc(sizeof *shared + protobuf_c_message_get_packed_size(message));
    if (shared != nullptr) {
        shared->reference_count = 1;
        shared->size_bytes = protobuf_c_message_pack(message, shared->bytes);
    }
    return shared;
}

static void release_shared(void *context)
{
    shared_bytes *shared = context;
    if (shared != nullptr && --shared->reference_count == 0) {
        free(shared);
    }
}

static void release_message(shoal_held_action *action, bool is_cancelled)
{
    held_message *held = SHOAL_CONTAINER_OF(action, held_message, action);
    const shoal_driver_stream *stream = action->stream;
    shoal_byte_slice slices[] = {
        {.data = held->header, .size_bytes = held->header_bytes},
        {held->body->bytes, held->body->size_bytes, {release_shared, held->body}}};
    if (is_cancelled) {
        release_shared(held->body);
    } else {
        shoal_call_send_slices(stream->call, slices, SHOAL_COUNT_OF(slices));
    }
    free(held);
}

/* Sends `header` followed by `body`, which is null after a failed allocation. */
static void hold_message(shoal_driver_stream *stream, const void *header, size_t header_bytes,
                         shared_bytes *body)
{
    held_message *held = body != nullptr ? malloc(sizeof *held) : nullptr;
    if (held == nullptr) {
        shoal_call_fail(stream->call, SHOAL_RESOURCE_EXHAUSTED,
                        "the driver has no memory for a message");
        return;
    }
    *held = (held_message){.action = {.run = release_message, .stream = stream},
                           .body = body,
                           .header_bytes = header_bytes};
    memcpy(held->header, header, header_bytes);
    body->reference_count++;
    shoal_commit_hold(stream->service, &held->action);
}

void shoal_stream_send_message(shoal_driver_stream *stream, const ProtobufCMessage *message)
{
    if (stream->service->store == nullptr) {
        shoal_call_send(stream->call, message);
        return;
    }
    shared_bytes *body = pack_shared(message);
    hold_message(stream, "", 0, body);
    release_shared(body);
}

static void finish_call(const shoal_driver_stream *stream, const shoal_error *status)
{
    shoal_call_finish(stream->call, status->code != SHOAL_OK ? status : nullptr);
}

static void release_status(shoal_held_action *action, bool is_cancelled)
{
    held_status *held = SHOAL_CONTAINER_OF(action, held_status, action);
    if (!is_cancelled) {
        finish_call(action->stream, &held->status);
    }
    free(held);
}

void shoal_stream_send_status(shoal_driver_stream *stream, const shoal_error *status)
{
    held_status *held = stream->service->store != nullptr ? malloc(sizeof *held) : nullptr;
    if (held == nullptr) {
        finish_call(stream, status); /* Without a Dismissal, this commits nothing. */
        return;
    }
    *held = (held_status){.action = {.run = release_status, .stream = stream}, .status = *status};
    shoal_commit_hold(stream->service, &held->action);
}

void shoal_stream_dismiss(shoal_driver_stream *stream, const shoal_error *status)
{
    if (stream->service->store != nullptr) {
        Shoal__Dismissal dismissal = SHOAL__DISMISSAL__INIT;
        dismissal.code = status->code;
        dismissal.message = (char *)status->message;
        shoal_stream_send_message(
            stream, stream->is_agent ? &SHOAL_TO_AGENT(DISMISSAL, dismissal, &dismissal).base
                                     : &SHOAL_TO_MEMBER(DISMISSAL, dismissal, &dismissal).base);
    }
    shoal_stream_send_status(stream, status);
}

/* Sends a ToMember without copying `shared`, the fields of Admit that are the same for all members.
 * Protobuf fields may come in any order, so the message is the tag and length of `admit`, then
 * Admit.member, then the shared fields. */
static void send_admit(shoal_driver_stream *stream, uint32_t id, shared_bytes *shared)
{
    constexpr uint8_t ADMIT_TAG = 3 << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    Shoal__Admit admit = SHOAL__ADMIT__INIT;
    admit.member = id;
    uint8_t header[32] = {ADMIT_TAG};
    size_t size_bytes =
        shoal__admit__get_packed_size(&admit) + (shared != nullptr ? shared->size_bytes : 0);
    uint8_t *end = shoal_varint_write(header + 1, size_bytes);
    end += shoal__admit__pack(&admit, end);
    hold_message(stream, header, (size_t)(end - header), shared);
}

void shoal_streams_admit(void *, shoal_member_record *const *members, size_t count,
                         const Shoal__Admit *admit)
{
    shared_bytes *shared = pack_shared(&admit->base);
    for (size_t i = 0; i < count; i++) {
        if (members[i]->stream != nullptr) {
            send_admit(members[i]->stream, members[i]->peer.member, shared);
        }
    }
    release_shared(shared);
}
