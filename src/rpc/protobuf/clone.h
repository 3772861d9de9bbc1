/* Deep copies of protobuf messages. */
#ifndef SHOAL_RPC_PROTOBUF_CLONE_H
#define SHOAL_RPC_PROTOBUF_CLONE_H

#include <stdlib.h>

#include <protobuf-c/protobuf-c.h>

/* Returns a copy of `message`, or nullptr if allocation fails. Free it with the `free_unpacked`
 * function of its type. */
[[nodiscard]] static inline void *shoal_proto_clone(const ProtobufCMessage *message)
{
    uint8_t *packed = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (packed == nullptr) {
        return nullptr;
    }
    size_t size_bytes = protobuf_c_message_pack(message, packed);
    void *copy = protobuf_c_message_unpack(message->descriptor, nullptr, size_bytes, packed);
    free(packed);
    return copy;
}

#endif
