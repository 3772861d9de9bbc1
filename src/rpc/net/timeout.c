#include "rpc/net/timeout.h"

#include "base/macros.h"

static constexpr uint64_t INTERVAL_DIVISOR = 8;
static constexpr uint64_t INTERVAL_MS_MIN = 250;

void shoal_timeout_start(uv_timer_t *timer, uv_timer_cb callback, uint64_t timeout_ms,
                         uint64_t *remaining_ms)
{
    uint64_t interval_ms = shoal_max(timeout_ms / INTERVAL_DIVISOR, INTERVAL_MS_MIN);
    interval_ms = shoal_min(interval_ms, timeout_ms);
    *remaining_ms = timeout_ms - interval_ms;
    uv_update_time(timer->loop);
    uv_timer_start(timer, callback, interval_ms, 0);
}

bool shoal_timeout_continue(uv_timer_t *timer, uv_timer_cb callback, uint64_t *remaining_ms)
{
    if (*remaining_ms == 0) {
        return false;
    }
    shoal_timeout_start(timer, callback, *remaining_ms, remaining_ms);
    return true;
}
