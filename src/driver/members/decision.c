#include "driver/members/decision.h"

#include <stdlib.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/members/resumption.h"
#include "driver/members/straggler.h"

static int compare_participant_id(const void *id, const void *participant)
{
    uint32_t key = *(const uint32_t *)id;
    uint32_t found = ((const shoal_participant *)participant)->id;
    return (key > found) - (key < found);
}

shoal_participant *shoal_round_find_participant(shoal_recovery_round *round, uint32_t id)
{
    return bsearch(&id, round->participants, round->participant_count, sizeof *round->participants,
                   compare_participant_id);
}

shoal_max_progress *shoal_round_get_max_progress(shoal_membership *membership,
                                                 shoal_recovery_round *round)
{
    return round->group == SHOAL_JOB_GROUP ? &membership->max_progress : &round->max_progress;
}

bool shoal_member_has_state(const shoal_member_record *member, uint64_t finished)
{
    return !member->joined_later || finished > member->admitted_after;
}

static uint32_t count_survivors(const shoal_recovery_round *round)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < round->participant_count; i++) {
        count += round->participants[i].state == SHOAL_PARTICIPANT_REPORTED;
    }
    return count;
}

/* Evicts one endpoint of the failed links, if there are any: the member with the most, since a
 * partitioned host has many. A member without the state is chosen before any other, and ties go
 * to the higher id. */
static void evict_link_endpoint(shoal_membership *membership, shoal_recovery_round *round)
{
    for (uint32_t i = 0; i < round->participant_count; i++) {
        shoal_participant *participant = &round->participants[i];
        shoal_participant *suspect = shoal_round_find_participant(round, participant->suspect);
        if (participant->cause == SHOAL__REPORT__CAUSE__LINK_FAILED && suspect != nullptr) {
            participant->failed_link_count++;
            suspect->failed_link_count++;
            if (suspect->cause != SHOAL__REPORT__CAUSE__LINK_FAILED) {
                suspect->suspect = participant->id;
            }
        }
    }
    const shoal_participant *selected = nullptr;
    uint64_t highest_score = 1;
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        uint64_t score = participant->failed_link_count;
        if (score > 0 && round->group == SHOAL_JOB_GROUP &&
            !shoal_member_has_state(membership->view[i], participant->finished)) {
            score += UINT32_MAX;
        }
        if (score >= highest_score) {
            selected = participant;
            highest_score = score;
        }
    }
    if (selected != nullptr) {
        shoal_membership_evict(membership, shoal_membership_find(membership, selected->id),
                               "its link to member %u failed", selected->suspect);
    }
}

/* `finished` is the latest call that any member finished. The next call also commits if every
 * survivor has its complete result. */
static uint64_t find_last_committed_call(const shoal_recovery_round *round, uint64_t finished)
{
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        if (participant->state == SHOAL_PARTICIPANT_REPORTED &&
            (participant->finished != finished || !participant->has_result)) {
            return finished;
        }
    }
    return finished + 1;
}

/* ---- Group failures. ---- */

static void add_member_name(shoal_membership *membership, uint32_t id, shoal_name_list *names)
{
    shoal_member_record *member = shoal_membership_find(membership, id);
    if (member != nullptr) {
        shoal_name_list_add(names, member->description);
    }
}

