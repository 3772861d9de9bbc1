#include "driver/members/membership.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <utlist.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/members/recovery_round.h"
#include "driver/members/resumption.h"
#include "driver/members/straggler.h"

shoal_code shoal_membership_init(shoal_membership *membership,
                                 const shoal_membership_options *options, shoal_error *error)
{
    size_t capacity = shoal_max(options->max_size, 1);
    *membership = (shoal_membership){
        .options = *options,
        .view = calloc(capacity, sizeof *membership->view),
        .scratch_ids = calloc(capacity, sizeof *membership->scratch_ids),
        .scratch_peers = calloc(capacity, sizeof *membership->scratch_peers),
    };
    if (membership->view == nullptr || membership->scratch_ids == nullptr ||
        membership->scratch_peers == nullptr) {
        return shoal_fail_memory(error, "a view");
    }
    return SHOAL_OK;
}

static void release_list(shoal_member_record **list)
{
    shoal_member_record *member = *list;
    *list = nullptr;
    while (member != nullptr) {
        shoal_member_record *next = member->next;
        shoal_member_record_release_from_membership(member);
        member = next;
    }
}

void shoal_membership_reset(shoal_membership *membership)
{
    shoal_rounds_clear(membership);
    shoal_decision_log_clear(&membership->decision_log);
    release_list(&membership->uncovered_members);
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        shoal_member_record_release_from_membership(membership->view[rank]);
    }
    membership->formed = false;
    membership->size = 0;
    membership->epoch = 0;
    membership->kill_covered_epoch = 0;
    membership->join_error.code = SHOAL_OK;
    membership->group_error.code = SHOAL_OK;
}

void shoal_membership_destroy(shoal_membership *membership)
{
    shoal_membership_reset(membership);
    release_list(&membership->pending);
    free(membership->view);
    free(membership->scratch_ids);
    free(membership->scratch_peers);
}

static int compare_member_id(const void *id, const void *member)
{
    uint32_t key = *(const uint32_t *)id;
    uint32_t found = (*(shoal_member_record *const *)member)->peer.member;
    return (key > found) - (key < found);
}

shoal_member_record *shoal_membership_find(const shoal_membership *membership, uint32_t id)
{
    shoal_member_record **found = bsearch(&id, membership->view, membership->size,
                                          sizeof *membership->view, compare_member_id);
    return found != nullptr ? *found : nullptr;
}

void shoal_membership_send(const shoal_membership *membership, const shoal_member_record *member,
                           const Shoal__ToMember *message)
{
    const shoal_actions *actions = membership->options.actions;
    actions->send(actions->context, member->stream, &message->base);
}

static void broadcast_to_active(const shoal_membership *membership, const Shoal__ToMember *message)
{
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        if (membership->view[rank]->state == SHOAL_MEMBER_ACTIVE) {
            shoal_membership_send(membership, membership->view[rank], message);
        }
    }
}

/* ---- Joins. ---- */

/* Fails if one of the two members has a loopback address and the other is on a remote host. */
static shoal_code check_pair_reachable(const shoal_member_record *a, const shoal_member_record *b,
                                       shoal_error *error)
{
    const shoal_member_record *unreachable = a->is_loopback && b->is_remote   ? a
                                             : b->is_loopback && a->is_remote ? b
                                                                              : nullptr;
    if (unreachable == nullptr || shoal_member_has_departed(b)) {
        return SHOAL_OK;
    }
    return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                      "%s has the loopback address %s, which other hosts cannot reach: connect it "
                      "to the driver's external address, or set SHOAL_INTERFACE",
                      unreachable->description, unreachable->tcp_address);
}

static shoal_code check_reachable(const shoal_membership *membership,
                                  const shoal_member_record *member, shoal_error *error)
{
    SHOAL_TRY(check_pair_reachable(member, member, error));
    for (const shoal_member_record *other = membership->pending; other != nullptr;
         other = other->next) {
        SHOAL_TRY(check_pair_reachable(member, other, error));
    }
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        SHOAL_TRY(check_pair_reachable(member, membership->view[rank], error));
    }
    return SHOAL_OK;
}

