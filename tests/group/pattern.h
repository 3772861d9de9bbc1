/* Test data: a short random sequence of elements, repeated. A reduction of such inputs has the same
 * period, so even a large result is checked at the speed of memcmp. */
#ifndef SHOAL_TESTS_GROUP_PATTERN_H
#define SHOAL_TESTS_GROUP_PATTERN_H

#include "collective_case.h"

/* The period in elements. A prime, so that no chunk size is a multiple of it. */
#define PATTERN_COUNT 509

/* An element of SHOAL_CUSTOM is a record of this many uint32_t. */
#define RECORD_WORDS 3
extern const shoal_reducer pattern_reducer;

typedef struct pattern {
    size_t element_bytes;
    uint8_t bytes[PATTERN_COUNT * sizeof(double[2])];
} pattern;

size_t pattern_get_element_bytes(const case_spec *spec);

/* Unless `spec->is_inexact`, the reduction gives the same bits in any order. */
void pattern_generate(pattern *out, const case_spec *spec, uint32_t member);
void pattern_reduce(pattern *out, const case_spec *spec, const uint32_t *members,
                    uint32_t member_count);

/* Write or compare `count` elements of the periodic sequence, starting at index `first`. */
void pattern_write(const pattern *source, size_t first, size_t count, uint8_t *out);
bool pattern_matches(const pattern *source, size_t first, size_t count, const uint8_t *actual);

#endif
