/* A received gRPC message, and the limits on message sizes. */
#ifndef SHOAL_RPC_FRAMING_MESSAGE_H
#define SHOAL_RPC_FRAMING_MESSAGE_H

#include <stdint.h>

#include "base/macros.h"
#include "rpc/framing/byte_slice.h"
#include "rpc/protobuf/unpack.h"

/* Protobuf's own limit, and the default limit for a channel's or service's incoming messages. */
constexpr size_t SHOAL_RPC_MESSAGE_BYTES_MAX = 2 * SHOAL_GIB - 1;
constexpr size_t SHOAL_RPC_MESSAGE_BYTES_DEFAULT = 4 * SHOAL_MIB;

/* A message of at least SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN can have a receive buffer, which is
 * chosen from its first SHOAL_RPC_PREFIX_BYTES. Fuzzing builds lower both values, so that short
 * inputs reach that code. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr size_t SHOAL_RPC_PREFIX_BYTES = 8;
#else
constexpr size_t SHOAL_RPC_PREFIX_BYTES = 4 * SHOAL_KIB;
#endif
constexpr size_t SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN = 8 * SHOAL_RPC_PREFIX_BYTES;

/* Memory into which the `size_bytes` at `offset` of an incoming message are read directly from the
 * socket. `release` is optional, and runs after `on_message`, or before `on_end` if the message is
 * never delivered. */
typedef struct shoal_receive_buffer {
    size_t offset;
    size_t size_bytes;
    void *destination;
    shoal_release_callback release;
} shoal_receive_buffer;

/* An incoming message, valid until `on_message` returns. */
typedef struct shoal_message {
    /* If `receive_buffer` covers the whole message, `data` points into it. If it covers a part,
     * `data` holds the bytes before that part followed by the bytes after it. */
    const uint8_t *data;
    size_t size_bytes;
    const shoal_receive_buffer *receive_buffer; /* May be nullptr. */

    /* The unpacked message, if the call's callbacks have a `type`. To take ownership of it, copy
     * `arena` and then reset it to `(shoal_proto_arena){}`. */
    void *proto;
    shoal_proto_arena arena;
} shoal_message;

#endif
