#include "group/core/recovery.h"

bool shoal_recovery_freeze(shoal_recovery *recovery, Shoal__Report__Cause cause,
                           Shoal__Report *report)
{
    shoal__report__init(report);
    report->group = recovery->group;
    report->epoch = recovery->epoch;
    report->cause = cause;
    report->entered = recovery->finished + recovery->in_call;
    report->finished = recovery->finished;
    report->has_result = recovery->has_result;
    report->result = recovery->result;

    bool is_first_report = !recovery->frozen;
    recovery->frozen = true;
    return is_first_report;
}

shoal_call_resolution shoal_recovery_resolve_call(const shoal_recovery *recovery,
                                                  const Shoal__Decision *decision)
{
    if (decision->finished <= recovery->finished) {
        return SHOAL_RESOLUTION_ROLL_BACK;
    }
    return recovery->has_result ? SHOAL_RESOLUTION_COMMIT : SHOAL_RESOLUTION_ADOPT_RESULT;
}

void shoal_recovery_unfreeze(shoal_recovery *recovery)
{
    recovery->epoch++;
    recovery->frozen = false;
    recovery->has_result = false;
}

static bool is_lost(const Shoal__Decision *decision, uint32_t member)
{
    for (size_t i = 0; i < decision->n_lost; i++) {
        if (decision->lost[i] == member) {
            return true;
        }
    }
    return false;
}

uint32_t shoal_recovery_compute_members(const Shoal__Decision *decision, const uint32_t *members,
                                        uint32_t size, uint32_t *next_members)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        if (!is_lost(decision, members[rank])) {
            next_members[count++] = members[rank];
        }
    }
    for (size_t i = 0; i < decision->n_joined; i++) {
        next_members[count++] = decision->joined[i]->member;
    }
    return count;
}
