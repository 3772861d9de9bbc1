/* Conversions between a type and its accumulator type, and the SIMD copy. Built once per
 * instruction set. */
#include "simd/loops.h"
#include "simd/vector.h"

/* Defines a scalar loop that the compiler vectorizes. `convert` is a function or a cast. */
#define CONVERT(name, from_type, to_type, convert)                              \
    static void name(void *restrict out, const void *restrict in, size_t count) \
    {                                                                           \
        for (size_t i = 0; i < count; i++) {                                    \
            from_type from;                                                     \
            memcpy(&from, (const char *)in + i * sizeof from, sizeof from);     \
            to_type to = convert(from);                                         \
            memcpy((char *)out + i * sizeof to, &to, sizeof to);                \
        }                                                                       \
    }

#define CONVERT_INTEGERS(bits)                                      \
    CONVERT(widen_int##bits, int##bits##_t, int64_t, (int64_t))     \
    CONVERT(widen_uint##bits, uint##bits##_t, uint64_t, (uint64_t)) \
    CONVERT(narrow_to_##bits, uint64_t, uint##bits##_t, (uint##bits##_t))

CONVERT_INTEGERS(8)
CONVERT_INTEGERS(16)
CONVERT_INTEGERS(32)
CONVERT(widen_bfloat16, uint16_t, float, shoal_bfloat16_to_float)
CONVERT(narrow_bfloat16, float, uint16_t, shoal_bfloat16_from_float)
CONVERT(widen_float16_tail, uint16_t, float, shoal_float16_to_float)
CONVERT(narrow_float16_tail, float, uint16_t, shoal_float16_from_float)

constexpr size_t FLOAT16_LANES = VEC_BYTES / sizeof(uint16_t);

static void widen_float16(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= FLOAT16_LANES; count -= FLOAT16_LANES, from += VEC_BYTES, to += 2 * VEC_BYTES) {
        vec_store(to, vec_load_float16(from));
        vec_store(to + VEC_BYTES, vec_load_float16(from + VEC_BYTES / 2));
    }
    widen_float16_tail(to, from, count);
}

static void narrow_float16(void *out, const void *in, size_t count)
{
    char *to = out;
    const char *from = in;
    for (; count >= FLOAT16_LANES; count -= FLOAT16_LANES, from += 2 * VEC_BYTES, to += VEC_BYTES) {
        vec floats[] = {vec_load(from), vec_load(from + VEC_BYTES)};
        vec_store(to, vec_narrow_float16(floats));
    }
    narrow_float16_tail(to, from, count);
}

static void copy_vectors(void *out, const void *in, size_t size_bytes)
{
    constexpr size_t BLOCK_BYTES = (size_t)4 * VEC_BYTES;
    char *to = out;
    const char *from = in;
    /* Aligns `out`, since a store that straddles two cache lines costs more than such a load. */
    size_t done = shoal_min(-(uintptr_t)out % VEC_BYTES, size_bytes);
    memcpy(to, from, done);
    for (; size_bytes - done >= BLOCK_BYTES; done += BLOCK_BYTES) {
        VEC_UNROLLED
        for (size_t i = 0; i < BLOCK_BYTES; i += VEC_BYTES) {
            vec_store(to + done + i, vec_load(from + done + i));
        }
    }
    memcpy(to + done, from + done, size_bytes - done);
}

const shoal_convert_loops SHOAL_ISA_NAME(shoal_convert_loops) = {
    .copy = copy_vectors,
    .dtypes = {
        [SHOAL_FLOAT16] = {widen_float16, narrow_float16},
        [SHOAL_BFLOAT16] = {widen_bfloat16, narrow_bfloat16},
        [SHOAL_INT8] = {widen_int8, narrow_to_8},
        [SHOAL_INT16] = {widen_int16, narrow_to_16},
        [SHOAL_INT32] = {widen_int32, narrow_to_32},
        [SHOAL_UINT8] = {widen_uint8, narrow_to_8},
        [SHOAL_UINT16] = {widen_uint16, narrow_to_16},
        [SHOAL_UINT32] = {widen_uint32, narrow_to_32},
    }};
