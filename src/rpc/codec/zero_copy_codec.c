#include "rpc/codec/zero_copy_codec.h"

#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "rpc/protobuf/field.h"

/* No tensor that TensorFlow sends by value is nested deeper, or is in a message with more
 * fields. */
constexpr unsigned SPLIT_DEPTH_MAX = 8;
constexpr size_t SPLIT_FIELDS_MAX = 32;

static void release_buffer(void *buffer)
{
    shoal_buffer_release(buffer);
}

/* Returns the offset of the innermost large field that starts in `prefix`. This is a heuristic that
 * ignores the schema: if a field's bytes happen to parse as a nested field, only the alignment is
 * lost. */
static size_t find_payload(const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES], size_t message_bytes)
{
    size_t payload_offset = 0;
    size_t end_offset = message_bytes;
    const uint8_t *cursor = prefix;
    const uint8_t *end = prefix + SHOAL_RPC_PREFIX_BYTES;
    shoal_proto_field field;
    while (shoal_proto_field_read_header(&cursor, end, &field)) {
        size_t offset = (size_t)(cursor - prefix);
        if (field.size_bytes > end_offset - offset) {
            break;
        }
        if (field.size_bytes >= SHOAL_ZERO_COPY_BYTES_MIN) {
            payload_offset = offset;
            end_offset = offset + field.size_bytes;
        } else if (field.size_bytes <= (size_t)(end - cursor)) {
            cursor += field.size_bytes;
        } else {
            break;
        }
    }
    return payload_offset;
}

void shoal_incoming_provide_buffer(shoal_call *, void *,
                                   const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES],
                                   size_t message_bytes, shoal_receive_buffer *receive_buffer)
{
    size_t padding_bytes = -find_payload(prefix, message_bytes) % SHOAL_CACHE_LINE_BYTES;
    shoal_buffer *buffer;
    if (shoal_buffer_new(padding_bytes + message_bytes, &buffer, nullptr) != SHOAL_OK) {
        return; /* The call then allocates its own buffer, and reports that error. */
    }
    *receive_buffer = (shoal_receive_buffer){
        .size_bytes = message_bytes,
        .destination = buffer->data + padding_bytes,
        .release = {release_buffer, buffer},
    };
}

/* A large message is unpacked one nesting level at a time. Its large fields are replaced by empty
 * ones, and protobuf-c unpacks the small remainder. Each large field is then patched in: a `bytes`
 * field points into the receive buffer, and a message field is unpacked recursively. */
typedef struct large_field {
    const ProtobufCFieldDescriptor *field;
    size_t index; /* The element index in a repeated field. */
    const uint8_t *data;
    size_t size_bytes;
    struct large_field *next;
} large_field;

typedef struct split_message {
    large_field *large_fields;
    uint8_t *remainder; /* nullptr during the first pass, which only measures it. */
    size_t remainder_bytes;
    bool needs_merge; /* A singular field, or a oneof, occurs more than once. */
} split_message;

static void append_remainder(split_message *split, const uint8_t *data, size_t size_bytes)
{
    if (split->remainder != nullptr) {
        memcpy(split->remainder + split->remainder_bytes, data, size_bytes);
    }
    split->remainder_bytes += size_bytes;
}

static bool is_large_field(const ProtobufCFieldDescriptor *descriptor,
                           const shoal_proto_field *field)
{
    return field->size_bytes >= SHOAL_ZERO_COPY_BYTES_MIN &&
           (descriptor->type == PROTOBUF_C_TYPE_BYTES ||
            descriptor->type == PROTOBUF_C_TYPE_MESSAGE);
}

