#include "driver/members/recovery_round.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/limits.h"
#include "driver/common/text.h"
#include "driver/members/decision.h"

/* After a call has timed out, the deadline for replies to Freeze shrinks to this, so that a
 * suspended member delays the error only briefly. */
static constexpr uint64_t REPLY_AFTER_TIMEOUT_MS = 2000;

void shoal_max_progress_update(shoal_max_progress *max_progress, const Shoal__Report *report)
{
    if (report->finished < max_progress->finished ||
        (report->finished == max_progress->finished && max_progress->result.len > 0)) {
        return;
    }
    free(max_progress->result.data);
    max_progress->finished = report->finished;
    max_progress->result = (ProtobufCBinaryData){};
    if (report->result.len > 0) {
        uint8_t *copy = malloc(report->result.len);
        max_progress->out_of_memory |= copy == nullptr;
        if (copy != nullptr) {
            memcpy(copy, report->result.data, report->result.len);
            max_progress->result = (ProtobufCBinaryData){.data = copy, .len = report->result.len};
        }
    }
}

static void clear_max_progress(shoal_max_progress *max_progress)
{
    free(max_progress->result.data);
    *max_progress = (shoal_max_progress){};
}

static shoal_recovery_round *find_round(const shoal_membership *membership, uint64_t group)
{
    shoal_recovery_round *round;
    HASH_FIND(hh, membership->rounds, &group, sizeof group, round);
    return round;
}

static void close_round(shoal_membership *membership, shoal_recovery_round *round)
{
    if (round->group == SHOAL_JOB_GROUP) {
        membership->below_min_size = false;
        membership->changed = true;
    }
    clear_max_progress(shoal_round_get_max_progress(membership, round));
    HASH_DEL(membership->rounds, round);
    free(round->state_sizes);
    free(round);
}

void shoal_rounds_clear(shoal_membership *membership)
{
    for (shoal_recovery_round *round = membership->rounds, *next; round != nullptr; round = next) {
        next = round->hh.next;
        close_round(membership, round);
    }
    clear_max_progress(&membership->max_progress);
}

static int compare_participants(const void *a, const void *b)
{
    uint32_t left = ((const shoal_participant *)a)->id;
    uint32_t right = ((const shoal_participant *)b)->id;
    return (left > right) - (left < right);
}

/* Sorts and deduplicates the first `count` participants, of which only `id` is set, and
 * initializes their states. */
static void init_participants(const shoal_membership *membership, shoal_recovery_round *round,
                              size_t count)
{
    qsort(round->participants, count, sizeof *round->participants, compare_participants);
    for (size_t i = 0; i < count; i++) {
        uint32_t id = round->participants[i].id;
        if (round->participant_count > 0 &&
            round->participants[round->participant_count - 1].id == id) {
            continue;
        }
        const shoal_member_record *member = shoal_membership_find(membership, id);
        bool is_active = member != nullptr && !shoal_member_has_departed(member);
        round->participants[round->participant_count++] = (shoal_participant){
            .id = id, .state = is_active ? SHOAL_PARTICIPANT_AWAITED : SHOAL_PARTICIPANT_DEPARTED};
        round->awaited_count += is_active;
    }
}

/* Returns null if a limit is exceeded or allocation fails. `reporter` is always a participant. */
static shoal_recovery_round *open_round(shoal_membership *membership, uint32_t reporter,
                                        const Shoal__Report *report)
{
    bool is_job = report->group == SHOAL_JOB_GROUP;
    size_t count = is_job ? membership->size : report->n_members;
    if (count > SHOAL_MEMBERS_MAX || HASH_COUNT(membership->rounds) >= SHOAL_ROUNDS_MAX) {
        return nullptr;
    }
    shoal_recovery_round *round =
        calloc(1, sizeof *round + (count + 1) * sizeof *round->participants);
    if (round == nullptr) {
        return nullptr;
    }
    round->group = report->group;
    round->epoch = report->epoch;
    round->opened_at_ms = membership->now_ms;
    for (size_t i = 0; i < count; i++) {
        round->participants[i].id = is_job ? membership->view[i]->peer.member : report->members[i];
    }
    round->participants[count].id = reporter;
    init_participants(membership, round, count + 1);

    HASH_ADD(hh, membership->rounds, group, sizeof round->group, round);
    if (HASH_ADD_FAILED(round)) {
        free(round);
        return nullptr;
    }
    return round;
}

