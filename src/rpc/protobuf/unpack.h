/* Unpacking of untrusted protobuf messages, with limits on recursion depth and memory use, neither
 * of which protobuf-c has. */
#ifndef SHOAL_RPC_PROTOBUF_UNPACK_H
#define SHOAL_RPC_PROTOBUF_UNPACK_H

#include <stddef.h>
#include <stdint.h>

#include <protobuf-c/protobuf-c.h>

#include <shoal/error.h>

/* The maximum nesting depth of messages. */
constexpr unsigned SHOAL_PROTO_DEPTH_MAX = 100;

/* A bump allocator for messages. Initialize it with `{}`. It may be moved by assignment. */
typedef struct shoal_proto_arena {
    struct shoal_proto_block *blocks;
} shoal_proto_arena;

/* Returns memory aligned for any message, or nullptr if the allocation fails. */
void *shoal_proto_arena_allocate(shoal_proto_arena *arena, size_t size_bytes);

/* Frees all allocations. The arena can be used again. */
void shoal_proto_arena_clear(shoal_proto_arena *arena);

/* Unpacks `data` into `arena`. `out` is the address of a pointer to a message of `type`. Fails with
 * SHOAL_INVALID_ARGUMENT if `data` is malformed or nested too deeply, and with
 * SHOAL_RESOURCE_EXHAUSTED if it would expand far more than any legitimate message. */
[[nodiscard]] shoal_code shoal_proto_unpack(const ProtobufCMessageDescriptor *type,
                                            const void *data, size_t size_bytes,
                                            shoal_proto_arena *arena, void *out,
                                            shoal_error *error);

#endif
