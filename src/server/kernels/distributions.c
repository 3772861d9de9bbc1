/* Samples are generated in groups: four samples of up to 32 bits, or two of 64 bits. A group
 * consumes one Philox block, except that a group of truncated normals has a reserved range of
 * blocks. The stream position of every group is therefore known, and groups can be generated in
 * parallel.
 *
 * Logarithms and sines come from libm, as TensorFlow's do. Vectorized versions would round
 * differently. */
#include "server/kernels/distributions.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/parallel.h"
#include "simd/cast.h"
#include "simd/half.h"

constexpr size_t BLOCK_WORDS = SHOAL_PHILOX_BLOCK_WORDS;
constexpr size_t BATCH_GROUPS = 256;
constexpr int TRUNCATION_BOUND = 2;
constexpr double UNIFORM_MIN = 1e-7; /* Keeps the logarithm finite in the Box-Muller transform. */

/* The Philox output for a batch of groups, which is converted to samples in place. */
typedef union batch {
    uint32_t words[BATCH_GROUPS * BLOCK_WORDS];
    float floats[BATCH_GROUPS * BLOCK_WORDS];
    uint64_t longs[BATCH_GROUPS * BLOCK_WORDS / 2];
    double doubles[BATCH_GROUPS * BLOCK_WORDS / 2];
} batch;

/* Returns a float in [0, 1): uses the low `bits` bits of `word` as the mantissa of a float in [1,
 * 2), and subtracts 1. */
static inline float to_unit_float(uint32_t word, unsigned bits)
{
    return shoal_float_from_bits(shoal_float_to_bits(1) | word << (32 - bits) >> 9) - 1;
}

static inline double to_unit_double(const uint32_t words[2])
{
    return (double)(int64_t)((uint64_t)(words[0] & 0xfffff) << 32 | words[1]) * 0x1p-52;
}

/* The Box-Muller transform. */
static void make_normal_floats(const uint32_t words[2], float out[2])
{
    float uniform = to_unit_float(words[0], 23);
    float radius = sqrtf(-2 * logf(uniform < (float)UNIFORM_MIN ? (float)UNIFORM_MIN : uniform));
    float sine;
    float cosine;
    sincosf((float)(2 * M_PI * to_unit_float(words[1], 23)), &sine, &cosine);
    out[0] = sine * radius;
    out[1] = cosine * radius;
}

static void make_normal_doubles(const uint32_t words[4], double out[2])
{
    double radius = sqrt(-2 * log(fmax(to_unit_double(words), UNIFORM_MIN)));
    double sine;
    double cosine;
    sincos(2 * M_PI * to_unit_double(words + 2), &sine, &cosine);
    out[0] = sine * radius;
    out[1] = cosine * radius;
}

/* Converts the block `words` to normal samples, and stores those within TRUNCATION_BOUND from index
 * `next` up to at most `end`. Returns the index after the last accepted sample. */
static size_t accept_normals(batch *self, size_t next, size_t end,
                             const uint32_t words[BLOCK_WORDS], bool is_double)
{
    for (size_t pair = 0; pair < (is_double ? 1 : 2) && next < end; pair++) {
        double doubles[2];
        float floats[2];
        if (is_double) {
            make_normal_doubles(words, doubles);
        } else {
            make_normal_floats(words + 2 * pair, floats);
        }
        for (size_t i = 0; i < 2 && next < end; i++) {
            if (is_double) {
                self->doubles[next] = doubles[i];
            } else {
                self->floats[next] = floats[i];
            }
            next += fabs(is_double ? doubles[i] : floats[i]) < TRUNCATION_BOUND;
        }
    }
    return next;
}

/* Fills `group` by rejection sampling. On entry the group holds the first block of `stream`. */
static void fill_truncated_group(batch *self, size_t group, shoal_philox stream, bool is_double)
{
    uint32_t words[BLOCK_WORDS];
    memcpy(words, self->words + group * BLOCK_WORDS, sizeof words);
    size_t size = is_double ? 2 : 4;
    size_t end = (group + 1) * size;
    for (size_t next = end - size;
         (next = accept_normals(self, next, end, words, is_double)) < end;) {
        stream = shoal_philox_skip(stream, 1);
        SHOAL_ISA_SELECT(shoal_philox_loops)->generate(words, stream, 1, 1);
    }
}

