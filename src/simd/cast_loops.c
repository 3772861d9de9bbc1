/* Conversions between compute types, and fills. Built once per instruction set. */
#include <string.h>

#include "simd/cast.h"
#include "simd/elements.h"

/* X(from, to, the result in terms of x) */
#define FROM_ANY(X, from) X(from, FLOAT32, x) X(from, FLOAT64, x) X(from, BOOL, x != 0)
#define FROM_INTEGER(X, from) \
    FROM_ANY(X, from) X(from, INT32, x) X(from, INT64, x) X(from, UINT64, x)
#define TO_INT64(x) ((x) >= -0x1p63F && (x) < 0x1p63F ? (int64_t)(x) : INT64_MIN)
#define FROM_FLOAT(X, from)                                               \
    FROM_ANY(X, from)                                                     \
    X(from, INT32, x >= -0x1p31F && x < 0x1p31F ? (int32_t)x : INT32_MIN) \
    X(from, INT64, TO_INT64(x))                                           \
    X(from, UINT64, x >= 0 && x < 0x1p64F ? (uint64_t)x : (uint64_t)TO_INT64(x))

#define CASTS(X)             \
    FROM_FLOAT(X, FLOAT32)   \
    FROM_FLOAT(X, FLOAT64)   \
    FROM_INTEGER(X, INT32)   \
    FROM_INTEGER(X, INT64)   \
    FROM_INTEGER(X, UINT64)  \
    X(BOOL, FLOAT32, x != 0) \
    X(BOOL, FLOAT64, x != 0) \
    X(BOOL, INT32, x != 0)   \
    X(BOOL, INT64, x != 0)   \
    X(BOOL, UINT64, x != 0)

#define DEFINE_CAST(from, to, result)                                   \
    static void from##_to_##to(void *out, const void *in, size_t count) \
    {                                                                   \
        SHOAL_SIMD_FOR (i, count) {                                     \
            element_##from x = ((const element_##from *)in)[i];         \
            ((element_##to *)out)[i] = (element_##to)(result);          \
        }                                                               \
    }
CASTS(DEFINE_CAST)

#define DEFINE_FILL(type)                                                 \
    static void fill_##type(void *out, const void *element, size_t count) \
    {                                                                     \
        element_##type value = *(const element_##type *)element;          \
        SHOAL_SIMD_FOR (i, count) {                                       \
            ((element_##type *)out)[i] = value;                           \
        }                                                                 \
    }
DEFINE_FILL(UINT8)
DEFINE_FILL(UINT16)
DEFINE_FILL(UINT32)
DEFINE_FILL(UINT64)
DEFINE_FILL(COMPLEX128)

#define LIST_CAST(from, to, result) [SHOAL_##from][SHOAL_##to] = from##_to_##to,

const shoal_cast_loops SHOAL_ISA_NAME(shoal_cast_loops) = {
    .casts = {CASTS(LIST_CAST)},
    .fills = {[1] = fill_UINT8,
              [2] = fill_UINT16,
              [4] = fill_UINT32,
              [8] = fill_UINT64,
              [16] = fill_COMPLEX128},
};
