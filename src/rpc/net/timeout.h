/* Timeouts that a suspension of the process does not exhaust.
 *
 * A timer that is due during a suspension fires as soon as the process resumes, before the peer,
 * which was suspended too, can reply. So a timeout runs as a series of intervals, each a fraction
 * of the remaining time, and a suspension of any length ends only one of them. */
#ifndef SHOAL_RPC_NET_TIMEOUT_H
#define SHOAL_RPC_NET_TIMEOUT_H

#include <stdint.h>

#include <uv.h>

/* Starts `timer` for the first interval of `timeout_ms`, and stores the rest in `*remaining_ms`. */
void shoal_timeout_start(uv_timer_t *timer, uv_timer_cb callback, uint64_t timeout_ms,
                         uint64_t *remaining_ms);

/* `callback` must call this first. Starts the next interval and returns true, or returns false if
 * the timeout has expired. */
[[nodiscard]] bool shoal_timeout_continue(uv_timer_t *timer, uv_timer_cb callback,
                                          uint64_t *remaining_ms);

#endif