static shoal_code split_large_fields(const ProtobufCMessageDescriptor *type, const uint8_t *cursor,
                                     const uint8_t *end, shoal_proto_arena *arena,
                                     split_message *split, shoal_error *error)
{
    size_t occurrence_counts[SPLIT_FIELDS_MAX] = {};
    bool has_oneof = false;
    while (cursor < end) {
        const uint8_t *start = cursor;
        shoal_proto_field field;
        if (!shoal_proto_field_read(&cursor, end, &field)) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a message of type %s is malformed",
                              type->short_name);
        }
        const ProtobufCFieldDescriptor *descriptor =
            protobuf_c_message_descriptor_get_field(type, field.number);
        size_t index = descriptor != nullptr ? occurrence_counts[descriptor - type->fields]++ : 0;
        if (descriptor != nullptr && descriptor->label != PROTOBUF_C_LABEL_REPEATED) {
            bool is_oneof = descriptor->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;
            split->needs_merge |= index > 0 || (is_oneof && has_oneof);
            has_oneof |= is_oneof;
        }
        if (descriptor == nullptr || !is_large_field(descriptor, &field)) {
            append_remainder(split, start, (size_t)(cursor - start));
            continue;
        }
        append_remainder(split, start, field.tag_bytes);
        append_remainder(split, &(const uint8_t){}, 1);
        if (split->remainder != nullptr) {
            large_field *large = shoal_proto_arena_allocate(arena, sizeof *large);
            if (large == nullptr) {
                return shoal_fail_memory(error, "a message");
            }
            *large = (large_field){descriptor, index, cursor - field.size_bytes, field.size_bytes,
                                   nullptr};
            LL_PREPEND(split->large_fields, large);
        }
    }
    return SHOAL_OK;
}

/* Returns the address of the value of `large` in the unpacked `message`. */
static void *get_field_address(uint8_t *message, const large_field *large)
{
    const ProtobufCFieldDescriptor *field = large->field;
    void *member = message + field->offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        size_t element_bytes =
            field->type == PROTOBUF_C_TYPE_BYTES ? sizeof(ProtobufCBinaryData) : sizeof(void *);
        return *(uint8_t **)member + large->index * element_bytes;
    }
    return member;
}

