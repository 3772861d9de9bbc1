#include "simd/copy.h"

#include <stdint.h>
#include <string.h>

#include "base/macros.h"
#include "simd/loops.h"

constexpr size_t SHORT_COPY_BYTES = 1024;

void shoal_copy(void *out, const void *in, size_t size_bytes)
{
    if (size_bytes <= SHORT_COPY_BYTES) {
        memcpy(out, in, size_bytes);
    } else {
        SHOAL_ISA_SELECT(shoal_convert_loops)->copy(out, in, size_bytes);
    }
}

#ifdef __x86_64__
#include <emmintrin.h>

/* Limited by memory bandwidth, so wider vectors are no faster. */
void shoal_copy_streaming(void *out, const void *in, size_t size_bytes)
{
    char *to = out;
    const char *from = in;
    size_t done = shoal_min(-(uintptr_t)out % SHOAL_CACHE_LINE_BYTES, size_bytes);
    memcpy(to, from, done);
    for (; size_bytes - done >= SHOAL_CACHE_LINE_BYTES; done += SHOAL_CACHE_LINE_BYTES) {
#pragma GCC unroll 4
        for (size_t i = 0; i < SHOAL_CACHE_LINE_BYTES; i += sizeof(__m128i)) {
            _mm_stream_si128((void *)(to + done + i),
                             _mm_loadu_si128((const void *)(from + done + i)));
        }
    }
    memcpy(to + done, from + done, size_bytes - done);
    /* Non-temporal stores could otherwise be reordered after the store that publishes the data. */
    _mm_sfence();
}

#else

/* Arm cores detect sequential full-line writes, and bypass the cache automatically. */
void shoal_copy_streaming(void *out, const void *in, size_t size_bytes)
{
    memcpy(out, in, size_bytes);
}

#endif
