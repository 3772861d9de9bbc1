/* The lane-wise operations from which reduce_loops.c composes its kernels. */
#ifndef SHOAL_SIMD_REDUCE_OPS_H
#define SHOAL_SIMD_REDUCE_OPS_H

#include <math.h>

#include "simd/vector.h"

/* An unpack function returns one part of a stored vector as accumulators, and a pack function joins
 * the parts again. Each pair assigns lanes to parts in the cheapest order. */

static inline vec unpack_identity(const char *stored, unsigned)
{
    return vec_load(stored);
}

static inline vec pack_identity(const vec *parts)
{
    return parts[0];
}

static inline vec unpack_bool(const char *stored, unsigned)
{
    return (vec)((vec_uint8)vec_load(stored) != 0);
}

static inline vec pack_bool(const vec *parts)
{
    return (vec)((vec_uint8)parts[0] & 1);
}

static inline vec unpack_float16(const char *stored, unsigned part)
{
    return vec_load_float16(stored + part * sizeof(vec) / 2);
}

static inline vec unpack_bfloat16(const char *stored, unsigned part)
{
    vec_uint32 pairs = (vec_uint32)vec_load(stored);
    return (vec)(part == 0 ? pairs << 16 : pairs & 0xffff0000);
}

/* Rounding corrupts some NaN payloads, but not the canonical NaN that finalization produces. */
static inline vec pack_bfloat16(const vec *parts)
{
    return (vec)(SHOAL_SHIFT_ROUNDING((vec_uint32)parts[0], 16) |
                 SHOAL_SHIFT_ROUNDING((vec_uint32)parts[1], 16) << 16);
}

