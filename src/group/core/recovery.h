/* The member's side of the recovery protocol of proto/member.proto. No I/O is done here. */
#ifndef SHOAL_GROUP_CORE_RECOVERY_H
#define SHOAL_GROUP_CORE_RECOVERY_H

#include <stddef.h>
#include <stdint.h>

#include "proto/member.pb-c.h"

typedef struct shoal_recovery {
    uint64_t group;
    uint64_t epoch;
    uint64_t finished; /* Sequence number of the last finished call. */
    bool in_call;
    bool has_result;            /* The current call's output is complete, but not yet committed. */
    bool frozen;                /* A Report was sent, and no call may finish before the Decision. */
    ProtobufCBinaryData result; /* Lets a lagging member finish call `finished`. May be empty. */
} shoal_recovery;

/* The effect of a Decision on the current call. */
typedef enum shoal_call_resolution {
    SHOAL_RESOLUTION_COMMIT,       /* Finish with the local output. */
    SHOAL_RESOLUTION_ADOPT_RESULT, /* Finish with Decision.result. */
    SHOAL_RESOLUTION_ROLL_BACK,    /* Restore the input, and retry if there is a new view. */
} shoal_call_resolution;

static inline void shoal_recovery_enter_call(shoal_recovery *recovery)
{
    recovery->in_call = true;
}

/* Commits the current call. `result` is borrowed until `recovery->result` is replaced. */
static inline void shoal_recovery_finish_call(shoal_recovery *recovery, ProtobufCBinaryData result)
{
    recovery->finished++;
    recovery->in_call = false;
    recovery->has_result = false;
    recovery->result = result;
}

/* Freezes the member and fills in `report`. Returns false if it was already frozen. */
bool shoal_recovery_freeze(shoal_recovery *recovery, Shoal__Report__Cause cause,
                           Shoal__Report *report);

shoal_call_resolution shoal_recovery_resolve_call(const shoal_recovery *recovery,
                                                  const Shoal__Decision *decision);

/* Advances to the next epoch. A committed call belongs to the old epoch, so finish it first. */
void shoal_recovery_unfreeze(shoal_recovery *recovery);

/* Writes the members of the view after `decision` to `next_members`, and returns their count.
 * `next_members` must have capacity for `size` + `decision->n_joined` elements. */
uint32_t shoal_recovery_compute_members(const Shoal__Decision *decision, const uint32_t *members,
                                        uint32_t size, uint32_t *next_members);

#endif
