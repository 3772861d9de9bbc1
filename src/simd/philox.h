/* Philox4x32-10, the counter-based random number generator that TensorFlow uses. */
#ifndef SHOAL_SIMD_PHILOX_H
#define SHOAL_SIMD_PHILOX_H

#include <stddef.h>
#include <stdint.h>

#include "simd/isa.h"

constexpr size_t SHOAL_PHILOX_BLOCK_WORDS = 4;

typedef struct shoal_philox {
    uint64_t key;
    uint64_t counter[2]; /* 128 bits, low half first. */
} shoal_philox;

static inline shoal_philox shoal_philox_skip(shoal_philox stream, uint64_t blocks)
{
    stream.counter[0] += blocks;
    stream.counter[1] += stream.counter[0] < blocks;
    return stream;
}

typedef struct shoal_philox_loops {
    /* Writes `count` blocks to `words`, advancing the counter by `step` for each block. */
    void (*generate)(uint32_t *words, shoal_philox stream, uint64_t step, size_t count);
} shoal_philox_loops;

SHOAL_ISA_DECLARE(shoal_philox_loops, shoal_philox_loops);

#endif
