/* Iteration over the fields of a serialized protobuf message, without its schema. */
#ifndef SHOAL_RPC_PROTOBUF_FIELD_H
#define SHOAL_RPC_PROTOBUF_FIELD_H

#include <protobuf-c/protobuf-c.h>

#include "base/varint.h"

typedef struct shoal_proto_field {
    unsigned number;
    bool is_length_delimited; /* A message, string, bytes or packed list. */
    size_t tag_bytes;
    uint64_t size_bytes; /* Of the payload. 0 for a varint, which is part of the header. */
} shoal_proto_field;

/* Reads a field's header, and advances `*cursor` to its payload, which may extend past `end`.
 * Returns false if the header is malformed. */
static inline bool shoal_proto_field_read_header(const uint8_t **cursor, const uint8_t *end,
                                                 shoal_proto_field *out)
{
    const uint8_t *start = *cursor;
    uint64_t tag, value;
    if (!shoal_varint_read(cursor, end, &tag) || tag > UINT32_MAX) {
        return false;
    }
    *out =
        (shoal_proto_field){.number = (unsigned)(tag >> 3), .tag_bytes = (size_t)(*cursor - start)};
    switch (tag & 7) {
    case PROTOBUF_C_WIRE_TYPE_VARINT:
        return shoal_varint_read(cursor, end, &value);
    case PROTOBUF_C_WIRE_TYPE_64BIT:
        out->size_bytes = 8;
        return true;
    case PROTOBUF_C_WIRE_TYPE_32BIT:
        out->size_bytes = 4;
        return true;
    case PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED:
        out->is_length_delimited = true;
        return shoal_varint_read(cursor, end, &out->size_bytes);
    default:
        return false;
    }
}

/* Reads a field, and advances `*cursor` past it. Returns false if it is malformed or truncated. */
static inline bool shoal_proto_field_read(const uint8_t **cursor, const uint8_t *end,
                                          shoal_proto_field *out)
{
    if (!shoal_proto_field_read_header(cursor, end, out) ||
        out->size_bytes > (size_t)(end - *cursor)) {
        return false;
    }
    *cursor += out->size_bytes;
    return true;
}

#endif
