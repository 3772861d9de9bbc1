/* The membership of the job's group: pending members, the current view, and departures. It is
 * independent of tasks and restarts. The job reads its fields and calls the functions below. */
#ifndef SHOAL_DRIVER_MEMBERS_MEMBERSHIP_H
#define SHOAL_DRIVER_MEMBERS_MEMBERSHIP_H

#include "driver/members/decision_log.h"
#include "driver/members/member_record.h"

/* The id of the group of all members, as opposed to a subgroup. */
constexpr uint64_t SHOAL_JOB_GROUP = 0;

/* The bindings recognize a removal by this suffix, and print no traceback for it. */
#define SHOAL_REMOVAL_SUFFIX "this task is no longer needed"
#define SHOAL_SCALED_DOWN_MESSAGE "the job was scaled down, and " SHOAL_REMOVAL_SUFFIX
/* The bindings recognize this message, and print nothing for it. */
#define SHOAL_UNUSED_SPARE_MESSAGE "this spare was not used, and " SHOAL_REMOVAL_SUFFIX
#define SHOAL_STATE_LOST_MESSAGE "data loss: no surviving member has the state"

typedef struct shoal_recovery_round shoal_recovery_round;

/* The latest call that any member of a group has reported finished. */
typedef struct shoal_max_progress {
    uint64_t finished;
    ProtobufCBinaryData result; /* An owned copy of that Report's `result`. */
    bool out_of_memory;         /* Copying a Report's data failed. */
} shoal_max_progress;

typedef struct shoal_membership_options {
    const shoal_actions *actions;
    bool elastic;
    uint32_t min_size;
    uint32_t max_size;
    uint64_t heartbeat_interval_ms;
    uint64_t heartbeat_timeout_ms;
    uint64_t timeout_ms;
    uint64_t driver_timeout_ms;
    uint64_t term;
} shoal_membership_options;

typedef struct shoal_membership {
    shoal_membership_options options;
    uint64_t now_ms; /* The job sets it before each call. */
    bool changed;    /* A member joined or departed, or a round changed. The job clears it. */

    shoal_member_record *pending;
    uint32_t pending_count;
    uint64_t last_join_ms;

    bool formed;
    uint64_t epoch;
    /* By rank, and so by id. Departed members remain until the next Decision. */
    shoal_member_record **view;
    uint32_t size;
    uint32_t active_count;
    uint32_t next_id;
    bool sync_requested;

    /* Members that were dropped from the view, and whose work no Coverage has taken over yet. Like
     * the members of the last view, they determine the job's result. */
    shoal_member_record *uncovered_members;
    uint64_t kill_covered_epoch; /* The highest Coverage.kill_epoch. */

    shoal_max_progress max_progress; /* Of the job's group, in this epoch. */
    shoal_recovery_round *rounds;    /* Hash table of open rounds, by group id. */
    shoal_decision_log decision_log;
    bool below_min_size; /* A sync's Decision is deferred for lack of members. */
    uint64_t below_min_size_since_ms;
    uint64_t failure_count;

    bool is_resumable; /* The latest Resumable message. */
    bool must_resume;  /* Admit.must_resume. */

    shoal_error join_error;  /* Not OK once joins are rejected. */
    shoal_error group_error; /* Not OK once the group has failed or lost its state. */

    /* When a call of the job's group or of a subgroup last timed out, and how long it had waited.
     */
    uint64_t timed_out_at_ms;
    uint64_t timed_out_wait_ms;

    /* Storage for the repeated fields of one message; `max_size` elements each. */
    uint32_t *scratch_ids;
    Shoal__Peer **scratch_peers;
} shoal_membership;

/* Call shoal_membership_destroy afterwards, even on failure. */
[[nodiscard]] shoal_code shoal_membership_init(shoal_membership *membership,
                                               const shoal_membership_options *options,
                                               shoal_error *error);
void shoal_membership_destroy(shoal_membership *membership);

/* Discards the view so that a new first view can form. No member may be active. Pending members
 * remain, and member ids are not reused. */
