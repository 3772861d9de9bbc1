#include "server/tables/initializer.h"

#include <math.h>

#include <shoal/embedding_table.h>

#include "base/macros.h"
#include "simd/elements.h"
#include "simd/philox.h"

/* The elements that are generated at once, from one random word each. */
constexpr size_t GROUP_LENGTH = 64;

static void set_element(void *elements, shoal_dtype dtype, size_t index, double value)
{
    if (dtype == SHOAL_FLOAT32) {
        ((element_FLOAT32 *)elements)[index] = (float)value;
    } else {
        ((element_FLOAT64 *)elements)[index] = value;
    }
}

void shoal_fill_elements(void *elements, shoal_dtype dtype, size_t count, double value)
{
    for (size_t i = 0; i < count; i++) {
        set_element(elements, dtype, i, value);
    }
}

/* Returns a value in (0, 1). */
static double to_uniform(uint32_t word)
{
    return (word + 0.5) * 0x1p-32;
}

/* Converts two words to two samples of the standard distribution of `initializer`. */
static void sample_pair(int32_t initializer, const uint32_t words[2], double samples[2])
{
    samples[0] = to_uniform(words[0]);
    samples[1] = to_uniform(words[1]);
    if (initializer == SHOAL_INITIALIZER_NORMAL) { /* The Box-Muller transform. */
        double radius = sqrt(-2 * log(samples[0]));
        double angle = 2 * M_PI * samples[1];
        samples[0] = radius * cos(angle);
        samples[1] = radius * sin(angle);
    }
}

void shoal_initialize_row(const Shoal__TableSpec *spec, int64_t key, void *row)
{
    shoal_dtype dtype = (shoal_dtype)spec->dtype;
    if (spec->initializer == SHOAL_INITIALIZER_CONSTANT) {
        shoal_fill_elements(row, dtype, spec->dimension, spec->offset);
        return;
    }
    for (size_t start = 0; start < spec->dimension; start += GROUP_LENGTH) {
        size_t length = shoal_min(GROUP_LENGTH, spec->dimension - start);
        const shoal_philox stream = {spec->seed, {start / SHOAL_PHILOX_BLOCK_WORDS, (uint64_t)key}};
        uint32_t words[GROUP_LENGTH];
        double samples[2] = {};
        SHOAL_ISA_SELECT(shoal_philox_loops)
            ->generate(words, stream, 1, shoal_divide_up(length, SHOAL_PHILOX_BLOCK_WORDS));
        for (size_t i = 0; i < length; i++) {
            if (i % 2 == 0) {
                sample_pair(spec->initializer, words + i, samples);
            }
            set_element(row, dtype, start + i, spec->offset + spec->scale * samples[i % 2]);
        }
    }
}
