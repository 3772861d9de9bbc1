#include "pattern.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "simd/reference_reduce.h"

static void add_records(void *inout, const void *in, size_t count, void *context)
{
    assert(context == &pattern_reducer);
    assert(((uintptr_t)inout | (uintptr_t)in) % alignof(max_align_t) == 0);
    for (size_t i = 0; i < count * RECORD_WORDS; i++) {
        ((uint32_t *)inout)[i] += ((const uint32_t *)in)[i];
    }
}

const shoal_reducer pattern_reducer = {add_records, (void *)&pattern_reducer,
                                       sizeof(uint32_t[RECORD_WORDS])};

size_t pattern_get_element_bytes(const case_spec *spec)
{
    return spec->op == SHOAL_CUSTOM ? pattern_reducer.record_bytes : shoal_dtype_size(spec->dtype);
}

/* Sums of these values are exact in float32 but not in a 16-bit float, so a result shows whether it
 * was rounded only once. */
static double generate_float(const case_spec *spec, unsigned short state[3])
{
    static const double factors[] = {1, -1, 2, -0.5, 1.5};
    if (spec->is_inexact) {
        return erand48(state) - 0.5;
    }
    if (spec->op == SHOAL_PRODUCT) {
        return factors[(size_t)nrand48(state) % SHOAL_COUNT_OF(factors)];
    }
    return (double)(nrand48(state) % 4001 - 2000);
}

void pattern_generate(pattern *out, const case_spec *spec, uint32_t member)
{
    unsigned short state[3] = {(unsigned short)spec->seed, (unsigned short)member,
                               (unsigned short)(member * 40503U + spec->seed)};
    shoal_dtype component =
        spec->op == SHOAL_CUSTOM ? SHOAL_UINT32 : get_component_dtype(spec->dtype);
    size_t component_bytes = shoal_dtype_size(component);
    out->element_bytes = pattern_get_element_bytes(spec);
    for (size_t offset = 0; offset < PATTERN_COUNT * out->element_bytes;
         offset += component_bytes) {
        if (is_float(component)) {
            store_float(out->bytes + offset, component, generate_float(spec, state));
        } else {
            uint64_t bits = (uint64_t)jrand48(state) << 32 ^ (uint64_t)nrand48(state) >> 3;
            bits = component == SHOAL_BOOL ? bits & 1 : bits;
            memcpy(out->bytes + offset, &bits, component_bytes);
        }
    }
}

void pattern_reduce(pattern *out, const case_spec *spec, const uint32_t *members,
                    uint32_t member_count)
{
    pattern *patterns = malloc(member_count * sizeof *patterns);
    assert(patterns != nullptr);
    const void *inputs[CASE_MEMBERS_MAX];
    for (uint32_t i = 0; i < member_count; i++) {
        pattern_generate(&patterns[i], spec, members[i]);
        inputs[i] = patterns[i].bytes;
    }
    bool is_custom = spec->op == SHOAL_CUSTOM;
    shoal_reduce_args arguments = {.out = out->bytes,
                                   .inputs = inputs,
                                   .input_count = member_count,
                                   .divisor = member_count,
                                   .count =
                                       is_custom ? PATTERN_COUNT * RECORD_WORDS : PATTERN_COUNT};
    reference_reduce(&arguments, is_custom ? SHOAL_UINT32 : spec->dtype,
                     is_custom ? SHOAL_SUM : spec->op);
    out->element_bytes = pattern_get_element_bytes(spec);
    free(patterns);
}

void pattern_write(const pattern *source, size_t first, size_t count, uint8_t *out)
{
    size_t element_bytes = source->element_bytes;
    for (size_t written_count = 0; written_count < count;) {
        size_t phase = (first + written_count) % PATTERN_COUNT;
        size_t run_count = shoal_min(PATTERN_COUNT - phase, count - written_count);
        memcpy(out + written_count * element_bytes, source->bytes + phase * element_bytes,
               run_count * element_bytes);
        written_count += run_count;
    }
}

bool pattern_matches(const pattern *source, size_t first, size_t count, const uint8_t *actual)
{
    /* Checks the first period, then that each later element equals the one a period earlier. */
    pattern rotated;
    size_t head = shoal_min(count, PATTERN_COUNT);
    size_t head_bytes = head * source->element_bytes;
    pattern_write(source, first, head, rotated.bytes);
    return memcmp(actual, rotated.bytes, head_bytes) == 0 &&
           memcmp(actual + head_bytes, actual, (count - head) * source->element_bytes) == 0;
}
