/* Clocks. */
#ifndef SHOAL_BASE_CLOCK_H
#define SHOAL_BASE_CLOCK_H

#include <stdint.h>

/* Monotonic time. */
uint64_t shoal_now_ns(void);
uint64_t shoal_now_ms(void);

/* A thread that is due to run more often, and has not run for this long, is taken to have been
 * suspended. Timeouts exclude the rest of such a gap, so that a suspended job can continue. */
constexpr uint64_t SHOAL_SUSPENSION_MS_MIN = 1000;

/* Returns the part of the time from `*checked_ms` to `now_ms` that counts as a suspension, and sets
 * `*checked_ms` to `now_ms`. */
uint64_t shoal_measure_suspension_ms(uint64_t *checked_ms, uint64_t now_ms);

/* Milliseconds since the Unix epoch, for logs and display. */
uint64_t shoal_wall_ms(void);

#endif