static void format_timeout_error(shoal_membership *membership, const shoal_recovery_round *round,
                                 shoal_error *error)
{
    const shoal_round_timeout *timeout = &round->timeout;
    shoal_name_list stragglers = {};
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        bool is_behind = timeout->at_sync ? participant->cause != SHOAL__REPORT__CAUSE__AT_SYNC
                                          : participant->entered < timeout->entered;
        if (participant->unresponsive ||
            (participant->state == SHOAL_PARTICIPANT_REPORTED && is_behind)) {
            add_member_name(membership, participant->id, &stragglers);
        }
    }
    const shoal_member_record *waiter =
        timeout->at_sync ? nullptr : shoal_membership_find(membership, timeout->id);
    const shoal_group_progress *progress =
        waiter != nullptr ? shoal_member_find_progress(waiter, round->group) : nullptr;
    if (stragglers.count == 0 && progress != nullptr && progress->is_p2p &&
        progress->member_count > 0) {
        add_member_name(membership, progress->members[0], &stragglers);
    }
    shoal_error_set(error, SHOAL_DEADLINE_EXCEEDED, "%s timed out after %g s: %s%s", timeout->call,
                    shoal_to_display_seconds(timeout->waited_ms),
                    stragglers.count > 0 ? "it waited for "
                                         : "no member was late to enter the call",
                    shoal_name_list_format(&stragglers));
}

static void format_loss_error(shoal_membership *membership, const shoal_recovery_round *round,
                              shoal_error *error)
{
    shoal_name_list lost = {};
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        if (participant->state != SHOAL_PARTICIPANT_DEPARTED) {
            continue;
        }
        shoal_member_record *member = shoal_membership_find(membership, participant->id);
        char text[sizeof member->description + sizeof member->reason];
        if (member == nullptr) {
            shoal_text_format(text, sizeof text, "member %u has departed", participant->id);
        } else if (shoal_member_has_departed(member)) {
            shoal_text_format(text, sizeof text, "%s %s", member->description, member->reason);
            shoal_membership_record_failure(membership, member);
        } else {
            shoal_text_format(text, sizeof text, "%s has closed the subgroup", member->description);
        }
        shoal_name_list_add(&lost, text);
    }
    shoal_error_set(error, membership->options.elastic ? SHOAL_ABORTED : SHOAL_UNAVAILABLE, "%s",
                    shoal_name_list_format(&lost));
}

/* Returns whether the call that timed out has committed and the group can continue after call
 * `finished`. A fixed-size job keeps no input backups, so it cannot if a later call would have
 * to be rolled back. */
static bool is_timeout_resolved(const shoal_membership *membership,
                                const shoal_recovery_round *round, uint64_t finished)
{
    bool needs_rollback = false;
    for (uint32_t i = 0; i < round->participant_count; i++) {
        needs_rollback |= round->participants[i].entered > finished;
    }
    return finished > round->timeout.finished && (membership->options.elastic || !needs_rollback);
}

/* Sets `error` if the group cannot continue, and otherwise leaves it unchanged. */
static void check_group_can_continue(shoal_membership *membership, shoal_recovery_round *round,
                                     uint64_t finished, shoal_error *error)
{
    bool can_shrink = membership->options.elastic && round->group == SHOAL_JOB_GROUP;
    if (shoal_round_get_max_progress(membership, round)->out_of_memory) {
        shoal_error_set(error, SHOAL_RESOURCE_EXHAUSTED,
                        "the driver has no memory for a recovery report");
    } else if (round->timeout.occurred && !is_timeout_resolved(membership, round, finished)) {
        format_timeout_error(membership, round, error);
    } else if (!can_shrink && count_survivors(round) < round->participant_count) {
        format_loss_error(membership, round, error);
    }
}

/* ---- Syncs. In the job's group, a participant's index is its rank. ---- */

/* If every member that has the state is due for removal, returns the one that must stay until
 * the next sync to transfer it. Otherwise returns null. */
static const shoal_member_record *find_required_state_holder(const shoal_membership *membership,
                                                             const shoal_recovery_round *round)
{
    const shoal_member_record *state_holder = nullptr;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        const shoal_member_record *member = membership->view[rank];
        if (shoal_member_has_departed(member) ||
            !shoal_member_has_state(member, round->participants[rank].finished)) {
            continue;
        }
        if (!member->removal_requested) {
            return nullptr;
        }
        state_holder = state_holder != nullptr ? state_holder : member;
    }
    return state_holder;
}

/* Cancels the members that a scale-down removes. Returns false, and cancels none, if the new
 * view would be below `min_size`. */
