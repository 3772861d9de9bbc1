#include "driver/members/straggler.h"

#include "driver/common/text.h"
#include "driver/members/recovery_round.h"

static constexpr double SLOW_WAIT_FRACTION_GAP = 0.25;

/* The stragglers of one wait that no warning has named yet. */
typedef struct straggler_set {
    uint64_t waiting_ms;
    shoal_name_list unwarned;
} straggler_set;

bool shoal_is_consistently_slow(double wait_fraction, double highest_fraction)
{
    return highest_fraction - wait_fraction >= SLOW_WAIT_FRACTION_GAP;
}

const shoal_group_progress *shoal_member_find_progress(const shoal_member_record *member,
                                                       uint64_t group)
{
    for (size_t i = 0; i < member->activity.group_count; i++) {
        if (member->activity.groups[i].group == group) {
            return &member->activity.groups[i];
        }
    }
    return nullptr;
}

static void mark_straggler(straggler_set *stragglers, shoal_member_record *member)
{
    member->is_straggler = true;
    if (stragglers->waiting_ms >= SHOAL_STRAGGLER_WARNING_MS && !member->straggler_warned) {
        member->straggler_warned = true;
        shoal_name_list_add(&stragglers->unwarned, member->description);
    }
}

static void warn_of_stragglers(const shoal_membership *membership, straggler_set *stragglers,
                               const char *call)
{
    if (stragglers->unwarned.count > 0) {
        shoal_actions_record_event(membership->options.actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING,
                                   nullptr, "%s has waited %g s for %s", call,
                                   shoal_to_display_seconds(stragglers->waiting_ms),
                                   shoal_name_list_format(&stragglers->unwarned));
    }
}

static void send_subgroup_query(const shoal_membership *membership,
                                const shoal_member_record *member, uint64_t group)
{
    Shoal__SubgroupQuery query = SHOAL__SUBGROUP_QUERY__INIT;
    query.group = group;
    shoal_membership_send(membership, member,
                          &SHOAL_TO_MEMBER(SUBGROUP_QUERY, subgroup_query, &query));
}

/* Marks the participants of `wait` that it is blocked on. */
static void check_wait(const shoal_membership *membership, const shoal_group_progress *wait)
{
    straggler_set stragglers = {.waiting_ms = wait->waiting_ms};
    size_t count = wait->member_count > 0 ? wait->member_count : membership->size;
    for (size_t i = 0; i < count; i++) {
        shoal_member_record *other = wait->member_count > 0
                                         ? shoal_membership_find(membership, wait->members[i])
                                         : membership->view[i];
        if (other == nullptr || shoal_member_has_departed(other)) {
            continue;
        }
        const shoal_group_progress *progress = shoal_member_find_progress(other, wait->group);
        if (wait->group != SHOAL_JOB_GROUP && !wait->is_p2p &&
            (progress == nullptr || progress->waiting_ms == 0)) {
            send_subgroup_query(membership, other, wait->group);
        }
        uint64_t entered = progress != nullptr ? progress->entered : 0;
        bool is_unresponsive =
            membership->now_ms - other->last_message_ms >=
            2 * membership->options.heartbeat_interval_ms + SHOAL_STRAGGLER_THRESHOLD_MS;
        if (wait->is_p2p || entered < wait->entered || is_unresponsive) {
            mark_straggler(&stragglers, other);
        } else if (entered == wait->entered && progress != nullptr && !progress->is_p2p) {
            /* `other` is in the same call, so skip its wait unless only that one is long enough
             * for a warning. This keeps detection linear in the group's size. */
            bool may_warn = progress->waiting_ms >= SHOAL_STRAGGLER_WARNING_MS &&
                            wait->waiting_ms < SHOAL_STRAGGLER_WARNING_MS;
            other->wait_checked |= progress->waiting_ms > 0 && !may_warn;
        }
    }
    warn_of_stragglers(membership, &stragglers, wait->call);
}

static void check_member_waits(const shoal_membership *membership, shoal_member_record *member)
{
    bool already_checked = member->wait_checked;
    for (size_t i = 0; i < member->activity.group_count; i++) {
        const shoal_group_progress *wait = &member->activity.groups[i];
        if (wait->waiting_ms >= SHOAL_STRAGGLER_THRESHOLD_MS) {
            member->is_waiting = true;
            if (!already_checked) {
                check_wait(membership, wait);
            }
        }
    }
}

static void check_sync_wait(const shoal_membership *membership)
{
    straggler_set stragglers = {};
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        uint64_t awaited_ms = shoal_rounds_get_sync_wait_ms(membership, membership->view[rank]);
        if (awaited_ms >= SHOAL_STRAGGLER_THRESHOLD_MS) {
            stragglers.waiting_ms = awaited_ms;
            mark_straggler(&stragglers, membership->view[rank]);
        }
    }
    warn_of_stragglers(membership, &stragglers, "sync");
}

void shoal_stragglers_detect(shoal_membership *membership)
{
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        shoal_member_record *member = membership->view[rank];
        member->straggler_warned &= member->is_straggler;
        member->is_straggler = member->is_waiting = member->wait_checked = false;
    }
    check_sync_wait(membership);
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        if (!shoal_member_has_departed(membership->view[rank])) {
            check_member_waits(membership, membership->view[rank]);
        }
    }
}