void shoal_membership_send_join_ack(const shoal_membership *membership,
                                    const shoal_member_record *member)
{
    Shoal__JoinAck ack = SHOAL__JOIN_ACK__INIT;
    ack.elastic = membership->options.elastic;
    ack.min_size = membership->options.min_size;
    ack.heartbeat_interval_ms = membership->options.heartbeat_interval_ms;
    ack.heartbeat_timeout_ms = membership->options.heartbeat_timeout_ms;
    ack.timeout_ms = membership->options.timeout_ms;
    ack.driver_timeout_ms = membership->options.driver_timeout_ms;
    ack.term = membership->options.term;
    shoal_membership_send(membership, member, &SHOAL_TO_MEMBER(JOIN_ACK, join_ack, &ack));
}

shoal_code shoal_membership_join(shoal_membership *membership, shoal_member_record *member,
                                 shoal_error *error)
{
    if (membership->join_error.code != SHOAL_OK) {
        return shoal_error_copy(error, &membership->join_error);
    }
    SHOAL_TRY(check_reachable(membership, member, error));

    member->in_membership = true;
    member->last_message_ms = membership->now_ms;
    DL_APPEND(membership->pending, member);
    membership->pending_count++;
    membership->last_join_ms = membership->now_ms;
    membership->changed = true;
    shoal_membership_send_join_ack(membership, member);
    return SHOAL_OK;
}

uint32_t shoal_membership_count_joining(const shoal_membership *membership)
{
    uint32_t count = 0;
    for (const shoal_member_record *member = membership->pending; member != nullptr;
         member = member->next) {
        count += !member->is_spare;
    }
    return count;
}

uint32_t shoal_membership_count_admissible(const shoal_membership *membership,
                                           uint32_t remaining_count)
{
    return (uint32_t)shoal_min(shoal_membership_count_joining(membership),
                               membership->options.max_size - remaining_count);
}

/* Orders members by RANK, with the spares last. */
static int compare_pending(const shoal_member_record *a, const shoal_member_record *b)
{
    if (a->is_spare != b->is_spare) {
        return a->is_spare - b->is_spare;
    }
    return (a->task_rank > b->task_rank) - (a->task_rank < b->task_rank);
}

/* Moves as many pending members as fit into the view, in order of RANK, and returns their
 * number. */
static uint32_t admit_pending(shoal_membership *membership, uint64_t finished)
{
    uint32_t count = shoal_membership_count_admissible(membership, membership->size);
    DL_SORT(membership->pending, compare_pending);
    for (uint32_t i = 0; i < count && membership->pending != nullptr; i++) {
        shoal_member_record *member = membership->pending;
        DL_DELETE(membership->pending, member);
        shoal_member_record_admit(member, membership->next_id++, membership->now_ms);
        member->joined_later = membership->formed;
        member->admitted_after = finished;
        member->rank = membership->size;
        membership->view[membership->size++] = member;
        membership->scratch_peers[i] = &member->peer;
    }
    membership->pending_count -= count;
    membership->active_count += count;
    return count;
}

void shoal_membership_send_admit(shoal_membership *membership, shoal_member_record *const *members,
                                 uint32_t count, Shoal__Admit *admit)
{
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        membership->scratch_peers[rank] = &membership->view[rank]->peer;
    }
    admit->epoch = membership->epoch;
    admit->must_resume = membership->must_resume;
    admit->peers = membership->scratch_peers;
    admit->n_peers = membership->size;
    const shoal_actions *actions = membership->options.actions;
    actions->admit(actions->context, members, count, admit);
}

