/* The Reports that a recovery round has collected, and the Decision derived from them. */
#ifndef SHOAL_DRIVER_MEMBERS_DECISION_H
#define SHOAL_DRIVER_MEMBERS_DECISION_H

#include "base/hash_table.h"
#include "driver/members/membership.h"

typedef enum shoal_participant_state {
    SHOAL_PARTICIPANT_AWAITED,
    SHOAL_PARTICIPANT_REPORTED,
    SHOAL_PARTICIPANT_DEPARTED, /* The member has departed, or has closed the subgroup. */
} shoal_participant_state;

/* One member's entry in a round, with the fields of its Report. */
typedef struct shoal_participant {
    uint32_t id;
    shoal_participant_state state;
    Shoal__Report__Cause cause;
    uint64_t entered;
    uint64_t finished;
    bool has_result;
    uint32_t suspect;
    uint32_t failed_link_count;
    bool unresponsive; /* It was evicted for not replying to Freeze. */
} shoal_participant;

/* The timeout that the round will report, unless the call commits. */
typedef struct shoal_round_timeout {
    bool occurred;
    bool at_sync; /* Detected by the driver, for members that reported AT_SYNC. */
    uint32_t id;  /* The member that reported the timeout. Not set if `at_sync`. */
    uint64_t entered;
    uint64_t finished;
    uint64_t waited_ms;
    char call[32];
} shoal_round_timeout;

struct shoal_recovery_round {
    uint64_t group;
    uint64_t epoch;
    uint64_t opened_at_ms;
    bool frozen; /* Freeze has been sent: the round is a recovery, not just a sync. */
    uint64_t reply_deadline_ms;
    shoal_round_timeout timeout;
    shoal_max_progress max_progress; /* For subgroups; see shoal_round_get_max_progress. */
    uint64_t *state_sizes;
    size_t state_count;
    UT_hash_handle hh;
    uint32_t awaited_count;
    uint32_t participant_count;
    shoal_participant participants[]; /* Sorted by id. */
};

/* Returns null if member `id` is not a participant of `round`. */
shoal_participant *shoal_round_find_participant(shoal_recovery_round *round, uint32_t id);

/* Returns the round's own record for a subgroup, and the membership's for the job's group, where
 * a Leave can update it while no round is open. */
shoal_max_progress *shoal_round_get_max_progress(shoal_membership *membership,
                                                 shoal_recovery_round *round);

/* Returns whether `member`, having finished call `finished`, has the training state. A member
 * that joined later has it only after its first call, which transfers the state. */
bool shoal_member_has_state(const shoal_member_record *member, uint64_t finished);

/* Decides a round in which no participant is awaited: changes the view, and sends the Decision
 * and any Admit messages. Returns false, leaving the round open, if the view would be below
 * `min_size`. */
bool shoal_decision_deliver(shoal_membership *membership, shoal_recovery_round *round);

#endif
