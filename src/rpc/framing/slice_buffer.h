/* A byte queue made of owned and borrowed slices, for scatter-gather writes. Initialize it with
 * `{}`. A function returns false or nullptr if an allocation fails. */
#ifndef SHOAL_RPC_FRAMING_SLICE_BUFFER_H
#define SHOAL_RPC_FRAMING_SLICE_BUFFER_H

#include <stdint.h>
#include <sys/uio.h>

#include "rpc/framing/byte_slice.h"

typedef struct shoal_slice_buffer {
    struct shoal_slice_node *head;
    struct shoal_slice_node *tail;
    size_t size_bytes;
} shoal_slice_buffer;

/* Appends `size_bytes` of contiguous space for the caller to fill. `size_bytes` must not be 0. */
uint8_t *shoal_slice_buffer_extend(shoal_slice_buffer *buffer, size_t size_bytes);

/* Appends a copy of `data`. */
bool shoal_slice_buffer_write(shoal_slice_buffer *buffer, const void *data, size_t size_bytes);

/* Appends `slice`, and takes ownership of its `release`, even on failure. */
bool shoal_slice_buffer_append(shoal_slice_buffer *buffer, const shoal_byte_slice *slice);

/* Moves the first `size_bytes` of `source` to the end of `target`. Only short slices are copied. */
bool shoal_slice_buffer_move(shoal_slice_buffer *target, shoal_slice_buffer *source,
                             size_t size_bytes);

/* Appends a copy of the first `size_bytes` of `source` to `target`. */
bool shoal_slice_buffer_copy(shoal_slice_buffer *target, const shoal_slice_buffer *source,
                             size_t size_bytes);

/* Fills `iovecs` with the first slices, and returns their count. */
size_t shoal_slice_buffer_peek(const shoal_slice_buffer *buffer, struct iovec *iovecs,
                               size_t iovec_count_max);

/* Remove the first `size_bytes`, or all bytes. */
void shoal_slice_buffer_consume(shoal_slice_buffer *buffer, size_t size_bytes);
void shoal_slice_buffer_clear(shoal_slice_buffer *buffer);

#endif