void shoal_membership_announce_view(shoal_membership *membership, uint32_t count,
                                    Shoal__Admit *admit)
{
    const shoal_actions *actions = membership->options.actions;
    shoal_member_record *const *joined = membership->view + membership->size - count;
    if (count > 0) {
        shoal_membership_send_admit(membership, joined, count, admit);
        if (membership->options.driver_timeout_ms > 0) {
            shoal_decision_log_set_admit(&membership->decision_log, admit);
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        shoal_actions_record_event(actions, SHOAL_EVENT_MEMBER_JOINED,
                                   joined[i]->joined_later ? SHOAL_LOG_INFO : SHOAL_LOG_DEBUG,
                                   joined[i]->task, "%s has joined", joined[i]->description);
    }
    shoal_actions_record_event(actions, SHOAL_EVENT_VIEW, SHOAL_LOG_DEBUG, nullptr,
                               "view %" PRIu64 " has size %u", membership->epoch, membership->size);
}

void shoal_membership_form_first_view(shoal_membership *membership)
{
    uint32_t count = admit_pending(membership, 0);
    membership->formed = true;
    membership->changed = true;
    shoal_membership_announce_view(membership, count, &(Shoal__Admit)SHOAL__ADMIT__INIT);
}

/* ---- Departures. ---- */

void shoal_membership_record_failure(shoal_membership *membership, shoal_member_record *member)
{
    if (member->failure_order == 0) {
        member->failure_order = ++membership->failure_count;
    }
}

static void broadcast_departure(const shoal_membership *membership, shoal_member_record *member)
{
    Shoal__Departure departure = shoal_member_record_make_departure(member);
    broadcast_to_active(membership, &SHOAL_TO_MEMBER(DEPARTURE, departure, &departure));
}

/* Moves `member` to the departed `state` and ends its stream with `status`. `member->reason`
 * must be set, and its task must still hold a reference. */
static void remove_member(shoal_membership *membership, shoal_member_record *member,
                          shoal_member_state state, const shoal_error *status)
{
    const shoal_actions *actions = membership->options.actions;
    member->state = state;
    member->end_code = status->code;
    member->is_straggler = false;
    member->departed_after_failure = membership->group_error.code != SHOAL_OK;
    membership->changed = true;
    if (member->admitted) {
        membership->active_count--;
        if (state != SHOAL_MEMBER_CANCELLED) {
            broadcast_departure(membership, member);
        }
        shoal_rounds_remove_member(membership, member->peer.member);
    } else {
        DL_DELETE(membership->pending, member);
        membership->pending_count--;
        member->in_membership = false;
    }
    actions->end_stream(actions->context, member->stream, status);
    member->stream = nullptr;

    bool evicted = state == SHOAL_MEMBER_EVICTED;
    shoal_actions_record_event(actions,
                               evicted ? SHOAL_EVENT_MEMBER_EVICTED : SHOAL_EVENT_MEMBER_GONE,
                               evicted ? SHOAL_LOG_WARNING : SHOAL_LOG_DEBUG, member->task, "%s %s",
                               member->description, member->reason);
}

static void remove_failed_member(shoal_membership *membership, shoal_member_record *member,
                                 shoal_member_state state, const char *summary, const char *cause)
{
    if (shoal_member_has_departed(member)) {
        return;
    }
    shoal_text_format(member->reason, sizeof member->reason, "%s: %s", summary, cause);
    shoal_error status;
    shoal_error_set(&status, SHOAL_UNAVAILABLE, "%s %s", member->description, member->reason);
    shoal_membership_record_failure(membership, member);
    remove_member(membership, member, state, &status);
}

void shoal_membership_mark_lost(shoal_membership *membership, shoal_member_record *member)
{
    remove_failed_member(membership, member, SHOAL_MEMBER_LOST, "is lost",
                         "it disconnected without closing the group");
}

void shoal_membership_evict(shoal_membership *membership, shoal_member_record *member,
                            const char *format, ...)
{
    char cause[sizeof member->reason];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    remove_failed_member(membership, member, SHOAL_MEMBER_EVICTED, "was evicted", cause);
}

void shoal_membership_cancel_member(shoal_membership *membership, shoal_member_record *member,
                                    const shoal_error *status)
{
    shoal_text_format(member->reason, sizeof member->reason, SHOAL_CANCELLATION_PREFIX "%s",
                      status->message);
    remove_member(membership, member, SHOAL_MEMBER_CANCELLED, status);
}

void shoal_membership_reject_joins(shoal_membership *membership, const shoal_error *join_error)
{
    if (membership->join_error.code != join_error->code) {
        shoal_error_copy(&membership->join_error, join_error);
        membership->changed = true;
    }
    shoal_error spare_status;
    shoal_error_set(&spare_status, SHOAL_CANCELLED, SHOAL_UNUSED_SPARE_MESSAGE);
    while (membership->pending != nullptr) {
        shoal_member_record *member = membership->pending;
        shoal_membership_cancel_member(membership, member,
                                       member->is_spare ? &spare_status : join_error);
    }
}

void shoal_membership_cancel_all(shoal_membership *membership, const shoal_error *status)
{
    shoal_membership_reject_joins(membership, status);
    shoal_rounds_clear(membership);
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        if (membership->view[rank]->state == SHOAL_MEMBER_ACTIVE) {
            shoal_membership_cancel_member(membership, membership->view[rank], status);
        }
    }
}

