/* SIMD kernels for element-wise reductions. Pointers may be unaligned. */
#ifndef SHOAL_SIMD_REDUCE_H
#define SHOAL_SIMD_REDUCE_H

#include <shoal/types.h>

/* A kernel computes out[i] = (inputs[0][i] op inputs[1][i] op ...) / divisor, left to right, in one
 * pass. Results are bit-identical on all instruction sets: a NaN result is always the positive
 * quiet NaN, and -0 is less than +0. Any nonzero bool input is true, and a bool result is 0 or
 * 1. */
typedef struct shoal_reduce_args {
    void *out;           /* May alias any input. */
    void *second_output; /* Also receives the result, unless nullptr. */
    const void *const *inputs;
    uint32_t input_count; /* At least 1. */
    uint32_t divisor;     /* Used only by SHOAL_AVG, which requires at least 1. */
    size_t count;
} shoal_reduce_args;

typedef void shoal_reduce_kernel(const shoal_reduce_args *args);

/* Returns the kernel for the current instruction set, or nullptr if `op` is undefined for
 * `dtype`. */
shoal_reduce_kernel *shoal_find_reduce_kernel(shoal_dtype dtype, shoal_op op);

/* Returns the type of partial results: float32 for sums, averages and products of 16-bit floats, a
 * 64-bit integer for integer averages, and otherwise `dtype`. */
shoal_dtype shoal_get_accumulator_dtype(shoal_dtype dtype, shoal_op op);

/* Convert `count` elements from `dtype` to its wider accumulator type, and back. `out` and `in`
 * must not overlap. */
void shoal_widen_elements(void *out, const void *in, size_t count, shoal_dtype dtype);
void shoal_narrow_elements(void *out, const void *in, size_t count, shoal_dtype dtype);

#endif
