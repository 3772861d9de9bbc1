/* Splits a call's incoming bytes into gRPC messages. Each message is a one-byte compression flag, a
 * big-endian 32-bit length, and the payload. The deframer does no I/O. Its own memory grows with
 * the bytes received, not with the declared length. */
#ifndef SHOAL_RPC_FRAMING_DEFRAMER_H
#define SHOAL_RPC_FRAMING_DEFRAMER_H

#include <sys/uio.h>

#include "rpc/framing/message.h"

constexpr size_t SHOAL_MESSAGE_HEADER_BYTES = 5;

/* Initialize with `{.message_bytes_max = ...}`. */
typedef struct shoal_deframer {
    size_t message_bytes_max;

    uint8_t header[SHOAL_MESSAGE_HEADER_BYTES];
    size_t header_bytes;   /* Header bytes received. */
    size_t message_bytes;  /* The declared payload length. */
    size_t received_bytes; /* Payload bytes received. */

    const uint8_t *borrowed; /* The payload, if it was contiguous in one input. */
    shoal_receive_buffer receive_buffer;
    uint8_t *buffer; /* Payload bytes outside `receive_buffer`. */
    size_t buffered_bytes;
    size_t capacity_bytes;
} shoal_deframer;

typedef enum shoal_deframer_event {
    SHOAL_DEFRAMER_NEED_INPUT, /* All input was consumed. */
    SHOAL_DEFRAMER_PREFIX,  /* `buffer` has a large message's prefix. Set a receive buffer now. */
    SHOAL_DEFRAMER_MESSAGE, /* A message is complete. Get it, and then reset the deframer. */
} shoal_deframer_event;

/* Consumes bytes from the front of `input` until an event occurs, and sets `*event`. Fails if a
 * message is compressed or too large, or if an allocation fails. */
[[nodiscard]] shoal_code shoal_deframer_parse(shoal_deframer *deframer, struct iovec *input,
                                              shoal_deframer_event *event, shoal_error *error);

/* Returns a number of bytes that can be parsed without completing a message. */
size_t shoal_deframer_get_read_ahead_bytes(const shoal_deframer *deframer);

/* Takes ownership of `receive_buffer->release`. A buffer that is empty or extends past the message
 * is released and ignored. */
void shoal_deframer_set_receive_buffer(shoal_deframer *deframer,
                                       const shoal_receive_buffer *receive_buffer);

/* Allocates space for all of the current message that is outside the receive buffer, so that a
 * message that does not fit fails before the rest of it arrives. May be retried after a failure. */
[[nodiscard]] shoal_code shoal_deframer_reserve(shoal_deframer *deframer, shoal_error *error);

/* Returns the part of the receive buffer in which the next bytes belong, or an empty range. Input
 * that is already at that address is not copied. */
struct iovec shoal_deframer_get_read_target(const shoal_deframer *deframer);

/* Returns the completed message, which may point into the last input. */
shoal_message shoal_deframer_get_message(const shoal_deframer *deframer);

/* Discards the current message, complete or not, and releases its buffers. */
void shoal_deframer_reset(shoal_deframer *deframer);

#endif