static void receive_leave(shoal_membership *membership, shoal_member_record *member,
                          const Shoal__Leave *leave)
{
    const Shoal__Report *report = leave->report;
    if (report != nullptr && member->admitted && report->epoch == membership->epoch) {
        shoal_max_progress_update(&membership->max_progress, report);
    }
    bool aborted = leave->code != SHOAL_OK;
    member->aborted_by_program = leave->aborted_by_program;
    shoal_text_format(member->reason, sizeof member->reason, "has left%s%s", aborted ? ": " : "",
                      aborted ? leave->message : "");
    if (leave->code == SHOAL_DATA_LOSS && member->admitted && !membership->is_resumable) {
        shoal_error_set(&membership->group_error, SHOAL_DATA_LOSS, SHOAL_STATE_LOST_MESSAGE);
    }
    shoal_error status;
    status.code = SHOAL_OK;
    status.message[0] = '\0';
    remove_member(membership, member, aborted ? SHOAL_MEMBER_ABORTED : SHOAL_MEMBER_LEFT, &status);
}

void shoal_membership_change_view(shoal_membership *membership, Shoal__Decision *decision)
{
    uint32_t size = 0;
    decision->lost = membership->scratch_ids;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        shoal_member_record *member = membership->view[rank];
        if (member->state == SHOAL_MEMBER_ACTIVE) {
            member->rank = size;
            membership->view[size++] = member;
            continue;
        }
        decision->lost[decision->n_lost++] = member->peer.member;
        member->dropped_epoch = membership->epoch + 1;
        if (member->state == SHOAL_MEMBER_CANCELLED) {
            shoal_member_record_release_from_membership(member);
        } else {
            DL_APPEND(membership->uncovered_members, member);
        }
    }
    membership->size = size;
    membership->epoch++;
    if (decision->at_sync) {
        decision->n_joined = admit_pending(membership, decision->finished);
        decision->joined = membership->scratch_peers;
        membership->sync_requested = false;
    }
}

/* Returns whichever failed first. `earliest` may be null, and is returned unless `member` failed.
 */
static const shoal_member_record *select_earlier_failure(const shoal_member_record *earliest,
                                                         const shoal_member_record *member)
{
    bool is_earlier = earliest == nullptr || member->failure_order < earliest->failure_order;
    return member->failed && is_earlier ? member : earliest;
}

const shoal_member_record *
shoal_membership_find_uncovered_failure(const shoal_membership *membership)
{
    const shoal_member_record *earliest = nullptr;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        earliest = select_earlier_failure(earliest, membership->view[rank]);
    }
    for (const shoal_member_record *member = membership->uncovered_members; member != nullptr;
         member = member->next) {
        if (!member->was_killed || member->dropped_epoch > membership->kill_covered_epoch) {
            earliest = select_earlier_failure(earliest, member);
        }
    }
    return earliest;
}

