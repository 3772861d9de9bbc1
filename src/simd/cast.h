/* Conversions between real and bool types, and fills. Pointers may be unaligned. */
#ifndef SHOAL_SIMD_CAST_H
#define SHOAL_SIMD_CAST_H

#include <shoal/types.h>

#include "simd/loops.h"

/* Returns the type in which arithmetic on `dtype` is computed: float32 for 16-bit floats, int64 for
 * integer types without their own loops, and otherwise `dtype`. */
shoal_dtype shoal_get_compute_dtype(shoal_dtype dtype);

/* Converts `count` elements as a C cast does. A float that is out of range for an integer type,
 * which C leaves undefined, becomes INT32_MIN or INT64_MIN truncated to that type. `out` and `in`
 * must not overlap. */
void shoal_cast(void *out, shoal_dtype to, const void *in, shoal_dtype from, size_t count);

/* Writes `count` copies of `element` to `out`. `element_bytes` is 1, 2, 4, 8 or 16. */
void shoal_fill(void *out, const void *element, size_t element_bytes, size_t count);

/* The dispatch table of the functions above. */

typedef struct shoal_cast_loops {
    shoal_convert_loop
        *casts[SHOAL_DTYPE_END][SHOAL_DTYPE_END]; /* Indexed by compute type: [from][to]. */
    shoal_convert_loop *fills[16 + 1];            /* Indexed by element size. */
} shoal_cast_loops;

SHOAL_ISA_DECLARE(shoal_cast_loops, shoal_cast_loops);

#endif