static bool prepare_admission(shoal_membership *membership, const shoal_recovery_round *round)
{
    const shoal_member_record *state_holder = find_required_state_holder(membership, round);
    uint32_t remaining_count = 0;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        const shoal_member_record *member = membership->view[rank];
        remaining_count += !shoal_member_has_departed(member) &&
                           (!member->removal_requested || member == state_holder);
    }
    bool ignores_min_size = membership->join_error.code != SHOAL_OK;
    if (!ignores_min_size &&
        remaining_count + shoal_membership_count_admissible(membership, remaining_count) <
            membership->options.min_size) {
        return false;
    }

    shoal_error status;
    shoal_error_set(&status, SHOAL_CANCELLED, SHOAL_SCALED_DOWN_MESSAGE);
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        shoal_member_record *member = membership->view[rank];
        if (!shoal_member_has_departed(member) && member->removal_requested &&
            member != state_holder) {
            shoal_membership_cancel_member(membership, member, &status);
        }
    }
    return true;
}

/* ---- Delivery. ---- */

static void send_decision(shoal_membership *membership, shoal_recovery_round *round,
                          Shoal__Decision *decision)
{
    shoal_resumption_log_decision(membership, round, decision);
    const shoal_max_progress *max_progress = shoal_round_get_max_progress(membership, round);
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        if (participant->state == SHOAL_PARTICIPANT_REPORTED) {
            bool lags = participant->finished < max_progress->finished;
            decision->result = lags ? max_progress->result : (ProtobufCBinaryData){};
            shoal_membership_send(membership, shoal_membership_find(membership, participant->id),
                                  &SHOAL_TO_MEMBER(DECISION, decision, decision));
        }
    }
}

static void change_view(shoal_membership *membership, shoal_recovery_round *round,
                        Shoal__Decision *decision)
{
    shoal_membership_change_view(membership, decision);
    send_decision(membership, round, decision);

    Shoal__Admit admit = SHOAL__ADMIT__INIT;
    admit.joined_count = (uint32_t)decision->n_joined;
    admit.finished = decision->finished;
    admit.state_sizes = round->state_sizes;
    admit.n_state_sizes = round->state_count;
    shoal_membership_announce_view(membership, admit.joined_count, &admit);
}

bool shoal_decision_deliver(shoal_membership *membership, shoal_recovery_round *round)
{
    if (round->frozen && count_survivors(round) == round->participant_count) {
        evict_link_endpoint(membership, round);
    }
    if (count_survivors(round) == 0) {
        return true;
    }

    bool is_job = round->group == SHOAL_JOB_GROUP;
    Shoal__Decision decision = SHOAL__DECISION__INIT;
    decision.group = round->group;
    decision.epoch = round->epoch + 1;
    decision.finished =
        find_last_committed_call(round, shoal_round_get_max_progress(membership, round)->finished);

    shoal_error error;
    error.code = SHOAL_OK;
    check_group_can_continue(membership, round, decision.finished, &error);
    if (error.code != SHOAL_OK) {
        decision.code = error.code;
        decision.message = error.message;
        if (is_job) {
            shoal_error_copy(&membership->group_error, &error);
        }
        if (error.code == SHOAL_DEADLINE_EXCEEDED) {
            membership->timed_out_at_ms = membership->now_ms;
            membership->timed_out_wait_ms = round->timeout.waited_ms;
            shoal_actions_record_event(membership->options.actions, SHOAL_EVENT_LATE,
                                       SHOAL_LOG_WARNING, nullptr, "%s", error.message);
        }
    }
    if (error.code != SHOAL_OK || !is_job) {
        send_decision(membership, round, &decision);
        return true;
    }

    decision.at_sync = !round->frozen;
    if (decision.at_sync && !prepare_admission(membership, round)) {
        return false;
    }
    change_view(membership, round, &decision);
    return true;
}
