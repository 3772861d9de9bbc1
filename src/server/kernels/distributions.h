/* Converts Philox output to random numbers that are bit-identical to TensorFlow's. */
#ifndef SHOAL_SERVER_KERNELS_DISTRIBUTIONS_H
#define SHOAL_SERVER_KERNELS_DISTRIBUTIONS_H

#include "base/tensor.h"
#include "simd/philox.h"

/* TensorFlow reserves this many 32-bit words of the stream for each sample, to allow for rejection
 * sampling. */
constexpr size_t SHOAL_RESERVED_WORDS = 256;

typedef enum shoal_distribution {
    SHOAL_UNIFORM,          /* Floats in [0, 1). */
    SHOAL_NORMAL,           /* Floats with mean 0 and variance 1. */
    SHOAL_TRUNCATED_NORMAL, /* As SHOAL_NORMAL, but resampled until in (-2, 2). */
    SHOAL_UNIFORM_INTEGER,  /* 32-bit or 64-bit integers in [minimum, minimum + range). */
    SHOAL_RANDOM_BITS,      /* 32-bit or 64-bit integers over the full range. */
} shoal_distribution;

typedef struct shoal_sampler {
    shoal_tensor *out; /* Newly allocated. */
    shoal_distribution distribution;
    shoal_philox stream;
    uint64_t minimum; /* `minimum` and `range` apply only to SHOAL_UNIFORM_INTEGER. */
    uint64_t range;
} shoal_sampler;

/* Fills `sampler->out` with samples. A large tensor is filled by several threads. */
void shoal_sampler_fill(const shoal_sampler *sampler);

#endif
