/* Protobuf messages whose large `bytes` fields are transferred between the socket and their owners'
 * memory without a copy. protobuf-c packs and unpacks the remaining fields. */
#ifndef SHOAL_RPC_CODEC_ZERO_COPY_CODEC_H
#define SHOAL_RPC_CODEC_ZERO_COPY_CODEC_H

#include "base/pool.h"
#include "rpc/grpc/call.h"

/* A smaller field is cheaper to copy than to borrow. */
constexpr size_t SHOAL_ZERO_COPY_BYTES_MIN = SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN / 2;

/* A received message, and the memory that it points into. It may be moved by assignment. */
typedef struct shoal_incoming_message {
    void *proto;
    shoal_proto_arena arena;
    shoal_buffer *buffer; /* nullptr for a small message, which is all in `arena`. */
} shoal_incoming_message;

/* A `provide_buffer` callback. It receives a message into a pooled buffer, padded so that the first
 * large field is aligned to a cache line. */
void shoal_incoming_provide_buffer(shoal_call *call, void *context,
                                   const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES],
                                   size_t message_bytes, shoal_receive_buffer *receive_buffer);

/* Unpacks a message of a call that has no `type`, and whose `provide_buffer` is the function above
 * or nullptr. Fails as shoal_proto_unpack() does. The caller must clear `out`, even on failure. */
[[nodiscard]] shoal_code shoal_incoming_unpack(const ProtobufCMessageDescriptor *type,
                                               const shoal_message *message,
                                               shoal_incoming_message *out, shoal_error *error);
void shoal_incoming_clear(shoal_incoming_message *incoming);

/* The memory of a message that is being built. Initialize it with `{}`. */
typedef struct shoal_outgoing_message {
    shoal_proto_arena arena;
    struct shoal_borrowed_slice *borrowed;
    size_t borrowed_count;
} shoal_outgoing_message;

/* Registers `slice`, so that the field that points to it is sent without a copy. Slices must be
 * registered in the order in which their fields are packed, or they are copied. `slice.release`
 * runs exactly once, even on failure. */
[[nodiscard]] shoal_code shoal_outgoing_borrow(shoal_outgoing_message *outgoing,
                                               shoal_byte_slice slice, shoal_error *error);

/* Allocates `size_bytes` for `field`, for the caller to fill. A large field gets a pooled buffer,
 * which is sent without a copy. */
[[nodiscard]] shoal_code shoal_outgoing_allocate(shoal_outgoing_message *outgoing,
                                                 size_t size_bytes, ProtobufCBinaryData *field,
                                                 shoal_error *error);

/* Queues `message` on `call`. The caller must clear `outgoing`, even on failure. */
[[nodiscard]] shoal_code shoal_outgoing_send(shoal_outgoing_message *outgoing, shoal_call *call,
                                             const ProtobufCMessage *message, shoal_error *error);

/* Releases the slices that were not sent, and frees the arena. `outgoing` can be used again. */
void shoal_outgoing_clear(shoal_outgoing_message *outgoing);

#endif