void shoal_membership_reset(shoal_membership *membership);

/* Adds `member` as pending, takes a reference to it, and sends JoinAck. Fails with `join_error`
 * if that is set, or if a loopback address would leave two members unable to connect. */
[[nodiscard]] shoal_code shoal_membership_join(shoal_membership *membership,
                                               shoal_member_record *member, shoal_error *error);

/* Handles a message that follows Join. `member` must not have departed, and is evicted if the
 * message is invalid in its state. */
void shoal_membership_receive(shoal_membership *membership, shoal_member_record *member,
                              const Shoal__FromMember *message);

/* Returns the number of pending members that are not spares. */
uint32_t shoal_membership_count_joining(const shoal_membership *membership);

/* Forms the first view from the pending members that are not spares. */
void shoal_membership_form_first_view(shoal_membership *membership);

/* Each ends the member's stream with SHOAL_UNAVAILABLE and broadcasts a Departure. Both do
 * nothing if `member` has already departed. */
void shoal_membership_mark_lost(shoal_membership *membership, shoal_member_record *member);
void shoal_membership_evict(shoal_membership *membership, shoal_member_record *member,
                            const char *format, ...) SHOAL_PRINTF(3, 4);

/* Ends the stream of a pending or removed member with `status`; broadcasts no Departure. */
void shoal_membership_cancel_member(shoal_membership *membership, shoal_member_record *member,
                                    const shoal_error *status);

/* Rejects pending and future joins with `join_error`; stops enforcing `min_size`. Spares get
 * SHOAL_UNUSED_SPARE_MESSAGE instead. */
void shoal_membership_reject_joins(shoal_membership *membership, const shoal_error *join_error);

/* Rejects joins with `status`, discards open rounds, and cancels every active member. */
void shoal_membership_cancel_all(shoal_membership *membership, const shoal_error *status);

/* Completes the rounds that are ready, and broadcasts a SyncRequest if one is needed. */
void shoal_membership_reconcile(shoal_membership *membership);

/* Call once per heartbeat interval. Enforces heartbeat and round timeouts, and detects
 * stragglers. */
void shoal_membership_check_timeouts(shoal_membership *membership);

/* Returns the earliest to fail of the members that failed in work which nobody took over: those of
 * the last view, and `uncovered_members`. Returns null if there is none. */
const shoal_member_record *
shoal_membership_find_uncovered_failure(const shoal_membership *membership);

/* ---- For the other modules in this directory. ---- */

/* Returns the member with `id`, or null if it is not in the view. */
shoal_member_record *shoal_membership_find(const shoal_membership *membership, uint32_t id);

void shoal_membership_send(const shoal_membership *membership, const shoal_member_record *member,
                           const Shoal__ToMember *message);

void shoal_membership_send_join_ack(const shoal_membership *membership,
                                    const shoal_member_record *member);

/* Adds the view to `admit`, and sends that to the `count` members. */
void shoal_membership_send_admit(shoal_membership *membership, shoal_member_record *const *members,
                                 uint32_t count, Shoal__Admit *admit);

/* Gives `member` the next `failure_order`, unless it has one. Call it as soon as the member's
 * failure can make others fail, so that a cause is ordered before its effects. */
void shoal_membership_record_failure(shoal_membership *membership, shoal_member_record *member);

/* Returns how many joining members fit in a view that keeps `remaining_count` members. */
uint32_t shoal_membership_count_admissible(const shoal_membership *membership,
                                           uint32_t remaining_count);

/* Advances the epoch: drops departed members and, if `decision->at_sync`, admits pending ones.
 * Sets `decision->lost` and `decision->joined`, which are valid until
 * shoal_membership_announce_view. */
void shoal_membership_change_view(shoal_membership *membership, Shoal__Decision *decision);

/* Adds the view to `admit`, sends that to the `count` highest ranks (the members just admitted),
 * and records the events of the view change. */
void shoal_membership_announce_view(shoal_membership *membership, uint32_t count,
                                    Shoal__Admit *admit);

#endif
