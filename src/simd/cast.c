#include "simd/cast.h"

#include <string.h>

#include "base/macros.h"

constexpr size_t BLOCK_LENGTH = 512;

shoal_dtype shoal_get_compute_dtype(shoal_dtype dtype)
{
    switch (dtype) {
    case SHOAL_FLOAT16:
    case SHOAL_BFLOAT16:
        return SHOAL_FLOAT32;
    case SHOAL_INT8:
    case SHOAL_INT16:
    case SHOAL_UINT8:
    case SHOAL_UINT16:
    case SHOAL_UINT32:
        return SHOAL_INT64;
    default:
        return dtype;
    }
}

/* Takes up to three steps: widens to the compute type of `from`, casts to the compute type of `to`,
 * and narrows to `to`. */
static void cast_block(void *out, shoal_dtype to, const void *in, shoal_dtype from, size_t count)
{
    alignas(SHOAL_CACHE_LINE_BYTES) uint64_t scratch[2][BLOCK_LENGTH];
    shoal_dtype wide_from = shoal_get_compute_dtype(from);
    shoal_dtype wide_to = shoal_get_compute_dtype(to);
    if (wide_from != from) {
        void *next = wide_from == to ? out : scratch[0];
        shoal_widen_elements(next, in, count, from);
        in = next;
    }
    if (wide_from != wide_to) {
        void *next = wide_to == to ? out : scratch[1];
        SHOAL_ISA_SELECT(shoal_cast_loops)->casts[wide_from][wide_to](next, in, count);
        in = next;
    }
    if (wide_to != to) {
        shoal_narrow_elements(out, in, count, to);
    }
}

void shoal_cast(void *out, shoal_dtype to, const void *in, shoal_dtype from, size_t count)
{
    size_t to_bytes = shoal_dtype_size(to);
    size_t from_bytes = shoal_dtype_size(from);
    if (to == from) {
        memcpy(out, in, count * to_bytes);
        return;
    }
    for (size_t done = 0; done < count; done += BLOCK_LENGTH) {
        cast_block((char *)out + done * to_bytes, to, (const char *)in + done * from_bytes, from,
                   shoal_min(BLOCK_LENGTH, count - done));
    }
}

void shoal_fill(void *out, const void *element, size_t element_bytes, size_t count)
{
    SHOAL_ISA_SELECT(shoal_cast_loops)->fills[element_bytes](out, element, count);
}
