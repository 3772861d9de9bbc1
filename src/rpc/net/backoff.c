#include "rpc/net/backoff.h"

#include <math.h>

constexpr double MULTIPLIER = 1.3;
/* Each delay is its ceiling times a random factor between this value and 1. */
constexpr double JITTER_FACTOR_MIN = 0.6;

/* Returns a number in [0, 1) from Knuth's MMIX linear congruential generator. */
static double generate_fraction(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return ldexp((double)(*state >> 32), -32);
}

uint64_t shoal_backoff_next_ms(shoal_backoff *backoff)
{
    double ceiling_ms = SHOAL_BACKOFF_MS_MIN * pow(MULTIPLIER, backoff->failure_count);
    if (ceiling_ms < SHOAL_BACKOFF_MS_MAX) {
        backoff->failure_count++;
    } else {
        ceiling_ms = SHOAL_BACKOFF_MS_MAX;
    }
    double jitter_factor =
        JITTER_FACTOR_MIN + (1 - JITTER_FACTOR_MIN) * generate_fraction(&backoff->rng_state);
    return (uint64_t)ceil(ceiling_ms * jitter_factor);
}
