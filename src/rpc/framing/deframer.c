#include "rpc/framing/deframer.h"

#include <arpa/inet.h>
#include <string.h>

#include "base/error.h"
#include "base/pool.h"

/* A receive buffer is requested only after this fraction of the message has arrived, so that a peer
 * cannot reserve memory merely by declaring a length. */
constexpr size_t PREFIX_THRESHOLD_DIVISOR = 256;

static const uint8_t *advance_input(struct iovec *input, size_t size_bytes)
{
    uint8_t *start = input->iov_base;
    *input = (struct iovec){start + size_bytes, input->iov_len - size_bytes};
    return start;
}

static shoal_code parse_header(shoal_deframer *deframer, struct iovec *input, shoal_error *error)
{
    size_t consumed_bytes =
        shoal_min(input->iov_len, sizeof deframer->header - deframer->header_bytes);
    memcpy(deframer->header + deframer->header_bytes, advance_input(input, consumed_bytes),
           consumed_bytes);
    deframer->header_bytes += consumed_bytes;
    if (deframer->header_bytes < sizeof deframer->header) {
        return SHOAL_OK;
    }

    if (deframer->header[0] != 0) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "compressed messages are not supported: unset the client's compression "
                          "(TensorFlow's rpc_options.compression_algorithm), or start the server "
                          "with --engine tensorflow");
    }
    uint32_t length;
    memcpy(&length, deframer->header + 1, sizeof length);
    deframer->message_bytes = ntohl(length);
    if (deframer->message_bytes > deframer->message_bytes_max) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "a message of %zu bytes exceeds the limit of %zu",
                          deframer->message_bytes, deframer->message_bytes_max);
    }
    return SHOAL_OK;
}

