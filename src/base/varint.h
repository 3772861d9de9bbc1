/* Protobuf's unsigned varints: seven bits per byte, least significant first. */
#ifndef SHOAL_BASE_VARINT_H
#define SHOAL_BASE_VARINT_H

#include <stdint.h>

#define SHOAL_VARINT_BYTES_MAX 10

/* Writes `value` to `out`, and returns the end of the written bytes. */
static inline uint8_t *shoal_varint_write(uint8_t *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7) {
        *out++ = (uint8_t)(value | 0x80);
    }
    *out++ = (uint8_t)value;
    return out;
}

/* Reads a varint at `*next` and advances past it. Returns false if it is too long, or is truncated
 * at `end`. */
static inline bool shoal_varint_read(const uint8_t **next, const uint8_t *end, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64 && *next < end; shift += 7) {
        uint8_t byte = *(*next)++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) {
            return true;
        }
    }
    return false;
}

#endif
