#include "client/reply.h"

#include <string.h>

#include "base/error.h"
#include "client/array.h"
#include "proto/eager.pb-c.h"
#include "rpc/codec/tensor_codec.h"
#include "rpc/protobuf/field.h"

/* Protobuf field numbers on the path from an EnqueueResponse to its first tensor's content. */
constexpr uint32_t ENQUEUE_RESPONSE_QUEUE_RESPONSE = 1;
constexpr uint32_t QUEUE_RESPONSE_TENSOR = 2;
constexpr uint32_t TENSOR_DTYPE = 1;
constexpr uint32_t TENSOR_CONTENT = 4;

/* Advances `*cursor` to the payload of the next field with `number`. Returns false if there is
 * none. */
static bool seek_field(const uint8_t **cursor, const uint8_t *end, uint32_t number,
                       shoal_proto_field *field)
{
    while (shoal_proto_field_read_header(cursor, end, field)) {
        if (field->number == number) {
            return true;
        }
        if (field->size_bytes > (size_t)(end - *cursor)) {
            return false;
        }
        *cursor += field->size_bytes;
    }
    return false;
}

/* Returns the offset of the tensor content in the message, or 0 unless `prefix` shows the expected
 * dtype and size. */
static size_t find_content_offset(const shoal_reply *reply,
                                  const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES])
{
    const uint8_t *cursor = prefix;
    const uint8_t *end = prefix + SHOAL_RPC_PREFIX_BYTES;
    const uint8_t dtype_field[] = {TENSOR_DTYPE << 3, (uint8_t)reply->destination_dtype};
    shoal_proto_field field;
    bool found = seek_field(&cursor, end, ENQUEUE_RESPONSE_QUEUE_RESPONSE, &field) &&
                 seek_field(&cursor, end, QUEUE_RESPONSE_TENSOR, &field) &&
                 (size_t)(end - cursor) > sizeof dtype_field &&
                 memcmp(cursor, dtype_field, sizeof dtype_field) == 0 &&
                 seek_field(&cursor, end, TENSOR_CONTENT, &field) &&
                 field.size_bytes == reply->destination_bytes;
    return found ? (size_t)(cursor - prefix) : 0;
}

void shoal_reply_provide_buffer(const shoal_reply *reply,
                                const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES], size_t message_bytes,
                                shoal_receive_buffer *buffer)
{
    size_t offset = reply->destination != nullptr ? find_content_offset(reply, prefix) : 0;
    if (offset > 0) {
        *buffer = (shoal_receive_buffer){.offset = offset,
                                         .size_bytes = reply->destination_bytes,
                                         .destination = reply->destination};
    } else {
        shoal_incoming_provide_buffer(nullptr, nullptr, prefix, message_bytes, buffer);
    }
}

static shoal_code copy_output(const shoal_reply *reply)
{
    shoal_array *array;
    SHOAL_TRY(shoal_reply_get_output(reply, 0, &array));
    shoal_code code = SHOAL_OK;
    if (array->dtype == reply->destination_dtype && array->size_bytes == reply->destination_bytes) {
        memcpy(reply->destination, array->data, array->size_bytes);
    } else {
        code =
            shoal_fail(reply->error, SHOAL_FAILED_PRECONDITION,
                       "the server sent %zu bytes of %s, not %zu of %s: the variable has changed",
                       array->size_bytes, shoal_dtype_name(array->dtype), reply->destination_bytes,
                       shoal_dtype_name(reply->destination_dtype));
    }
    shoal_array_free(array);
    return code;
}

void shoal_reply_receive(shoal_reply *reply, const shoal_message *message)
{
    if (message->receive_buffer != nullptr &&
        message->receive_buffer->destination == reply->destination) {
        return;
    }
    reply->code = shoal_incoming_unpack(&shoal__tf__enqueue_response__descriptor, message,
                                        &reply->incoming, reply->error);
    if (reply->code == SHOAL_OK && reply->destination != nullptr) {
        reply->code = copy_output(reply);
    }
}

/* Returns the response of the last op. It is followed only by that of the final sync item. */
static const Shoal__Tf__QueueResponse *get_last_response(const shoal_reply *reply)
{
    static const Shoal__Tf__QueueResponse none = SHOAL__TF__QUEUE_RESPONSE__INIT;
    const Shoal__Tf__EnqueueResponse *response = reply->incoming.proto;
    size_t count = response->n_queue_response;
    return count > 1 ? response->queue_response[count - 2] : &none;
}

size_t shoal_reply_count_outputs(const shoal_reply *reply)
{
    return get_last_response(reply)->n_tensor;
}

shoal_code shoal_reply_get_output(const shoal_reply *reply, size_t index, shoal_array **out)
{
    const Shoal__Tf__QueueResponse *response = get_last_response(reply);
    if (index >= response->n_tensor) {
        return shoal_fail(reply->error, SHOAL_INTERNAL,
                          "the server's reply has %zu outputs, expected at least %zu",
                          response->n_tensor, index + 1);
    }
    shoal_tensor *tensor;
    SHOAL_TRY(shoal_tensor_decode(response->tensor[index], reply->incoming.buffer, &tensor,
                                  reply->error));
    return shoal_array_from_tensor(tensor, out, reply->error);
}

void shoal_reply_clear(shoal_reply *reply)
{
    shoal_incoming_clear(&reply->incoming);
}
