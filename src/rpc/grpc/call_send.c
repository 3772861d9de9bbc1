/* The sending half of a call: frames messages into `send_buffer`, and tracks congestion. */
#include <string.h>

#include "base/error.h"
#include "rpc/grpc/call_state.h"

/* Queues the header of a message of `message_bytes`, and returns space for its first
 * `inline_bytes`. Returns nullptr if the call cannot send the message. */
static uint8_t *start_message(shoal_call *call, size_t message_bytes, size_t inline_bytes)
{
    if (call->phase != SHOAL_CALL_OPEN || call->half_closed) {
        return nullptr;
    }
    if (message_bytes > SHOAL_RPC_MESSAGE_BYTES_MAX) {
        shoal_error error;
        shoal_error_set(&error, SHOAL_RESOURCE_EXHAUSTED,
                        "cannot send a message of %zu bytes: the limit is %zu", message_bytes,
                        SHOAL_RPC_MESSAGE_BYTES_MAX);
        shoal_call_reject(call, error.code, error.message);
        return nullptr;
    }

    uint8_t *header =
        shoal_slice_buffer_extend(&call->send_buffer, SHOAL_MESSAGE_HEADER_BYTES + inline_bytes);
    if (header == nullptr) {
        shoal_call_reject(call, SHOAL_RESOURCE_EXHAUSTED, SHOAL_CALL_OUT_OF_MEMORY_MESSAGE);
        return nullptr;
    }
    uint32_t length = htonl((uint32_t)message_bytes);
    header[0] = 0;
    memcpy(header + 1, &length, sizeof length);
    return header + SHOAL_MESSAGE_HEADER_BYTES;
}

static void end_message(shoal_call *call)
{
    call->congested |= shoal_call_is_congested(call);
    shoal_call_submit_output(call);
}

void shoal_call_send(shoal_call *call, const ProtobufCMessage *message)
{
    size_t size_bytes = protobuf_c_message_get_packed_size(message);
    uint8_t *space = start_message(call, size_bytes, size_bytes);
    if (space != nullptr) {
        protobuf_c_message_pack(message, space);
        end_message(call);
    }
}

void shoal_call_send_slices(shoal_call *call, const shoal_byte_slice *slices, size_t slice_count)
{
    size_t size_bytes = 0;
    for (size_t i = 0; i < slice_count; i++) {
        size_bytes += slices[i].size_bytes;
    }

    bool queued = start_message(call, size_bytes, 0) != nullptr;
    for (size_t i = 0; i < slice_count; i++) {
        if (!queued) {
            shoal_release_run(slices[i].release);
        } else if (!shoal_slice_buffer_append(&call->send_buffer, &slices[i])) {
            queued = false;
            shoal_call_end_out_of_memory(call);
        }
    }
    if (queued) {
        end_message(call);
    }
}

void shoal_call_reply(shoal_call *call, const ProtobufCMessage *message)
{
    shoal_call_send(call, message);
    shoal_call_finish(call, nullptr);
}

void shoal_call_half_close(shoal_call *call)
{
    if (call->phase == SHOAL_CALL_OPEN && !call->half_closed) {
        call->half_closed = true;
        shoal_call_submit_output(call);
    }
}

bool shoal_call_is_congested(const shoal_call *call)
{
    return call->send_buffer.size_bytes > SHOAL_RPC_CONGESTED_BYTES;
}

size_t shoal_call_get_unsent_bytes(const shoal_call *call)
{
    return call->send_buffer.size_bytes;
}

void shoal_call_on_data_sent(shoal_call *call)
{
    if (call->congested && !shoal_call_is_congested(call)) {
        shoal_call_schedule_task(call);
    }
}
