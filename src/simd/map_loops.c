/* The loops of element-wise arithmetic. Built once per instruction set.
 *
 * Each list calls X(op, operand type, result type, the result in terms of a and b). */
#include <tgmath.h>

#include "simd/elementary.h"
#include "simd/elements.h"
#include "simd/map.h"

#define GENERIC_EXP(x) _Generic(x, float: shoal_exp_float, double: exp)(x)
#define GENERIC_LOG(x) _Generic(x, float: shoal_log_float, double: log)(x)
#define GENERIC_TANH(x) _Generic(x, float: shoal_tanh_float, double: tanh)(x)

/* Whether the truncated quotient with this `remainder` is greater than the exact quotient. */
#define ROUNDED_UP(remainder, divisor) ((remainder) != 0 && ((remainder) > 0) != ((divisor) > 0))
#define FLOORED(remainder, divisor) \
    (ROUNDED_UP(remainder, divisor) ? (remainder) + (divisor) : (remainder))

/* Dividing the minimum signed integer by -1 would trap. */
#define IS_MINUS_ONE(value) ((value) < 1 && (value) != 0 && (value) + 1 == 0)
#define QUOTIENT(a, b) ((b) == 0 ? 0 : IS_MINUS_ONE(b) ? -(uint64_t)(a) : (uint64_t)((a) / (b)))
#define REMAINDER(a, b) ((b) == 0 || IS_MINUS_ONE(b) ? 0 : (a) % (b))

static uint64_t raise_to_power(uint64_t base, uint64_t exponent)
{
    uint64_t power = 1;
    for (; exponent != 0; exponent >>= 1, base *= base) {
        power *= exponent & 1 ? base : 1;
    }
    return power;
}

/* clang-format off */
#define FIELD_OPS(X, T)             \
    X(ADD, T, T, a + b)             \
    X(SUBTRACT, T, T, a - b)        \
    X(MULTIPLY, T, T, a * b)        \
    X(DIVIDE, T, T, a / b)          \
    X(NEGATE, T, T, -a)

#define ORDER_OPS(X, T)                 \
    X(RELU, T, T, a <= 0 ? 0 : a)       \
    X(EQUAL, T, BOOL, a == b)           \
    X(NOT_EQUAL, T, BOOL, a != b)       \
    X(LESS, T, BOOL, a < b)             \
    X(LESS_EQUAL, T, BOOL, a <= b)      \
    X(GREATER, T, BOOL, a > b)          \
    X(GREATER_EQUAL, T, BOOL, a >= b)

#define FLOAT_OPS(X, T)                                                     \
    FIELD_OPS(X, T)                                                         \
    ORDER_OPS(X, T)                                                         \
    X(REMAINDER, T, T, fmod(a, b))                                          \
    X(FLOOR_REMAINDER, T, T, FLOORED(fmod(a, b), b))                        \
    X(DIVIDE_OR_ZERO, T, T, b == 0 ? 0 : a / b)                             \
    X(MULTIPLY_OR_ZERO, T, T, b == 0 ? 0 : a * b)                           \
    X(POWER, T, T, pow(a, b))                                               \
    X(SQUARED_DIFFERENCE, T, T, (a - b) * (a - b))                          \
    X(MINIMUM, T, T, b < a || isnan(b) ? b : a)                             \
    X(MAXIMUM, T, T, b > a || isnan(b) ? b : a)                             \
    X(ABSOLUTE, T, T, fabs(a))                                              \
    X(SIGN, T, T, a > 0 ? 1 : a < 0 ? -1 : a)                               \
    X(SQUARE, T, T, a * a)                                                  \
    X(SQRT, T, T, sqrt(a))                                                  \
    X(HALF_POWER, T, T, a == -INFINITY ? INFINITY : fabs(sqrt(a)))          \
    X(RSQRT, T, T, 1 / sqrt(a))                                             \
    X(RECIPROCAL, T, T, 1 / a)                                              \
    X(FLOOR, T, T, floor(a))                                                \
    X(CEIL, T, T, ceil(a))                                                  \
    X(ROUND, T, T, rint(a))                                                 \
    X(EXP, T, T, GENERIC_EXP(a))                                                 \
    X(EXPM1, T, T, expm1(a))                                                \
    X(LOG, T, T, GENERIC_LOG(a))                                                 \
    X(LOG1P, T, T, log1p(a))                                                \
    X(SIN, T, T, sin(a))                                                    \
    X(COS, T, T, cos(a))                                                    \
    X(TANH, T, T, GENERIC_TANH(a))                                               \
    X(SIGMOID, T, T, 1 / (1 + GENERIC_EXP(-a)))                                  \
    X(IS_NAN, T, BOOL, isnan(a) != 0)                                       \
    X(IS_INFINITE, T, BOOL, fabs(a) == INFINITY)                            \
    X(IS_FINITE, T, BOOL, fabs(a) < INFINITY)