static shoal_code grow_buffer(shoal_deframer *deframer, size_t capacity_bytes, shoal_error *error)
{
    uint8_t *buffer = shoal_pool_alloc_message(capacity_bytes, error);
    if (buffer == nullptr) {
        shoal_error_prefix(error, "cannot receive a message of %zu bytes", deframer->message_bytes);
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    if (deframer->buffered_bytes > 0) {
        memcpy(buffer, deframer->buffer, deframer->buffered_bytes);
    }
    shoal_pool_free_message(deframer->buffer, deframer->capacity_bytes);
    deframer->buffer = buffer;
    deframer->capacity_bytes = capacity_bytes;
    return SHOAL_OK;
}

shoal_code shoal_deframer_reserve(shoal_deframer *deframer, shoal_error *error)
{
    size_t required_bytes = deframer->message_bytes - deframer->receive_buffer.size_bytes;
    return required_bytes > deframer->capacity_bytes ? grow_buffer(deframer, required_bytes, error)
                                                     : SHOAL_OK;
}

/* This does not use SHOAL_ARRAY_RESERVE, which would zero the new bytes on a hot path and could
 * allocate more than the message needs. */
static shoal_code append_to_buffer(shoal_deframer *deframer, const uint8_t *data, size_t size_bytes,
                                   shoal_error *error)
{
    size_t required_bytes = deframer->buffered_bytes + size_bytes;
    if (required_bytes > deframer->capacity_bytes) {
        size_t capacity = shoal_min(shoal_max(2 * required_bytes, SHOAL_RPC_PREFIX_BYTES),
                                    deframer->message_bytes - deframer->receive_buffer.size_bytes);
        SHOAL_TRY(grow_buffer(deframer, capacity, error));
    }
    memcpy(deframer->buffer + deframer->buffered_bytes, data, size_bytes);
    deframer->buffered_bytes = required_bytes;
    return SHOAL_OK;
}

static bool is_large(const shoal_deframer *deframer)
{
    return deframer->message_bytes >= SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN;
}

/* Returns how many bytes of a large message are buffered before SHOAL_DEFRAMER_PREFIX. */
static size_t get_prefix_threshold(const shoal_deframer *deframer)
{
    return shoal_max(SHOAL_RPC_PREFIX_BYTES, deframer->message_bytes / PREFIX_THRESHOLD_DIVISOR);
}

/* Returns the payload offset up to which the next bytes go to `buffer`. */
static size_t get_buffered_range_end(const shoal_deframer *deframer)
{
    if (is_large(deframer) && deframer->received_bytes < get_prefix_threshold(deframer)) {
        return get_prefix_threshold(deframer);
    }
    return deframer->received_bytes < deframer->receive_buffer.offset
               ? deframer->receive_buffer.offset
               : deframer->message_bytes;
}

/* Consumes at least one byte of `input`. */
static shoal_code parse_body(shoal_deframer *deframer, struct iovec *input, shoal_error *error)
{
    struct iovec target = shoal_deframer_get_read_target(deframer);
    size_t range_bytes = target.iov_len > 0
                             ? target.iov_len
                             : get_buffered_range_end(deframer) - deframer->received_bytes;
    size_t consumed_bytes = shoal_min(range_bytes, input->iov_len);
    const uint8_t *data = advance_input(input, consumed_bytes);
    deframer->received_bytes += consumed_bytes;

    if (target.iov_len > 0) {
        if (data != target.iov_base) {
            memcpy(target.iov_base, data, consumed_bytes);
        }
        return SHOAL_OK;
    }
    if (consumed_bytes == deframer->message_bytes) {
        deframer->borrowed = data;
        return SHOAL_OK;
    }
    return append_to_buffer(deframer, data, consumed_bytes, error);
}

shoal_code shoal_deframer_parse(shoal_deframer *deframer, struct iovec *input,
                                shoal_deframer_event *event, shoal_error *error)
{
    *event = SHOAL_DEFRAMER_NEED_INPUT;
    while (input->iov_len > 0 && *event == SHOAL_DEFRAMER_NEED_INPUT) {
        SHOAL_TRY(deframer->header_bytes < sizeof deframer->header
                      ? parse_header(deframer, input, error)
                      : parse_body(deframer, input, error));
        if (deframer->header_bytes < sizeof deframer->header) {
            break;
        }
        if (deframer->received_bytes == deframer->message_bytes) {
            *event = SHOAL_DEFRAMER_MESSAGE;
        } else if (is_large(deframer) &&
                   deframer->received_bytes == get_prefix_threshold(deframer)) {
            *event = SHOAL_DEFRAMER_PREFIX;
        }
    }
    return SHOAL_OK;
}

size_t shoal_deframer_get_read_ahead_bytes(const shoal_deframer *deframer)
{
    const size_t last_index = sizeof deframer->header - 1;
    if (deframer->header_bytes > last_index) {
        return deframer->message_bytes - deframer->received_bytes - 1;
    }
    if (deframer->header_bytes < last_index) {
        return last_index - deframer->header_bytes;
    }
    /* The header's last byte completes an empty message, so it is safe only if the length is
     * already known to be nonzero. */
    return (deframer->header[1] | deframer->header[2] | deframer->header[3]) != 0;
}

void shoal_deframer_set_receive_buffer(shoal_deframer *deframer,
                                       const shoal_receive_buffer *receive_buffer)
{
    if (receive_buffer->size_bytes == 0 || receive_buffer->offset > deframer->message_bytes ||
        receive_buffer->size_bytes > deframer->message_bytes - receive_buffer->offset) {
        shoal_release_run(receive_buffer->release);
        return;
    }

    deframer->receive_buffer = *receive_buffer;
    if (receive_buffer->offset < deframer->buffered_bytes) {
        uint8_t *start = deframer->buffer + receive_buffer->offset;
        size_t available_bytes = deframer->buffered_bytes - receive_buffer->offset;
        size_t moved_bytes = shoal_min(available_bytes, receive_buffer->size_bytes);
        memcpy(receive_buffer->destination, start, moved_bytes);
        memmove(start, start + moved_bytes, available_bytes - moved_bytes);
        deframer->buffered_bytes -= moved_bytes;
    }
}

struct iovec shoal_deframer_get_read_target(const shoal_deframer *deframer)
{
    const shoal_receive_buffer *receive_buffer = &deframer->receive_buffer;
    size_t filled_bytes = deframer->received_bytes - receive_buffer->offset;
    if (deframer->received_bytes < receive_buffer->offset ||
        filled_bytes >= receive_buffer->size_bytes) {
        return (struct iovec){};
    }
    return (struct iovec){(uint8_t *)receive_buffer->destination + filled_bytes,
                          receive_buffer->size_bytes - filled_bytes};
}

shoal_message shoal_deframer_get_message(const shoal_deframer *deframer)
{
    const shoal_receive_buffer *receive_buffer =
        deframer->receive_buffer.size_bytes > 0 ? &deframer->receive_buffer : nullptr;
    shoal_message message = {.size_bytes = deframer->message_bytes,
                             .receive_buffer = receive_buffer};
    if (deframer->buffered_bytes > 0) {
        message.data = deframer->buffer;
        message.size_bytes = deframer->buffered_bytes;
    } else if (receive_buffer != nullptr) {
        message.data = receive_buffer->destination;
    } else {
        /* `data` is never nullptr, even for an empty message. */
        message.data = deframer->borrowed != nullptr ? deframer->borrowed : deframer->header;
    }
    return message;
}

void shoal_deframer_reset(shoal_deframer *deframer)
{
    shoal_release_run(deframer->receive_buffer.release);
    shoal_pool_free_message(deframer->buffer, deframer->capacity_bytes);
    *deframer = (shoal_deframer){.message_bytes_max = deframer->message_bytes_max};
}
