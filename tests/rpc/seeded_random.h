/* Random numbers for property tests. They are the same in every run, unless SHOAL_TEST_SEED is
 * set. */
#ifndef SHOAL_TESTS_RPC_SEEDED_RANDOM_H
#define SHOAL_TESTS_RPC_SEEDED_RANDOM_H

#include <stdlib.h>

static inline void seed_random(unsigned iteration)
{
    const char *seed = getenv("SHOAL_TEST_SEED");
    srandom((seed != nullptr ? (unsigned)strtoul(seed, nullptr, 10) * 1000003 : 1) + iteration);
}

/* Returns a number in [0, `end`). `end` must not be 0. */
static inline size_t get_random_below(size_t end)
{
    return (size_t)random() % end;
}

#endif
