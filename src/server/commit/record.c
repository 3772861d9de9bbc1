#include "server/commit/record.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "rpc/codec/tensor_codec.h"

/* A smaller tensor is copied into the body, which also spares its variable a copy-on-write. */
constexpr size_t ATTACHMENT_BYTES_MIN = 16 * SHOAL_KIB;
constexpr size_t BODY_BYTES_INITIAL = 512;

typedef enum tensor_encoding : uint16_t {
    ENCODING_INLINE,     /* `value` bytes of elements follow the dimensions. */
    ENCODING_ATTACHMENT, /* The elements are in the next attachment. */
    ENCODING_PROTO,      /* A TensorProto of `value` bytes follows. */
    ENCODING_HANDLE,     /* `value` is a resource's id, or 0 for an unreplicable value. */
} tensor_encoding;

/* Followed by `rank` dimensions. */
typedef struct tensor_header {
    uint16_t encoding;
    uint8_t rank;
    uint8_t is_reference;
    int32_t dtype;
    uint64_t value;
} tensor_header;

shoal_log_record *shoal_record_new(uint32_t flags)
{
    shoal_log_record *record = malloc(sizeof *record);
    uint8_t *body = malloc(BODY_BYTES_INITIAL);
    if (record == nullptr || body == nullptr) {
        free(body);
        free(record);
        return nullptr;
    }
    *record = (shoal_log_record){.reference_count = 1,
                                 .header = {.body_bytes = sizeof record->header, .flags = flags},
                                 .body = body,
                                 .body_capacity = BODY_BYTES_INITIAL};
    return record;
}

void shoal_record_release(shoal_log_record *record)
{
    if (record == nullptr || --record->reference_count > 0) {
        return;
    }
    for (size_t i = 0; i < shoal_min(record->header.attachment_count, record->attachment_capacity);
         i++) {
        shoal_tensor_release(record->attachments[i].tensor);
        shoal_buffer_release(record->attachments[i].buffer);
    }
    free(record->attachments);
    if (record->is_received) {
        shoal_pool_free_message(record->body, record->header.body_bytes);
    } else {
        free(record->body);
    }
    free(record);
}

void shoal_record_finish_body(shoal_log_record *record)
{
    memcpy(record->body, &record->header, sizeof record->header);
}

/* ---- Writing ---- */

/* Returns `size_bytes` of new space at the end of the body, or nullptr if out of memory. */
static uint8_t *extend_body(shoal_log_record *record, size_t size_bytes)
{
    size_t offset = record->header.body_bytes;
    if (offset + size_bytes > record->body_capacity) {
        size_t capacity = shoal_max(offset + size_bytes, record->body_capacity) + offset;
        uint8_t *body = realloc(record->body, capacity);
        if (body == nullptr) {
            return nullptr;
        }
        record->body = body;
        record->body_capacity = capacity;
    }
    record->header.body_bytes += size_bytes;
    return record->body + offset;
}

static bool append_bytes(shoal_log_record *record, const void *data, size_t size_bytes)
{
    uint8_t *destination = extend_body(record, size_bytes);
    if (destination != nullptr && size_bytes > 0) {
        memcpy(destination, data, size_bytes);
    }
    return destination != nullptr;
}

static bool append_handle(shoal_log_record *record, const shoal_tensor *tensor)
{
    const shoal_resource *resource = shoal_tensor_get_resource(tensor);
    const tensor_header header = {.encoding = ENCODING_HANDLE,
                                  .is_reference = resource != nullptr && tensor->is_reference,
                                  .value = resource != nullptr ? resource->replicated_id : 0};
    return append_bytes(record, &header, sizeof header);
}

/* For strings and variants. A variant that libtensorflow cannot serialize is unreplicable. */
static bool append_proto(shoal_log_record *record, shoal_tensor *tensor)
{
    shoal_outgoing_message outgoing = {};
    Shoal__Tf__TensorProto *proto;
    shoal_code code = shoal_tensor_encode(tensor, &outgoing, &proto, nullptr);
    bool is_appended = false;
    if (code == SHOAL_OK) {
        const tensor_header header = {.encoding = ENCODING_PROTO,
                                      .value = protobuf_c_message_get_packed_size(&proto->base)};
        uint8_t *destination = extend_body(record, sizeof header + header.value);
        is_appended = destination != nullptr;
        if (is_appended) {
            protobuf_c_message_pack(&proto->base, mempcpy(destination, &header, sizeof header));
        }
    } else if (code != SHOAL_RESOURCE_EXHAUSTED) {
        is_appended = append_handle(record, tensor);
    }
    shoal_outgoing_clear(&outgoing);
    return is_appended;
}

static bool append_attachment(shoal_log_record *record, shoal_tensor *tensor)
{
    size_t index = record->header.attachment_count;
    if (!SHOAL_ARRAY_RESERVE(record->attachments, record->attachment_capacity, index + 1)) {
        return false;
    }
    record->attachments[index] = (shoal_attachment){.size_bytes = shoal_tensor_bytes(tensor),
                                                    .data = tensor->data,
                                                    .tensor = shoal_tensor_retain(tensor)};
    record->header.attachment_count++;
    return true;
}