/* Arithmetic is unsigned, so that it wraps. */
#define INTEGER_OPS(X, T)                                                   \
    ORDER_OPS(X, T)                                                         \
    X(ADD, T, T, (uint64_t)a + b)                                           \
    X(SUBTRACT, T, T, (uint64_t)a - b)                                      \
    X(MULTIPLY, T, T, (uint64_t)a * b)                                      \
    X(DIVIDE, T, T, QUOTIENT(a, b))                                         \
    X(REMAINDER, T, T, REMAINDER(a, b))                                     \
    X(FLOOR_DIVIDE, T, T, QUOTIENT(a, b) - ROUNDED_UP(REMAINDER(a, b), b))  \
    X(FLOOR_REMAINDER, T, T, FLOORED(REMAINDER(a, b), b))                   \
    X(POWER, T, T, raise_to_power(a, b))                                     \
    X(SQUARED_DIFFERENCE, T, T, ((uint64_t)a - b) * ((uint64_t)a - b))      \
    X(MINIMUM, T, T, b < a ? b : a)                                         \
    X(MAXIMUM, T, T, b > a ? b : a)                                         \
    X(AND, T, T, a & b)                                                     \
    X(OR, T, T, a | b)                                                      \
    X(XOR, T, T, a ^ b)                                                     \
    X(NEGATE, T, T, -(uint64_t)a)                                           \
    X(ABSOLUTE, T, T, a > 0 ? (uint64_t)a : -(uint64_t)a)                   \
    X(SIGN, T, T, a > 0 ? 1 : -(a != 0))                                    \
    X(SQUARE, T, T, (uint64_t)a * a)

#define ALL_OPS(X)                                  \
    FLOAT_OPS(X, FLOAT32)                           \
    FLOAT_OPS(X, FLOAT64)                           \
    INTEGER_OPS(X, INT32)                           \
    INTEGER_OPS(X, INT64)                           \
    INTEGER_OPS(X, UINT64)                          \
    FIELD_OPS(X, COMPLEX64)                         \
    FIELD_OPS(X, COMPLEX128)                        \
    X(AND, BOOL, BOOL, (a != 0) & (b != 0))         \
    X(OR, BOOL, BOOL, (a | b) != 0)                 \
    X(NOT, BOOL, BOOL, a == 0)                      \
    X(EQUAL, BOOL, BOOL, (a != 0) == (b != 0))      \
    X(NOT_EQUAL, BOOL, BOOL, (a != 0) != (b != 0))
/* clang-format on */

#define DEFINE_LOOP(op, type, result_type, result)                                        \
    static void op##_##type(void *out, const void *left, const void *right, size_t count) \
    {                                                                                     \
        SHOAL_SIMD_FOR (i, count) {                                                       \
            element_##type a = ((const element_##type *)left)[i];                         \
            [[maybe_unused]] element_##type b = ((const element_##type *)right)[i];       \
            ((element_##result_type *)out)[i] = (element_##result_type)(result);          \
        }                                                                                 \
    }
ALL_OPS(DEFINE_LOOP)

#define DEFINE_ROW_SUMS(type)                                                               \
    static void sum_rows_##type(void *out, const void *in, size_t row_count, size_t length) \
    {                                                                                       \
        const element_##type *row = in;                                                     \
        for (size_t r = 0; r < row_count; r++, row += length) {                             \
            element_##type sum = 0;                                                         \
            _Pragma("omp simd reduction(+ : sum)") for (size_t i = 0; i < length; i++)      \
            {                                                                               \
                sum += row[i];                                                              \
            }                                                                               \
            ((element_##type *)out)[r] = sum;                                               \
        }                                                                                   \
    }
DEFINE_ROW_SUMS(FLOAT32)
DEFINE_ROW_SUMS(FLOAT64)

#define DEFINE_SELECT(type)                                                            \
    static void select_##type(void *out, const void *condition, const void *if_true,   \
                              const void *if_false, size_t count)                      \
    {                                                                                  \
        SHOAL_SIMD_FOR (i, count) {                                                    \
            element_##type a = ((const element_##type *)if_true)[i];                   \
            element_##type b = ((const element_##type *)if_false)[i];                  \
            ((element_##type *)out)[i] = ((const element_BOOL *)condition)[i] ? a : b; \
        }                                                                              \
    }
DEFINE_SELECT(UINT16)
DEFINE_SELECT(UINT32)
DEFINE_SELECT(UINT64)

#define LIST_LOOP(op, type, result_type, result) [SHOAL_##type][SHOAL_MAP_##op] = op##_##type,

const shoal_map_loops SHOAL_ISA_NAME(shoal_map_loops) = {
    .loops = {ALL_OPS(LIST_LOOP)},
    .row_sums = {[SHOAL_FLOAT32] = sum_rows_FLOAT32, [SHOAL_FLOAT64] = sum_rows_FLOAT64},
    .selects = {[2] = select_UINT16, [4] = select_UINT32, [8] = select_UINT64},
};
