/* Exponential backoff with jitter. It reads no clock, and the same seed gives the same delays. */
#ifndef SHOAL_RPC_NET_BACKOFF_H
#define SHOAL_RPC_NET_BACKOFF_H

#include <stdint.h>

constexpr uint64_t SHOAL_BACKOFF_MS_MIN = 1;
constexpr uint64_t SHOAL_BACKOFF_MS_MAX = 10000;

typedef struct shoal_backoff {
    uint64_t rng_state;     /* Initialize it with a seed. */
    unsigned failure_count; /* Reset it to 0 after a success. */
} shoal_backoff;

/* Counts a failure, and returns the delay before the next attempt. */
uint64_t shoal_backoff_next_ms(shoal_backoff *backoff);

#endif
