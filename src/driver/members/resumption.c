#include "driver/members/resumption.h"

#include <stdlib.h>
#include <string.h>

#include "driver/members/recovery_round.h"

/* ---- The log ---- */

void shoal_resumption_log_decision(shoal_membership *membership, shoal_recovery_round *round,
                                   Shoal__Decision *decision)
{
    shoal_decision_log *log = &membership->decision_log;
    if (membership->options.driver_timeout_ms == 0) {
        return;
    }
    decision->sequence = ++log->last_sequence;
    uint32_t *ids = malloc(2 * sizeof *ids * round->participant_count);
    if (ids == nullptr) {
        log->is_incomplete = true;
        return;
    }
    const shoal_max_progress *max_progress = shoal_round_get_max_progress(membership, round);
    Shoal__Decision logged = *decision;
    Shoal__LoggedDecision entry = SHOAL__LOGGED_DECISION__INIT;
    entry.decision = &logged;
    entry.recipients = ids;
    entry.lagging = ids + round->participant_count;
    for (uint32_t i = 0; i < round->participant_count; i++) {
        const shoal_participant *participant = &round->participants[i];
        if (participant->state != SHOAL_PARTICIPANT_REPORTED) {
            continue;
        }
        entry.recipients[entry.n_recipients++] = participant->id;
        if (participant->finished < max_progress->finished) {
            entry.lagging[entry.n_lagging++] = participant->id;
            logged.result = max_progress->result;
        }
    }
    shoal_decision_log_add(log, &entry);
    free(ids);
}

static bool is_unacknowledged(void *membership, const Shoal__LoggedDecision *entry)
{
    for (size_t i = 0; i < entry->n_recipients; i++) {
        const shoal_member_record *member = shoal_membership_find(membership, entry->recipients[i]);
        if (member != nullptr && !shoal_member_has_departed(member) &&
            member->decision_sequence < entry->decision->sequence) {
            return true;
        }
    }
    return false;
}

void shoal_resumption_trim_log(shoal_membership *membership)
{
    shoal_decision_log_filter(&membership->decision_log, is_unacknowledged, membership);
}

/* ---- Replay ---- */

static bool contains_id(const uint32_t *ids, size_t count, uint32_t id)
{
    for (size_t i = 0; i < count; i++) {
        if (ids[i] == id) {
            return true;
        }
    }
    return false;
}

static void send_departure(const shoal_membership *membership, const shoal_member_record *receiver,
                           Shoal__Departure departure)
{
    shoal_membership_send(membership, receiver, &SHOAL_TO_MEMBER(DEPARTURE, departure, &departure));
}

/* Sends the Departures that preceded `decision`. Members that a scale-down removed have none. */
static void replay_losses(const shoal_membership *membership, const shoal_member_record *receiver,
                          const Shoal__Decision *decision)
{
    for (size_t i = 0; i < decision->n_lost; i++) {
        shoal_member_record *lost = membership->uncovered_members;
        while (lost != nullptr && lost->peer.member != decision->lost[i]) {
            lost = lost->next;
        }
        if (lost != nullptr) {
            send_departure(membership, receiver, shoal_member_record_make_departure(lost));
        } else if (!decision->at_sync) {
            Shoal__Departure departure = SHOAL__DEPARTURE__INIT;
            departure.member = decision->lost[i];
            departure.reason = "has departed";
            departure.evicted = true;
            send_departure(membership, receiver, departure);
        }
    }
}

static void replay_decisions(const shoal_membership *membership, const shoal_member_record *member)
{
    const shoal_decision_log *log = &membership->decision_log;
    for (size_t i = 0; i < log->count; i++) {
        const Shoal__LoggedDecision *entry = log->entries[i];
        Shoal__Decision decision = *entry->decision;
        if (decision.sequence <= member->decision_sequence ||
            !contains_id(entry->recipients, entry->n_recipients, member->peer.member)) {
            continue;
        }
        if (!contains_id(entry->lagging, entry->n_lagging, member->peer.member)) {
            decision.result = (ProtobufCBinaryData){};
        }
        replay_losses(membership, member, &decision);
        shoal_membership_send(membership, member, &SHOAL_TO_MEMBER(DECISION, decision, &decision));
    }
}

static void replay_departures(const shoal_membership *membership,
                              const shoal_member_record *receiver)
{
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        shoal_member_record *member = membership->view[rank];
        if (shoal_member_has_departed(member) && member->state != SHOAL_MEMBER_CANCELLED) {
            send_departure(membership, receiver, shoal_member_record_make_departure(member));
        }
    }
}

void shoal_resumption_attach(shoal_membership *membership, shoal_member_record *member,
                             const Shoal__Join *join, void *stream)
{
    member->stream = stream;
    member->last_message_ms = membership->now_ms;
    member->decision_sequence = join->decision_sequence;
    member->may_reconnect = member->has_reconnected = true;
    if (join->admitted) {
        replay_decisions(membership, member);
    }
    shoal_membership_send_join_ack(membership, member);
    if (!member->admitted) {
        return;
    }
    if (!join->admitted && membership->decision_log.last_admit != nullptr) {
        /* The view has not changed since, as that needs this member's Report or departure. */
        Shoal__Admit admit = *membership->decision_log.last_admit;
        shoal_membership_send_admit(membership, &member, 1, &admit);
    }
    replay_departures(membership, member);
    if (membership->sync_requested) {
        Shoal__SyncRequest request = SHOAL__SYNC_REQUEST__INIT;
        shoal_membership_send(membership, member,
                              &SHOAL_TO_MEMBER(SYNC_REQUEST, sync_request, &request));
    }
    shoal_rounds_repeat_freezes(membership, member);
}

/* ---- Reports ---- */

static bool is_point_to_point(const char *call)
{
    return strcmp(call, "send") == 0 || strcmp(call, "receive") == 0;
}

Shoal__Report shoal_resumption_adjust_report(const shoal_membership *membership,
                                             const shoal_member_record *member,
                                             const Shoal__Report *report)
{
    Shoal__Report adjusted = *report;
    bool is_job = report->group == SHOAL_JOB_GROUP;

    /* The member is frozen for a round that a previous driver opened, and so must reopen it. */
    bool replies_to_lost_round = report->cause == SHOAL__REPORT__CAUSE__FREEZE_REPLY &&
                                 member->has_reconnected && (is_job || report->n_members > 0);

    /* The call may have waited only for a recovery, so it is retried if the group can do that. */
    bool timed_out_without_driver = report->cause == SHOAL__REPORT__CAUSE__TIMED_OUT &&
                                    report->is_repeated && is_job && membership->options.elastic &&
                                    !is_point_to_point(report->call);
    if (replies_to_lost_round || timed_out_without_driver) {
        adjusted.cause = SHOAL__REPORT__CAUSE__BLOCKED;
    }
    return adjusted;
}