static void send_freeze(const shoal_membership *membership, const shoal_recovery_round *round,
                        const shoal_member_record *member)
{
    Shoal__Freeze request = SHOAL__FREEZE__INIT;
    request.group = round->group;
    request.epoch = round->epoch;
    shoal_membership_send(membership, member, &SHOAL_TO_MEMBER(FREEZE, freeze, &request));
}

void shoal_rounds_repeat_freezes(const shoal_membership *membership,
                                 const shoal_member_record *member)
{
    for (shoal_recovery_round *round = membership->rounds; round != nullptr;
         round = round->hh.next) {
        const shoal_participant *participant =
            shoal_round_find_participant(round, member->peer.member);
        if (round->frozen && participant != nullptr &&
            participant->state == SHOAL_PARTICIPANT_AWAITED) {
            send_freeze(membership, round, member);
        }
    }
}

static void freeze_round(shoal_membership *membership, shoal_recovery_round *round)
{
    if (round->frozen) {
        return;
    }
    round->frozen = true;
    round->reply_deadline_ms =
        membership->now_ms +
        shoal_max(membership->options.timeout_ms, membership->options.heartbeat_timeout_ms);
    for (uint32_t i = 0; i < round->participant_count; i++) {
        if (round->participants[i].state == SHOAL_PARTICIPANT_AWAITED) {
            send_freeze(membership, round,
                        shoal_membership_find(membership, round->participants[i].id));
        }
    }
}

/* Of several timeouts, keeps the one in the latest call: if that call commits, so have the
 * others. */
static void record_timeout(shoal_membership *membership, shoal_recovery_round *round,
                           const shoal_round_timeout *timeout)
{
    if (!round->timeout.occurred || timeout->finished > round->timeout.finished) {
        round->timeout = *timeout;
        round->timeout.occurred = true;
    }
    freeze_round(membership, round);
    round->reply_deadline_ms =
        shoal_min(round->reply_deadline_ms, membership->now_ms + REPLY_AFTER_TIMEOUT_MS);
}

static void save_state_sizes(shoal_membership *membership, shoal_recovery_round *round,
                             const Shoal__Report *report)
{
    if (round->state_sizes != nullptr || report->n_state_sizes == 0) {
        return;
    }
    round->state_sizes = malloc(report->n_state_sizes * sizeof *round->state_sizes);
    if (round->state_sizes == nullptr) {
        membership->max_progress.out_of_memory = true;
        return;
    }
    round->state_count = report->n_state_sizes;
    memcpy(round->state_sizes, report->state_sizes, round->state_count * sizeof(uint64_t));
}

static bool reports_subgroup_closed(const Shoal__Report *report)
{
    return report->cause == SHOAL__REPORT__CAUSE__CLOSED && report->group != SHOAL_JOB_GROUP;
}

static void record_report(shoal_membership *membership, shoal_recovery_round *round,
                          shoal_participant *participant, const Shoal__Report *report)
{
    bool is_job = round->group == SHOAL_JOB_GROUP;
    participant->state =
        reports_subgroup_closed(report) ? SHOAL_PARTICIPANT_DEPARTED : SHOAL_PARTICIPANT_REPORTED;
    participant->cause = report->cause;
    participant->entered = report->entered;
    participant->finished = report->finished;
    participant->has_result = report->has_result;
    participant->suspect = report->suspect;
    round->awaited_count--;
    shoal_max_progress_update(shoal_round_get_max_progress(membership, round), report);

    if (report->cause == SHOAL__REPORT__CAUSE__TIMED_OUT) {
        shoal_round_timeout timeout = {.id = participant->id,
                                       .entered = report->entered,
                                       .finished = report->finished,
                                       .waited_ms = report->waited_ms};
        shoal_text_copy(timeout.call, sizeof timeout.call, report->call);
        record_timeout(membership, round, &timeout);
    } else if (report->cause != SHOAL__REPORT__CAUSE__AT_SYNC || !is_job) {
        freeze_round(membership, round);
    } else if (shoal_member_has_state(shoal_membership_find(membership, participant->id),
                                      report->finished)) {
        save_state_sizes(membership, round, report);
    }
}

