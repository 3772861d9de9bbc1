/* Reports the departure of members to a thread that is in no call. */
#include "group/group.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"

/* The maximum duration of one sleep, which keeps its deadline from overflowing. */
constexpr uint64_t WATCH_SLEEP_MS_MAX = 60'000;

/* Returns the code of shoal_group_watch for the current state of `members`. */
static shoal_code check_members(shoal_control_state *control, const uint32_t *members,
                                uint32_t count, shoal_error *error)
{
    if (control->events.halted) {
        return shoal_error_copy(error, &control->events.halt_error);
    }
    const shoal_peer *left_peer = nullptr;
    for (uint32_t i = 0; i < count; i++) {
        const shoal_peer *peer = shoal_peer_table_find(control->peer_table, members[i]);
        if (peer == nullptr) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "cannot watch member %" PRIu32 ", which is in no view of this member",
                              members[i]);
        }
        shoal_peer_state state = peer->state;
        if (state > SHOAL_PEER_LEFT) {
            return shoal_fail(error, SHOAL_UNAVAILABLE, "%s %s", peer->name, peer->reason);
        }
        left_peer = state == SHOAL_PEER_LEFT ? peer : left_peer;
    }
    return left_peer != nullptr
               ? shoal_fail(error, SHOAL_ABORTED, "%s %s", left_peer->name, left_peer->reason)
               : SHOAL_OK;
}

shoal_code shoal_group_watch(shoal_group *group, const uint32_t *members, uint32_t count,
                             uint64_t timeout_ms, shoal_error *error)
{
    SHOAL_TRY(shoal_group_check_process(group, error));
    if (members == nullptr && count > 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "members is NULL, but count is %" PRIu32,
                          count);
    }
    if (group->runner.driver_client == nullptr) {
        count = 0; /* A group without a driver has no other member, and an empty peer table. */
    }

    uint64_t start_ms = shoal_now_ms();
    pthread_mutex_lock(&group->lock);
    shoal_code code;
    while ((code = check_members(&group->control, members, count, error)) == SHOAL_OK) {
        uint64_t elapsed_ms = shoal_now_ms() - start_ms;
        if (elapsed_ms >= timeout_ms) {
            break;
        }
        shoal_condition_wait_ms(&group->event_posted, &group->lock,
                                shoal_min(timeout_ms - elapsed_ms, WATCH_SLEEP_MS_MAX));
    }
    pthread_mutex_unlock(&group->lock);
    return code;
}
