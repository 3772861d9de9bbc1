#include "simd/isa.h"

#include <assert.h>

static shoal_isa current_isa;

shoal_isa shoal_isa_detect(void)
{
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
        bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        return has_avx512 ? SHOAL_ISA_AVX512 : SHOAL_ISA_AVX2;
    }
#endif
    return SHOAL_ISA_BASELINE;
}

__attribute__((constructor)) static void initialize_current_isa(void)
{
    current_isa = shoal_isa_detect();
}

shoal_isa shoal_isa_get_current(void)
{
    return current_isa;
}

void shoal_isa_override(shoal_isa isa)
{
    assert(isa <= shoal_isa_detect());
    current_isa = isa;
}

const char *shoal_isa_get_name(shoal_isa isa)
{
    static const char *const names[] = {
        [SHOAL_ISA_BASELINE] = "baseline",
        [SHOAL_ISA_AVX2] = "avx2",
        [SHOAL_ISA_AVX512] = "avx512",
    };
    return names[isa];
}
