/* A scalar reference implementation of the reduction kernels. */
#ifndef SHOAL_TESTS_SIMD_REFERENCE_REDUCE_H
#define SHOAL_TESTS_SIMD_REFERENCE_REDUCE_H

#include "simd/reduce.h"

/* Whether shoal/types.h defines `op` for `dtype`. */
bool is_reduction_defined(shoal_dtype dtype, shoal_op op);

/* Ignores `args->second_output`. */
void reference_reduce(const shoal_reduce_args *args, shoal_dtype dtype, shoal_op op);

/* Returns the type of the real and imaginary parts of a complex `dtype`, and otherwise `dtype`. */
shoal_dtype get_component_dtype(shoal_dtype dtype);

bool is_float(shoal_dtype dtype);
void store_float(void *out, shoal_dtype dtype, double value);

#endif
