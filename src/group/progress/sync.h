/* shoal_sync: the point at which members join or are scaled away, and at which joining members
 * receive the state. */
#ifndef SHOAL_GROUP_PROGRESS_SYNC_H
#define SHOAL_GROUP_PROGRESS_SYNC_H

#include "group/progress/collective_runner.h"
#include "group/progress/request.h"

typedef struct shoal_sync_state {
    uint32_t min_size; /* A sync blocks while the view is smaller. */
    bool has_synced;
    const Shoal__Admit *pending_admit; /* Set on a joining member until its first call. */
} shoal_sync_state;

/* Returns whether a sync would be a no-op: the first sync is done, no view change is requested, and
 * the view has at least `min_size` members. Only a collective changes the result. */
bool shoal_sync_has_no_work(const shoal_collective_runner *runner, const shoal_sync_state *state);

/* Runs the sync in `request`, or fails if it is a joining member's first call and is not a sync.
 * Sets `*was_idle` if it was a no-op, in which case the previous outcome is repeated. */
[[nodiscard]] shoal_code shoal_sync_run(shoal_collective_runner *runner, shoal_sync_state *state,
                                        shoal_request *request, bool *was_idle);

#endif
