/* The dispatch tables of reduce.h and copy.h, one of each per instruction set. Undefined
 * combinations are nullptr. */
#ifndef SHOAL_SIMD_LOOPS_H
#define SHOAL_SIMD_LOOPS_H

#include "simd/isa.h"
#include "simd/reduce.h"

#define SHOAL_DTYPE_END (SHOAL_UINT64 + 1)

typedef struct shoal_reduce_loops {
    shoal_reduce_kernel *kernels[SHOAL_DTYPE_END][SHOAL_CUSTOM];
} shoal_reduce_loops;

typedef void shoal_convert_loop(void *out, const void *in, size_t count);

typedef struct shoal_convert_loops {
    struct {
        shoal_convert_loop *widen;
        shoal_convert_loop *narrow;
    } dtypes[SHOAL_DTYPE_END];
    shoal_convert_loop *copy;
} shoal_convert_loops;

SHOAL_ISA_DECLARE(shoal_reduce_loops, shoal_reduce_loops);
SHOAL_ISA_DECLARE(shoal_convert_loops, shoal_convert_loops);

#endif