/* ---- Messages and timeouts. ---- */

static void receive_coverage(shoal_membership *membership, const Shoal__Coverage *coverage)
{
    membership->kill_covered_epoch =
        shoal_max(membership->kill_covered_epoch, coverage->kill_epoch);
    /* The list is in order of `dropped_epoch`. */
    shoal_member_record *member;
    while ((member = membership->uncovered_members) != nullptr &&
           member->dropped_epoch <= coverage->any_failure_epoch) {
        DL_DELETE(membership->uncovered_members, member);
        shoal_member_record_release_from_membership(member);
    }
}

void shoal_membership_receive(shoal_membership *membership, shoal_member_record *member,
                              const Shoal__FromMember *message)
{
    member->last_message_ms = membership->now_ms;
    member->may_reconnect = false;
    if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_HEARTBEAT) {
        member->decision_sequence = message->heartbeat->decision_sequence;
        shoal_member_record_apply_heartbeat(member, message->heartbeat, membership->now_ms);
    } else if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_LEAVE) {
        receive_leave(membership, member, message->leave);
    } else if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_REPORT && member->admitted) {
        Shoal__Report report = shoal_resumption_adjust_report(membership, member, message->report);
        shoal_rounds_receive_report(membership, member, &report);
    } else if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_COVERAGE && member->admitted) {
        receive_coverage(membership, message->coverage);
    } else if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_RESUMABLE && member->admitted) {
        membership->is_resumable = message->resumable->is_resumable;
    } else {
        shoal_membership_evict(membership, member, "unexpected message type %d from %s member",
                               message->message_case, member->admitted ? "an active" : "a pending");
    }
}

static bool is_sync_needed(const shoal_membership *membership)
{
    bool is_needed = shoal_membership_count_admissible(membership, membership->active_count) > 0;
    for (uint32_t rank = 0; rank < membership->size && !is_needed; rank++) {
        is_needed = membership->view[rank]->removal_requested &&
                    !shoal_member_has_departed(membership->view[rank]);
    }
    return is_needed && membership->options.elastic && membership->formed &&
           membership->group_error.code == SHOAL_OK;
}

static void request_sync_if_needed(shoal_membership *membership)
{
    if (!membership->sync_requested && is_sync_needed(membership)) {
        membership->sync_requested = true;
        Shoal__SyncRequest request = SHOAL__SYNC_REQUEST__INIT;
        broadcast_to_active(membership, &SHOAL_TO_MEMBER(SYNC_REQUEST, sync_request, &request));
    }
}

/* A request that precedes a loss's Decision is signalled in the retried call, so that a spare joins
 * at the first sync after it. */
void shoal_membership_reconcile(shoal_membership *membership)
{
    if (membership->active_count < membership->size) {
        request_sync_if_needed(membership);
    }
    shoal_rounds_complete_ready(membership);
    request_sync_if_needed(membership);
}

static void check_heartbeat_timeout(shoal_membership *membership, shoal_member_record *member)
{
    uint64_t timeout_ms = membership->options.heartbeat_timeout_ms;
    if (membership->now_ms - member->last_message_ms >= timeout_ms) {
        shoal_membership_evict(membership, member, "no heartbeat for %g s",
                               shoal_to_display_seconds(timeout_ms));
    }
}

void shoal_membership_check_timeouts(shoal_membership *membership)
{
    for (shoal_member_record *member = membership->pending, *next; member != nullptr;
         member = next) {
        next = member->next;
        check_heartbeat_timeout(membership, member);
    }
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        check_heartbeat_timeout(membership, membership->view[rank]);
    }
    shoal_rounds_check_timeouts(membership);
    shoal_stragglers_detect(membership);
    shoal_resumption_trim_log(membership);
}