static void try_complete_round(shoal_membership *membership, shoal_recovery_round *round)
{
    if (round->awaited_count > 0) {
        return;
    }
    if (shoal_decision_deliver(membership, round)) {
        close_round(membership, round);
    } else if (!membership->below_min_size) {
        membership->below_min_size = true;
        membership->below_min_size_since_ms = membership->now_ms;
        membership->changed = true;
        shoal_actions_record_event(
            membership->options.actions, SHOAL_EVENT_LACKING, SHOAL_LOG_INFO, nullptr,
            "waiting for members: the group has %u, and its minimum size is %u",
            membership->active_count, membership->options.min_size);
    }
}

void shoal_rounds_receive_report(shoal_membership *membership, shoal_member_record *member,
                                 const Shoal__Report *report)
{
    if (report->group == SHOAL_JOB_GROUP &&
        (report->epoch != membership->epoch || membership->group_error.code != SHOAL_OK)) {
        return;
    }
    shoal_recovery_round *round = find_round(membership, report->group);
    if (round == nullptr) {
        if (report->cause == SHOAL__REPORT__CAUSE__FREEZE_REPLY ||
            (reports_subgroup_closed(report) && report->n_members == 0)) {
            return;
        }
        round = open_round(membership, member->peer.member, report);
    }
    shoal_participant *participant =
        round != nullptr ? shoal_round_find_participant(round, member->peer.member) : nullptr;
    if (participant == nullptr) {
        shoal_membership_evict(membership, member,
                               "cannot record its Report in a recovery round of group %" PRIu64,
                               report->group);
    } else if (participant->state == SHOAL_PARTICIPANT_AWAITED) {
        record_report(membership, round, participant, report);
        try_complete_round(membership, round);
    } else if (reports_subgroup_closed(report)) {
        participant->state = SHOAL_PARTICIPANT_DEPARTED;
    }
}

void shoal_rounds_remove_member(shoal_membership *membership, uint32_t id)
{
    for (shoal_recovery_round *round = membership->rounds; round != nullptr;
         round = round->hh.next) {
        shoal_participant *participant = shoal_round_find_participant(round, id);
        if (participant != nullptr) {
            round->awaited_count -= participant->state == SHOAL_PARTICIPANT_AWAITED;
            participant->state = SHOAL_PARTICIPANT_DEPARTED;
        }
    }
}

void shoal_rounds_complete_ready(shoal_membership *membership)
{
    for (shoal_recovery_round *round = membership->rounds, *next; round != nullptr; round = next) {
        next = round->hh.next;
        try_complete_round(membership, round);
    }
}

static void evict_unresponsive(shoal_membership *membership, shoal_recovery_round *round)
{
    for (uint32_t i = 0; i < round->participant_count; i++) {
        shoal_participant *participant = &round->participants[i];
        if (participant->state == SHOAL_PARTICIPANT_AWAITED) {
            participant->unresponsive = true;
            shoal_membership_evict(membership, shoal_membership_find(membership, participant->id),
                                   "it did not reply to the driver's recovery request in time");
        }
    }
}

void shoal_rounds_check_timeouts(shoal_membership *membership)
{
    for (shoal_recovery_round *round = membership->rounds; round != nullptr;
         round = round->hh.next) {
        uint64_t open_ms = membership->now_ms - round->opened_at_ms;
        if (round->frozen && membership->now_ms >= round->reply_deadline_ms) {
            evict_unresponsive(membership, round);
        } else if (!round->frozen && round->awaited_count > 0 &&
                   open_ms >= membership->options.timeout_ms) {
            /* Members at the sync have used their one Report, so the driver times out for them. */
            record_timeout(membership, round,
                           &(shoal_round_timeout){.at_sync = true,
                                                  .finished = membership->max_progress.finished,
                                                  .waited_ms = membership->options.timeout_ms,
                                                  .call = "sync"});
        }
    }
}

uint64_t shoal_rounds_get_sync_wait_ms(const shoal_membership *membership,
                                       const shoal_member_record *member)
{
    const shoal_recovery_round *round = find_round(membership, SHOAL_JOB_GROUP);
    if (round == nullptr || round->frozen ||
        round->participants[member->rank].state != SHOAL_PARTICIPANT_AWAITED) {
        return 0;
    }
    return membership->now_ms - round->opened_at_ms;
}