static bool append_tensor(shoal_log_record *record, shoal_tensor *tensor)
{
    if (shoal_dtype_is_object(tensor->dtype)) {
        return tensor->dtype == SHOAL_RESOURCE ? append_handle(record, tensor)
                                               : append_proto(record, tensor);
    }
    size_t size_bytes = shoal_tensor_bytes(tensor);
    bool is_inline = size_bytes < ATTACHMENT_BYTES_MIN;
    const tensor_header header = {.encoding = is_inline ? ENCODING_INLINE : ENCODING_ATTACHMENT,
                                  .rank = (uint8_t)tensor->shape.rank,
                                  .dtype = (int32_t)tensor->dtype,
                                  .value = size_bytes};
    return append_bytes(record, &header, sizeof header) &&
           append_bytes(record, tensor->shape.dims, header.rank * sizeof(int64_t)) &&
           (is_inline ? append_bytes(record, tensor->data, size_bytes)
                      : append_attachment(record, tensor));
}

bool shoal_record_add_entry(shoal_log_record *record, const shoal_record_entry *entry,
                            shoal_tensor *const *tensors)
{
    bool is_added = append_bytes(record, entry, sizeof *entry);
    for (size_t i = 0; i < entry->tensor_count && is_added; i++) {
        is_added = tensors[i] != nullptr && append_tensor(record, tensors[i]);
    }
    return is_added;
}

/* ---- Reading ---- */

static size_t count_unread_bytes(const shoal_record_reader *reader)
{
    return reader->record->header.body_bytes - sizeof(shoal_record_header) - reader->offset;
}

bool shoal_record_reader_is_done(const shoal_record_reader *reader)
{
    return count_unread_bytes(reader) == 0;
}

static shoal_code take_bytes(shoal_record_reader *reader, size_t size_bytes, const uint8_t **out,
                             shoal_error *error)
{
    if (size_bytes > count_unread_bytes(reader)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a log record is truncated: %zu bytes remain, expected %zu",
                          count_unread_bytes(reader), size_bytes);
    }
    *out = reader->record->body + sizeof(shoal_record_header) + reader->offset;
    reader->offset += size_bytes;
    return SHOAL_OK;
}

static shoal_code read_bytes(shoal_record_reader *reader, void *out, size_t size_bytes,
                             shoal_error *error)
{
    const uint8_t *source;
    SHOAL_TRY(take_bytes(reader, size_bytes, &source, error));
    memcpy(out, source, size_bytes);
    return SHOAL_OK;
}

shoal_code shoal_record_read_entry(shoal_record_reader *reader, shoal_record_entry *out,
                                   shoal_error *error)
{
    SHOAL_TRY(read_bytes(reader, out, sizeof *out, error));
    if (out->tensor_count > count_unread_bytes(reader) / sizeof(tensor_header)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a log entry has more tensors than its record has room for");
    }
    return SHOAL_OK;
}

static shoal_code read_handle(const shoal_record_reader *reader, const tensor_header *header,
                              shoal_tensor **out, shoal_error *error)
{
    /* The initial reference is never released. */
    static shoal_resource lost = {.object.reference_count = 1,
                                  .device = "",
                                  .container = "",
                                  .name = "a value that was lost in a failover"};
    shoal_resource *resource = reader->find_resource(reader->context, header->value);
    SHOAL_TRY(shoal_tensor_new_handle(resource != nullptr ? resource : &lost, out, error));
    (*out)->is_reference = resource != nullptr && header->is_reference;
    return SHOAL_OK;
}

static shoal_code read_proto(shoal_record_reader *reader, size_t size_bytes, shoal_tensor **out,
                             shoal_error *error)
{
    const uint8_t *packed;
    SHOAL_TRY(take_bytes(reader, size_bytes, &packed, error));
    shoal_proto_arena arena = {};
    Shoal__Tf__TensorProto *proto;
    shoal_code code = shoal_proto_unpack(&shoal__tf__tensor_proto__descriptor, packed, size_bytes,
                                         &arena, &proto, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_decode(proto, nullptr, out, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_code read_numbers(shoal_record_reader *reader, const tensor_header *header,
                               shoal_tensor **out, shoal_error *error)
{
    shoal_dtype dtype = (shoal_dtype)header->dtype;
    shoal_shape shape = {.rank = shoal_min(header->rank, SHOAL_RANK_MAX)};
    size_t count, element_bytes = shoal_element_size(dtype);
    SHOAL_TRY(read_bytes(reader, shape.dims, shape.rank * sizeof(int64_t), error));
    SHOAL_TRY(shoal_shape_count_elements(&shape, &count, error));
    if (shoal_dtype_is_object(dtype) || element_bytes == 0 ||
        header->value / element_bytes != count || header->value % element_bytes != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a tensor in a log record does not match its type and shape");
    }
    if (header->encoding == ENCODING_INLINE) {
        const uint8_t *elements;
        SHOAL_TRY(take_bytes(reader, header->value, &elements, error));
        SHOAL_TRY(shoal_tensor_new(dtype, &shape, out, error));
        memcpy((*out)->data, elements, header->value);
        return SHOAL_OK;
    }
    if (reader->attachment_index == reader->record->header.attachment_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a log record lacks an attachment");
    }
    const shoal_attachment *attachment = &reader->record->attachments[reader->attachment_index++];
    return shoal_tensor_wrap(dtype, &shape, attachment->buffer, attachment->data,
                             attachment->size_bytes, out, error);
}

shoal_code shoal_record_read_tensor(shoal_record_reader *reader, shoal_tensor **out,
                                    shoal_error *error)
{
    tensor_header header;
    SHOAL_TRY(read_bytes(reader, &header, sizeof header, error));
    switch (header.encoding) {
    case ENCODING_HANDLE:
        return read_handle(reader, &header, out, error);
    case ENCODING_PROTO:
        return read_proto(reader, header.value, out, error);
    default:
        return read_numbers(reader, &header, out, error);
    }
}
