/* The Philox generator. Built once per instruction set. The constants are from Salmon et al.,
 * "Parallel random numbers: as easy as 1, 2, 3".
 *
 * Each 64-bit lane computes one block. It holds a word in its low half; the high half is
 * ignored. */
#include "simd/philox.h"
#include "simd/vector.h"

constexpr size_t LANES = VEC_BYTES / sizeof(uint64_t);

/* A 32x32 to 64-bit multiply in each lane. Compilers do not generate the single instruction for
 * it. */
static inline vec multiply_words(vec words, uint32_t factor)
{
#if VEC_BYTES == 64
    return (vec)_mm512_mul_epu32((__m512i)words, _mm512_set1_epi64(factor));
#elif VEC_BYTES == 32
    return (vec)_mm256_mul_epu32((__m256i)words, _mm256_set1_epi64x(factor));
#else
    return (vec){(words[0] & UINT32_MAX) * factor, (words[1] & UINT32_MAX) * factor};
#endif
}

static void generate_blocks(uint32_t *words, shoal_philox stream, uint64_t step, size_t count)
{
    vec low = {};
    for (size_t lane = 0; lane < LANES; lane++) {
        low[lane] = stream.counter[0] + lane * step;
    }
    for (size_t block = 0; block < count; block += LANES, low += LANES * step) {
        vec high = stream.counter[1] - (vec)(low < stream.counter[0]); /* True is -1. */
        vec a = low, b = low >> 32, c = high, d = high >> 32;
#pragma GCC unroll 10
        for (uint64_t round = 0; round < 10; round++) {
            vec first = multiply_words(a, 0xD2511F53U);
            vec second = multiply_words(c, 0xCD9E8D57U);
            a = second >> 32 ^ (b ^ (stream.key + round * 0x9E3779B9U));
            b = second;
            c = first >> 32 ^ (d ^ ((stream.key >> 32) + round * 0xBB67AE85U));
            d = first;
        }
        vec low_words = (a & UINT32_MAX) | b << 32;
        vec high_words = (c & UINT32_MAX) | d << 32;
#pragma GCC unroll 8
        for (size_t lane = 0; lane < LANES; lane++) {
            if (block + lane < count) {
                uint64_t result[] = {low_words[lane], high_words[lane]};
                memcpy(words + (block + lane) * SHOAL_PHILOX_BLOCK_WORDS, result, sizeof result);
            }
        }
    }
}

const shoal_philox_loops SHOAL_ISA_NAME(shoal_philox_loops) = {generate_blocks};
