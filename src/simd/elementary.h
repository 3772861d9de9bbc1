/* Single-precision exp, log and tanh, accurate to a few ULP. Unlike libm's versions they have no
 * branches or tables, so loops that call them vectorize. log treats a subnormal argument as
 * zero. */
#ifndef SHOAL_SIMD_ELEMENTARY_H
#define SHOAL_SIMD_ELEMENTARY_H

#include <float.h>
#include <math.h>

#include "simd/half.h"

#define SHOAL_ELEMENTARY static inline __attribute__((always_inline))

/* log(2) in two parts. The high part has so few bits that its product with an exponent is exact. */
#define SHOAL_LN2_HIGH 0x1.63p-1F
#define SHOAL_LN2_LOW ((float)(M_LN2 - SHOAL_LN2_HIGH))

/* Range reduction: splits x into n log(2) + r with |r| <= log(2) / 2, sets `*n`, and returns exp(r)
 * - 1 from its Taylor series. */
SHOAL_ELEMENTARY float shoal_exp_reduced(float x, int32_t *n)
{
    /* Adding this constant rounds to an integer, which is left in the low mantissa bits. */
    const float rounder = 0x1.8p23F;
    float shifted = x * (float)M_LOG2E + rounder;
    *n = (int32_t)(shoal_float_to_bits(shifted) - shoal_float_to_bits(rounder));
    float r = x - (shifted - rounder) * SHOAL_LN2_HIGH - (shifted - rounder) * SHOAL_LN2_LOW;
    float square = r * r;
    float tail = (1.0F / 24 + r * (1.0F / 120)) + square * (1.0F / 720 + r * (1.0F / 5040));
    return r + square * ((0.5F + r * (1.0F / 6)) + square * tail);
}

SHOAL_ELEMENTARY float shoal_power_of_two(int32_t exponent)
{
    return shoal_float_from_bits(((uint32_t)exponent + 127) << 23);
}

SHOAL_ELEMENTARY float shoal_exp_float(float x)
{
    x = x > 89 ? 89 : x;
    x = x < -104 ? -104 : x;
    int32_t n;
    float fraction = 1 + shoal_exp_reduced(x, &n);
    /* Scales in two steps, since 2^n itself may be out of range. */
    return fraction * shoal_power_of_two(n >> 1) * shoal_power_of_two(n - (n >> 1));
}

/* Computes e / (e + 2) with e = exp(2x) - 1, which avoids cancellation near zero. */
SHOAL_ELEMENTARY float shoal_tanh_float(float x)
{
    float magnitude = fabsf(x) > 10 ? 10 : fabsf(x);
    int32_t n;
    float reduced = shoal_exp_reduced(2 * magnitude, &n);
    float e = reduced * shoal_power_of_two(n) + (shoal_power_of_two(n) - 1);
    return copysignf(e / (e + 2), x);
}

/* Splits x into m 2^n with m within a factor of sqrt(2) of 1. Then log(m) is 2 artanh(s), where
 * s = (m - 1) / (m + 1). */
SHOAL_ELEMENTARY float shoal_log_float(float x)
{
    uint32_t bits = shoal_float_to_bits(x);
    int32_t n = (int32_t)(bits - shoal_float_to_bits((float)M_SQRT1_2)) >> 23;
    float m = shoal_float_from_bits(bits - ((uint32_t)n << 23));
    float s = (m - 1) / (m + 1);
    float z = s * s;
    float tail = z * ((2.0F / 3 + z * (2.0F / 5)) + z * z * (2.0F / 7 + z * (2.0F / 9)));
    float result = (float)n * SHOAL_LN2_HIGH + (2 * s + (s * tail + (float)n * SHOAL_LN2_LOW));
    float special = x < 0 ? NAN : x < FLT_MIN ? -INFINITY : x;
    return x >= FLT_MIN && x < INFINITY ? result : special;
}

#endif
