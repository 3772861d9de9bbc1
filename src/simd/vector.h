/* The widest vector types of the instruction set being built, for sources in shoal_simd_sources().
 * A cast between these types preserves the bits. A comparison yields all ones or zero in each
 * lane. */
#ifndef SHOAL_SIMD_VECTOR_H
#define SHOAL_SIMD_VECTOR_H

#include <stdint.h>
#include <string.h>

#include "base/macros.h"
#include "simd/half.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
#define VEC_BYTES 64
#elif defined(__AVX2__)
#define VEC_BYTES 32
#else
#define VEC_BYTES 16
#endif

/* For a function that is specialized by inlining with constant arguments. Sanitizer builds use a
 * single copy, which compiles many times faster. */
#ifdef SHOAL_SANITIZED
#define VEC_TEMPLATE static __attribute__((noinline, unused))
#else
#define VEC_TEMPLATE static inline __attribute__((always_inline))
#endif

/* Unrolls a short loop over an array of vectors, so that the array is kept in registers. */
#define VEC_UNROLLED _Pragma("GCC unroll 4")

typedef int8_t vec_int8 __attribute__((vector_size(VEC_BYTES)));
typedef int16_t vec_int16 __attribute__((vector_size(VEC_BYTES)));
typedef int32_t vec_int32 __attribute__((vector_size(VEC_BYTES)));
typedef int64_t vec_int64 __attribute__((vector_size(VEC_BYTES)));
typedef uint8_t vec_uint8 __attribute__((vector_size(VEC_BYTES)));
typedef uint16_t vec_uint16 __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t vec_uint32 __attribute__((vector_size(VEC_BYTES)));
typedef uint64_t vec_uint64 __attribute__((vector_size(VEC_BYTES)));
typedef float vec_float32 __attribute__((vector_size(VEC_BYTES)));
typedef double vec_float64 __attribute__((vector_size(VEC_BYTES)));

/* A vector whose lane type is unspecified. */
typedef vec_uint64 vec;

static inline vec vec_load(const void *in)
{
    vec value;
    memcpy(&value, in, sizeof value);
    return value;
}

static inline void vec_store(void *out, vec value)
{
    memcpy(out, &value, sizeof value);
}

/* Call this after a loop that has passed vectors to a function. GCC omits vzeroupper in that case,
 * and the next SSE and AVX instructions then each incur a transition penalty of about 60 ns. */
static inline void vec_zero_upper(void)
{
#if VEC_BYTES > 16
    _mm256_zeroupper();
#endif
}

/* Each lane of `mask` must be all ones or zero. */
static inline vec vec_select(vec mask, vec if_set, vec if_clear)
{
#if VEC_BYTES == 32
    return (vec)_mm256_blendv_epi8((__m256i)if_clear, (__m256i)if_set, (__m256i)mask);
#else
    return (if_set & mask) | (if_clear & ~mask);
#endif
}

/* vec_load_short and vec_store_short access only `size_bytes`, from 1 to VEC_BYTES. They map
 * elements to lanes in the same but unspecified order, so they are suitable only for lane-wise
 * operations. */
#if VEC_BYTES == 64

static inline vec vec_load_short(const char *in, size_t size_bytes)
{
    return (vec)_mm512_maskz_loadu_epi8(UINT64_MAX >> (VEC_BYTES - size_bytes), in);
}

static inline void vec_store_short(char *out, vec value, size_t size_bytes)
{
    _mm512_mask_storeu_epi8(out, UINT64_MAX >> (VEC_BYTES - size_bytes), (__m512i)value);
}

#else

/* Without masked accesses, two possibly overlapping chunks of a power-of-two size cover the bytes,
 * one at each end. */
static inline vec vec_load_ends(const char *in, size_t size_bytes, size_t chunk_bytes)
{
    uint64_t first = 0;
    uint64_t last = 0;
    memcpy(&first, in, chunk_bytes);
    memcpy(&last, in + size_bytes - chunk_bytes, chunk_bytes);
    return (vec){first, last};
}

static inline void vec_store_ends(char *out, vec value, size_t size_bytes, size_t chunk_bytes)
{
    uint64_t first = value[0];
    uint64_t last = value[1];
    memcpy(out, &first, chunk_bytes);
    memcpy(out + size_bytes - chunk_bytes, &last, chunk_bytes);
}

static inline vec vec_load_short(const char *in, size_t size_bytes)
{
#if VEC_BYTES == 32
    if (size_bytes >= 16) {
        return (vec)_mm256_loadu2_m128i((const void *)(in + size_bytes - 16), (const void *)in);
    }
#endif
    return size_bytes >= 8   ? vec_load_ends(in, size_bytes, 8)
           : size_bytes >= 4 ? vec_load_ends(in, size_bytes, 4)
           : size_bytes >= 2 ? vec_load_ends(in, size_bytes, 2)
                             : vec_load_ends(in, size_bytes, 1);
}

static inline void vec_store_short(char *out, vec value, size_t size_bytes)
{
#if VEC_BYTES == 32
    if (size_bytes >= 16) {
        _mm256_storeu2_m128i((void *)(out + size_bytes - 16), (void *)out, (__m256i)value);
        return;
    }
#endif
    if (size_bytes >= 8) {
        vec_store_ends(out, value, size_bytes, 8);
    } else if (size_bytes >= 4) {
        vec_store_ends(out, value, size_bytes, 4);
    } else if (size_bytes >= 2) {
        vec_store_ends(out, value, size_bytes, 2);
    } else {
        vec_store_ends(out, value, size_bytes, 1);
    }
}

#endif

/* vec_load_float16 converts enough float16 values to fill one float32 vector, and
 * vec_narrow_float16 converts two float32 vectors to one float16 vector. Both are bit-identical to
 * half.h. */
#if VEC_BYTES == 64

static inline vec vec_load_float16(const void *halves)
{
    return (vec)_mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

static inline vec vec_narrow_float16(const vec floats[2])
{
    __m256i low = _mm512_cvtps_ph((__m512)floats[0], _MM_FROUND_TO_NEAREST_INT);
    __m256i high = _mm512_cvtps_ph((__m512)floats[1], _MM_FROUND_TO_NEAREST_INT);
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

#elif VEC_BYTES == 32

static inline vec vec_load_float16(const void *halves)
{
    return (vec)_mm256_cvtph_ps(_mm_loadu_si128(halves));
}

static inline vec vec_narrow_float16(const vec floats[2])
{
    return (vec)_mm256_setr_m128i(_mm256_cvtps_ph((__m256)floats[0], _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph((__m256)floats[1], _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)

static inline vec vec_load_float16(const void *halves)
{
    return (vec)vcvt_f32_f16((float16x4_t)vld1_u8(halves));
}

static inline vec vec_narrow_float16(const vec floats[2])
{
    return (vec)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)floats[0]), (float32x4_t)floats[1]);
}

#else

static __attribute__((noinline, unused)) vec vec_load_float16(const void *halves)
{
    uint16_t lanes[4];
    memcpy(lanes, halves, sizeof lanes);
    vec_float32 floats = {};
    for (unsigned lane = 0; lane < 4; lane++) {
        floats[lane] = shoal_float16_to_float(lanes[lane]);
    }
    return (vec)floats;
}

static __attribute__((noinline, unused)) vec vec_narrow_float16(const vec floats[2])
{
    vec_uint16 halves = {};
    for (unsigned lane = 0; lane < 8; lane++) {
        halves[lane] = shoal_float16_from_float(((vec_float32)floats[lane / 4])[lane % 4]);
    }
    return (vec)halves;
}

#endif

#endif
