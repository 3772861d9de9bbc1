/* Unaligned element types for loops that the compiler vectorizes. */
#ifndef SHOAL_SIMD_ELEMENTS_H
#define SHOAL_SIMD_ELEMENTS_H

#include <stdint.h>

#define SHOAL_UNALIGNED __attribute__((aligned(1)))

/* Named after the shoal_dtype constants, so that one macro argument can form both names. */
typedef float element_FLOAT32 SHOAL_UNALIGNED;
typedef double element_FLOAT64 SHOAL_UNALIGNED;
typedef float _Complex element_COMPLEX64 SHOAL_UNALIGNED;
typedef double _Complex element_COMPLEX128 SHOAL_UNALIGNED;
typedef int32_t element_INT32 SHOAL_UNALIGNED;
typedef int64_t element_INT64 SHOAL_UNALIGNED;
typedef uint16_t element_UINT16 SHOAL_UNALIGNED;
typedef uint32_t element_UINT32 SHOAL_UNALIGNED;
typedef uint64_t element_UINT64 SHOAL_UNALIGNED;
typedef uint8_t element_UINT8;
typedef uint8_t element_BOOL; /* Received data may use any nonzero byte for true. */

/* A loop with no dependencies between iterations, even if an output aliases an input. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `index` is a declarator. */
#define SHOAL_SIMD_FOR(index, count) \
    _Pragma("omp simd") for (size_t index = 0; index < (count); index++)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
