/* Run-time selection of the instruction set (ISA).
 *
 * A source listed in shoal_simd_sources() is built once per instruction set. Its loops are static,
 * and it exports them in a dispatch table:
 *
 *     SHOAL_ISA_DECLARE(my_loops, shoal_my_loops);                   in a header
 *     const my_loops SHOAL_ISA_NAME(shoal_my_loops) = {.add = add};  in that source
 *     SHOAL_ISA_SELECT(shoal_my_loops)->add(...);                    in a caller */
#ifndef SHOAL_SIMD_ISA_H
#define SHOAL_SIMD_ISA_H

/* A CPU that supports one of these also supports the earlier ones. */
typedef enum shoal_isa {
    SHOAL_ISA_BASELINE, /* SSE2 on x86-64, NEON on aarch64. */
    SHOAL_ISA_AVX2,     /* With F16C. */
    SHOAL_ISA_AVX512,   /* F, BW, DQ and VL. */
} shoal_isa;

/* Returns the widest instruction set that this CPU supports. */
shoal_isa shoal_isa_detect(void);

/* Returns the instruction set in use: the detected one, unless it was overridden. */
__attribute__((pure)) shoal_isa shoal_isa_get_current(void);

/* For tests and benchmarks. The CPU must support `isa`. Function pointers that were already
 * selected are unaffected. Not thread-safe. */
void shoal_isa_override(shoal_isa isa);

const char *shoal_isa_get_name(shoal_isa isa);

#define SHOAL_ISA_DECLARE(type, name) extern const type name##_baseline, name##_avx2, name##_avx512

#define SHOAL_ISA_NAME(name) SHOAL_ISA_EXPAND(name, SHOAL_ISA)
#define SHOAL_ISA_EXPAND(name, isa) SHOAL_ISA_JOIN(name, isa)
#define SHOAL_ISA_JOIN(name, isa) name##_##isa

#ifdef __x86_64__
#define SHOAL_ISA_SELECT(name)                                    \
    (shoal_isa_get_current() == SHOAL_ISA_AVX512 ? &name##_avx512 \
     : shoal_isa_get_current() == SHOAL_ISA_AVX2 ? &name##_avx2   \
                                                 : &name##_baseline)
#else
#define SHOAL_ISA_SELECT(name) (&name##_baseline)
#endif

#endif