static void make_uniform(batch *self, size_t group_count, shoal_dtype dtype)
{
    if (dtype == SHOAL_FLOAT64) {
        for (size_t i = 0; i < group_count * 2; i++) {
            self->doubles[i] = to_unit_double(self->words + 2 * i);
        }
        return;
    }
    unsigned fraction_bits = dtype == SHOAL_FLOAT32 ? 23 : dtype == SHOAL_FLOAT16 ? 10 : 7;
    for (size_t i = 0; i < group_count * BLOCK_WORDS; i++) {
        self->words[i] = shoal_float_to_bits(to_unit_float(self->words[i], fraction_bits));
    }
}

static void make_normal(batch *self, size_t group_count, bool is_double)
{
    for (size_t group = 0; group < group_count; group++) {
        uint32_t words[BLOCK_WORDS];
        memcpy(words, self->words + group * BLOCK_WORDS, sizeof words);
        if (is_double) {
            make_normal_doubles(words, self->doubles + group * 2);
        } else {
            make_normal_floats(words, self->floats + group * 4);
            make_normal_floats(words + 2, self->floats + group * 4 + 2);
        }
    }
}

static void make_integers(batch *self, size_t group_count, const shoal_sampler *sampler,
                          bool is_long)
{
    for (size_t i = 0; i < group_count * 2 && is_long; i++) {
        self->longs[i] = sampler->minimum + self->longs[i] % sampler->range;
    }
    for (size_t i = 0; i < group_count * 4 && !is_long; i++) {
        self->words[i] = (uint32_t)sampler->minimum + self->words[i] % (uint32_t)sampler->range;
    }
}

static size_t get_group_size(shoal_dtype dtype)
{
    return shoal_dtype_size(dtype) == 8 ? 2 : 4;
}

static void make_batch(batch *self, const shoal_sampler *sampler, size_t first, size_t group_count)
{
    size_t size = get_group_size(sampler->out->dtype);
    bool is_truncated = sampler->distribution == SHOAL_TRUNCATED_NORMAL;
    uint64_t step = is_truncated ? size * SHOAL_RESERVED_WORDS / BLOCK_WORDS : 1;
    shoal_philox stream = shoal_philox_skip(sampler->stream, first * step);
    SHOAL_ISA_SELECT(shoal_philox_loops)->generate(self->words, stream, step, group_count);
    switch (sampler->distribution) {
    case SHOAL_UNIFORM:
        make_uniform(self, group_count, sampler->out->dtype);
        break;
    case SHOAL_NORMAL:
        make_normal(self, group_count, size == 2);
        break;
    case SHOAL_TRUNCATED_NORMAL:
        for (size_t group = 0; group < group_count; group++) {
            fill_truncated_group(self, group, shoal_philox_skip(stream, group * step), size == 2);
        }
        break;
    case SHOAL_UNIFORM_INTEGER:
        make_integers(self, group_count, sampler, size == 2);
        break;
    case SHOAL_RANDOM_BITS:
        break;
    }
}

static void fill_groups(void *context, size_t begin, size_t end)
{
    const shoal_sampler *sampler = context;
    shoal_dtype dtype = sampler->out->dtype;
    size_t element_bytes = shoal_dtype_size(dtype);
    size_t size = get_group_size(dtype);
    alignas(SHOAL_CACHE_LINE_BYTES) batch samples;
    for (size_t group = begin; group < end; group += BATCH_GROUPS) {
        size_t group_count = shoal_min(BATCH_GROUPS, end - group);
        make_batch(&samples, sampler, group, group_count);
        shoal_cast((char *)sampler->out->data + group * size * element_bytes, dtype, &samples,
                   element_bytes == 2 ? SHOAL_FLOAT32 : dtype,
                   shoal_min(group_count * size, sampler->out->count - group * size));
    }
}

void shoal_sampler_fill(const shoal_sampler *sampler)
{
    bool is_normal =
        sampler->distribution == SHOAL_NORMAL || sampler->distribution == SHOAL_TRUNCATED_NORMAL;
    shoal_parallel_for(shoal_divide_up(sampler->out->count, get_group_size(sampler->out->dtype)),
                       shoal_tensor_bytes(sampler->out) * (is_normal ? 64 : 8), fill_groups,
                       (void *)sampler);
}