/* For averages, 8-bit and 16-bit integers are summed in 32-bit lanes. */
#define SMALL_INTEGER_VECTOR_OPS(bits)                                                          \
    static inline vec unpack_int##bits(const char *stored, unsigned part)                       \
    {                                                                                           \
        return (vec)((vec_int32)((vec_uint32)vec_load(stored) << (32 - (bits) * (part + 1))) >> \
                     (32 - (bits)));                                                            \
    }                                                                                           \
    static inline vec unpack_uint##bits(const char *stored, unsigned part)                      \
    {                                                                                           \
        return (vec)(((vec_uint32)vec_load(stored) >> (bits) * part) & UINT##bits##_MAX);       \
    }                                                                                           \
    static inline vec pack_##bits(const vec *parts)                                             \
    {                                                                                           \
        vec_uint32 stored = {};                                                                 \
        VEC_UNROLLED for (unsigned part = 0; part < 32 / (bits); part++)                        \
        {                                                                                       \
            stored |= ((vec_uint32)parts[part] & UINT##bits##_MAX) << (bits) * part;            \
        }                                                                                       \
        return (vec)stored;                                                                     \
    }

SMALL_INTEGER_VECTOR_OPS(8)
SMALL_INTEGER_VECTOR_OPS(16)

static inline vec unpack_uint32(const char *stored, unsigned part)
{
    return part == 0 ? vec_load(stored) & UINT32_MAX : vec_load(stored) >> 32;
}

/* On x86, only AVX-512 has an arithmetic right shift for 64-bit lanes, so this sign-extends by XOR
 * and subtraction. */
static inline vec unpack_int32(const char *stored, unsigned part)
{
    const uint64_t sign = UINT64_C(1) << 31;
    return (unpack_uint32(stored, part) ^ sign) - sign;
}

static inline vec pack_32(const vec *parts)
{
    return (parts[0] & UINT32_MAX) | parts[1] << 32;
}

/* A combine function applies the op to two accumulator vectors. */

#define COMBINE(name, lanes, expression)        \
    static inline vec name(vec left, vec right) \
    {                                           \
        vec_##lanes a = (vec_##lanes)left;      \
        vec_##lanes b = (vec_##lanes)right;     \
        return (vec)(expression);               \
    }

COMBINE(bits_and, uint64, (a & b))
COMBINE(bits_or, uint64, (a | b))
COMBINE(bits_xor, uint64, (a ^ b))

/* Unsigned addition and multiplication wrap, and are bit-identical to the signed operations. */
#define INTEGER_VECTOR_OPS(bits)                                                   \
    COMBINE(add_##bits, uint##bits, (a + b))                                       \
    COMBINE(multiply_##bits, uint##bits, (a * b))                                  \
    COMBINE(minimum_int##bits, int##bits, vec_select((vec)(b < a), right, left))   \
    COMBINE(maximum_int##bits, int##bits, vec_select((vec)(b > a), right, left))   \
    COMBINE(minimum_uint##bits, uint##bits, vec_select((vec)(b < a), right, left)) \
    COMBINE(maximum_uint##bits, uint##bits, vec_select((vec)(b > a), right, left))

INTEGER_VECTOR_OPS(8)
INTEGER_VECTOR_OPS(16)
INTEGER_VECTOR_OPS(32)
INTEGER_VECTOR_OPS(64)

/* `minimum` ORs the bits of each operand that is not greater than the other. If it keeps both, they
 * are equal, or both zeros (the OR makes -0 the minimum), or one is a NaN (the OR is still a NaN).
 * `maximum` is -minimum(-a, -b).
 *
 * A finalize function converts accumulators to results. The payload of a NaN result depends on the
 * CPU and on the compiler's operand order, so it canonicalizes all NaNs. */
#define FLOAT_VECTOR_OPS(lanes, scalar)                                                  \
    COMBINE(add_##lanes, lanes, (a + b))                                                 \
    COMBINE(multiply_##lanes, lanes, (a * b))                                            \
    COMBINE(minimum_##lanes, lanes, (left & ~(vec)(b < a)) | (right & ~(vec)(a < b)))    \
    COMBINE(maximum_##lanes, lanes, -(vec_##lanes)minimum_##lanes((vec)(-a), (vec)(-b))) \
    static inline vec finalize_##lanes(vec total, uint32_t)                              \
    {                                                                                    \
        vec_##lanes value = (vec_##lanes)total;                                          \
        vec_##lanes nan = (vec_##lanes){} + (scalar)NAN;                                 \
        return vec_select((vec)(value == (vec_##lanes)total), total, (vec)nan);          \
    }                                                                                    \
    static inline vec divide_##lanes(vec total, uint32_t divisor)                        \
    {                                                                                    \
        return finalize_##lanes((vec)((vec_##lanes)total / (scalar)divisor), divisor);   \
    }

FLOAT_VECTOR_OPS(float32, float)
FLOAT_VECTOR_OPS(float64, double)

static inline vec finalize_identity(vec total, uint32_t)
{
    return total;
}

/* No instruction set has SIMD integer division. However, if a float represents the dividend
 * exactly, the rounded float quotient never reaches the next integer. That holds for sums of up to
 * this many 16-bit and 32-bit integers, respectively. */
constexpr uint32_t FLOAT32_EXACT_INPUTS_MAX = 1 << (24 - 16);
constexpr uint32_t FLOAT64_EXACT_INPUTS_MAX = 1 << (52 - 32);

static inline vec divide_small(vec total, uint32_t divisor)
{
    vec_float32 quotient = __builtin_convertvector((vec_int32)total, vec_float32) / (float)divisor;
    return (vec) __builtin_convertvector(quotient, vec_int32);
}

/* The mantissa of the double 2^52 + n is the integer n, which gives conversions in both directions
 * on every instruction set. */
static inline vec divide_uint32(vec total, uint32_t divisor)
{
    const vec_float64 offset = (vec_float64){} + 0x1p52;
    vec_float64 quotient = ((vec_float64)(total | (vec)offset) - offset) / (double)divisor;
    vec_float64 rounded = quotient + offset;
    return ((vec)rounded ^ (vec)offset) + (vec)(rounded - offset > quotient);
}

/* Multiplying by the reciprocal, which the compiler hoists out of the loop, yields the quotient or
 * one less. */
static inline vec divide_uint64(vec total, uint32_t divisor)
{
    uint64_t reciprocal = UINT64_MAX / divisor;
    vec result = total;
    VEC_UNROLLED
    for (unsigned lane = 0; lane < VEC_BYTES / sizeof(uint64_t); lane++) {
        uint64_t quotient = (uint64_t)((__uint128_t)total[lane] * reciprocal >> 64);
        result[lane] = quotient + (total[lane] - quotient * divisor >= divisor);
    }
    return result;
}

#define DIVIDE_SIGNED(bits)                                                       \
    static inline vec divide_int##bits(vec total, uint32_t divisor)               \
    {                                                                             \
        vec negative = -(total >> 63);                                            \
        vec quotient = divide_uint##bits((total ^ negative) - negative, divisor); \
        return (quotient ^ negative) - negative;                                  \
    }

DIVIDE_SIGNED(32)
DIVIDE_SIGNED(64)

#endif
