/* Scalar conversions between float32 and the bit patterns of float16 and bfloat16. Narrowing rounds
 * to nearest, ties to even, and preserves NaN. For arrays, shoal_widen_elements and
 * shoal_narrow_elements are faster. */
#ifndef SHOAL_SIMD_HALF_H
#define SHOAL_SIMD_HALF_H

#include <stdint.h>
#include <string.h>

constexpr uint32_t SHOAL_FLOAT32_SIGN = 0x80000000U;
constexpr uint32_t SHOAL_FLOAT32_INFINITY = 0x7f800000U;
constexpr uint32_t SHOAL_FLOAT32_QUIET = 0x00400000U;

/* The differences between float32 and float16 in mantissa width and exponent bias. */
constexpr uint32_t SHOAL_FLOAT16_DROPPED_BITS = 13;
constexpr uint32_t SHOAL_FLOAT16_REBIAS = (127U - 15U) << 23;
constexpr uint32_t SHOAL_FLOAT16_INFINITY = 0x7c00U;

static inline uint32_t shoal_float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float shoal_float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Computes bits / 2^shift, rounded to nearest, ties to even. `bits` may be a SIMD vector. */
#define SHOAL_SHIFT_ROUNDING(bits, shift) \
    (((bits) + ((1U << ((shift) - 1)) - 1) + (((bits) >> (shift)) & 1)) >> (shift))

static inline float shoal_bfloat16_to_float(uint16_t half)
{
    return shoal_float_from_bits((uint32_t)half << 16);
}

static inline uint16_t shoal_bfloat16_from_float(float value)
{
    uint32_t bits = shoal_float_to_bits(value);
    if ((bits & ~SHOAL_FLOAT32_SIGN) > SHOAL_FLOAT32_INFINITY) {
        return (uint16_t)((bits | SHOAL_FLOAT32_QUIET) >> 16);
    }
    return (uint16_t)SHOAL_SHIFT_ROUNDING(bits, 16);
}

static inline float shoal_float16_to_float(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    uint32_t bits = magnitude << SHOAL_FLOAT16_DROPPED_BITS;
    if (magnitude > SHOAL_FLOAT16_INFINITY) {
        bits |= SHOAL_FLOAT32_INFINITY | SHOAL_FLOAT32_QUIET;
    } else if (magnitude == SHOAL_FLOAT16_INFINITY) {
        bits = SHOAL_FLOAT32_INFINITY;
    } else if (magnitude < 0x400) { /* Subnormal. */
        bits = shoal_float_to_bits((float)magnitude * 0x1p-24F);
    } else {
        bits += SHOAL_FLOAT16_REBIAS;
    }
    return shoal_float_from_bits(bits | (half & 0x8000U) << 16);
}

static inline uint16_t shoal_float16_from_float(float value)
{
    uint32_t sign = shoal_float_to_bits(value) & SHOAL_FLOAT32_SIGN;
    uint32_t bits = shoal_float_to_bits(value) ^ sign;
    uint32_t half;
    if (bits > SHOAL_FLOAT32_INFINITY) {
        half = ((bits | SHOAL_FLOAT32_QUIET) >> SHOAL_FLOAT16_DROPPED_BITS) & 0x7fff;
    } else if (bits >= shoal_float_to_bits(0x1p16F)) {
        half = SHOAL_FLOAT16_INFINITY;
    } else if (bits < shoal_float_to_bits(0x1p-14F)) {
        /* Subnormal. Floats in [0.5, 1) have the spacing of float16 subnormals, so adding 0.5
         * performs the rounding. */
        half = shoal_float_to_bits(shoal_float_from_bits(bits) + 0.5F) - shoal_float_to_bits(0.5F);
    } else {
        half = SHOAL_SHIFT_ROUNDING(bits - SHOAL_FLOAT16_REBIAS, SHOAL_FLOAT16_DROPPED_BITS);
    }
    return (uint16_t)(half | sign >> 16);
}

#endif