static shoal_code unpack_large(const ProtobufCMessageDescriptor *type, const uint8_t *data,
                               size_t size_bytes, unsigned depth, shoal_proto_arena *arena,
                               void **out, shoal_error *error)
{
    split_message split = {};
    if (depth < SPLIT_DEPTH_MAX && type->n_fields <= SPLIT_FIELDS_MAX) {
        SHOAL_TRY(split_large_fields(type, data, data + size_bytes, arena, &split, error));
    }
    /* A message that needs protobuf's merge rules, or exceeds the limits above, is unpacked with a
     * copy. */
    if (split.remainder_bytes == 0 || split.needs_merge) {
        return shoal_proto_unpack(type, data, size_bytes, arena, out, error);
    }
    split = (split_message){.remainder = shoal_proto_arena_allocate(arena, split.remainder_bytes)};
    if (split.remainder == nullptr) {
        return shoal_fail_memory(error, "a message");
    }
    SHOAL_TRY(split_large_fields(type, data, data + size_bytes, arena, &split, error));
    SHOAL_TRY(shoal_proto_unpack(type, split.remainder, split.remainder_bytes, arena, out, error));

    for (const large_field *large = split.large_fields; large != nullptr; large = large->next) {
        void *field_address = get_field_address(*out, large);
        if (large->field->type == PROTOBUF_C_TYPE_BYTES) {
            *(ProtobufCBinaryData *)field_address =
                (ProtobufCBinaryData){large->size_bytes, (uint8_t *)large->data};
        } else {
            SHOAL_TRY(unpack_large(large->field->descriptor, large->data, large->size_bytes,
                                   depth + 1, arena, field_address, error));
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_incoming_unpack(const ProtobufCMessageDescriptor *type,
                                 const shoal_message *message, shoal_incoming_message *out,
                                 shoal_error *error)
{
    *out = (shoal_incoming_message){};
    if (message->receive_buffer == nullptr) {
        return shoal_proto_unpack(type, message->data, message->size_bytes, &out->arena,
                                  &out->proto, error);
    }
    out->buffer = shoal_buffer_retain(message->receive_buffer->release.context);
    return unpack_large(type, message->data, message->size_bytes, 0, &out->arena, &out->proto,
                        error);
}

void shoal_incoming_clear(shoal_incoming_message *incoming)
{
    shoal_proto_arena_clear(&incoming->arena);
    shoal_buffer_release(incoming->buffer);
    *incoming = (shoal_incoming_message){};
}

typedef struct shoal_borrowed_slice {
    shoal_byte_slice slice;
    struct shoal_borrowed_slice *prev, *next;
} shoal_borrowed_slice;

shoal_code shoal_outgoing_borrow(shoal_outgoing_message *outgoing, shoal_byte_slice slice,
                                 shoal_error *error)
{
    shoal_borrowed_slice *borrowed = shoal_proto_arena_allocate(&outgoing->arena, sizeof *borrowed);
    if (borrowed == nullptr) {
        slice.release.run(slice.release.context);
        return shoal_fail_memory(error, "a message");
    }
    borrowed->slice = slice;
    DL_APPEND(outgoing->borrowed, borrowed);
    outgoing->borrowed_count++;
    return SHOAL_OK;
}

shoal_code shoal_outgoing_allocate(shoal_outgoing_message *outgoing, size_t size_bytes,
                                   ProtobufCBinaryData *field, shoal_error *error)
{
    field->len = size_bytes;
    if (size_bytes < SHOAL_ZERO_COPY_BYTES_MIN) {
        field->data = shoal_proto_arena_allocate(&outgoing->arena, size_bytes);
        return field->data != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a message");
    }
    shoal_buffer *buffer;
    SHOAL_TRY(shoal_buffer_new(size_bytes, &buffer, error));
    field->data = buffer->data;
    const shoal_byte_slice slice = {buffer->data, size_bytes, {release_buffer, buffer}};
    return shoal_outgoing_borrow(outgoing, slice, error);
}

/* protobuf-c passes each `bytes` field to `append` at its original address, which identifies the
 * borrowed slices. All other bytes are copied, and form the slices between the borrowed ones. */
typedef struct packer {
    ProtobufCBuffer base;
    shoal_borrowed_slice *next_borrowed;
    uint8_t *copied; /* nullptr during the first pass, which only measures it. */
    size_t copied_bytes;
    shoal_byte_slice *slice; /* The copied slice that is being extended. */
} packer;

static void append_packed(ProtobufCBuffer *buffer, size_t size_bytes, const uint8_t *data)
{
    packer *pack = SHOAL_CONTAINER_OF(buffer, packer, base);
    const shoal_borrowed_slice *borrowed = pack->next_borrowed;
    if (borrowed != nullptr && borrowed->slice.data == data &&
        borrowed->slice.size_bytes == size_bytes) {
        pack->next_borrowed = borrowed->next;
        if (pack->copied != nullptr) {
            *++pack->slice = borrowed->slice;
            *++pack->slice = (shoal_byte_slice){.data = pack->copied + pack->copied_bytes};
        }
        return;
    }
    if (pack->copied != nullptr && size_bytes > 0) {
        memcpy(pack->copied + pack->copied_bytes, data, size_bytes);
        pack->slice->size_bytes += size_bytes;
    }
    pack->copied_bytes += size_bytes;
}

shoal_code shoal_outgoing_send(shoal_outgoing_message *outgoing, shoal_call *call,
                               const ProtobufCMessage *message, shoal_error *error)
{
    if (outgoing->borrowed == nullptr) {
        shoal_call_send(call, message);
        return SHOAL_OK;
    }
    packer pack = {.base = {append_packed}, .next_borrowed = outgoing->borrowed};
    protobuf_c_message_pack_to_buffer(message, &pack.base);
    uint8_t *copied = shoal_proto_arena_allocate(&outgoing->arena, pack.copied_bytes);
    shoal_byte_slice *slices = shoal_proto_arena_allocate(
        &outgoing->arena, (2 * outgoing->borrowed_count + 1) * sizeof *slices);
    if (copied == nullptr || slices == nullptr) {
        return shoal_fail_memory(error, "a message");
    }
    slices[0] = (shoal_byte_slice){.data = copied};
    pack = (packer){{append_packed}, outgoing->borrowed, copied, 0, slices};
    protobuf_c_message_pack_to_buffer(message, &pack.base);
    outgoing->borrowed = pack.next_borrowed;
    shoal_call_send_slices(call, slices, (size_t)(pack.slice - slices) + 1);
    return SHOAL_OK;
}

void shoal_outgoing_clear(shoal_outgoing_message *outgoing)
{
    for (const shoal_borrowed_slice *borrowed = outgoing->borrowed; borrowed != nullptr;
         borrowed = borrowed->next) {
        borrowed->slice.release.run(borrowed->slice.release.context);
    }
    shoal_proto_arena_clear(&outgoing->arena);
    *outgoing = (shoal_outgoing_message){};
}
