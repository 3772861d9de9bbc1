/* Flushes subnormal floats to zero on the calling thread. On many CPUs, arithmetic on subnormals is
 * about a hundred times slower. */
#ifndef SHOAL_SIMD_SUBNORMALS_H
#define SHOAL_SIMD_SUBNORMALS_H

#include <stdint.h>

#ifdef __x86_64__

#include <xmmintrin.h>

typedef uint32_t shoal_float_mode;
constexpr shoal_float_mode SHOAL_FLOAT_MODE_FLUSH =
    0x8040U; /* MXCSR's "flush to zero" and "denormals are zero". */

static inline shoal_float_mode shoal_float_mode_get(void)
{
    return _mm_getcsr();
}

static inline void shoal_float_mode_set(shoal_float_mode mode)
{
    _mm_setcsr(mode);
}

#else

typedef uint64_t shoal_float_mode;
constexpr shoal_float_mode SHOAL_FLOAT_MODE_FLUSH = UINT64_C(1) << 24; /* FPCR's "flush to zero". */

static inline shoal_float_mode shoal_float_mode_get(void)
{
    shoal_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void shoal_float_mode_set(shoal_float_mode mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#endif

/* Enables flushing, and returns the previous mode for shoal_float_mode_set to restore. */
static inline shoal_float_mode shoal_subnormals_flush(void)
{
    shoal_float_mode mode = shoal_float_mode_get();
    shoal_float_mode_set(mode | SHOAL_FLOAT_MODE_FLUSH);
    return mode;
}

#endif
