/* The driver's record of one member, created by its Join. */
#ifndef SHOAL_DRIVER_MEMBERS_MEMBER_RECORD_H
#define SHOAL_DRIVER_MEMBERS_MEMBER_RECORD_H

#include <stdint.h>

#include "driver/common/actions.h"
#include "driver/common/spec.h"

/* Progress entries of a Heartbeat beyond this many are ignored. */
constexpr size_t SHOAL_HEARTBEAT_GROUPS_MAX = 1024;

/* The start of the `reason` of a member in the state SHOAL_MEMBER_CANCELLED. */
#define SHOAL_CANCELLATION_PREFIX "was removed: "

typedef enum shoal_member_state {
    SHOAL_MEMBER_PENDING, /* Joined, and blocked in `open` until it is admitted. */
    SHOAL_MEMBER_ACTIVE,
    /* A member in any later state has departed. */
    SHOAL_MEMBER_LEFT,
    SHOAL_MEMBER_ABORTED,
    SHOAL_MEMBER_LOST, /* Its stream ended without a Leave. */
    SHOAL_MEMBER_EVICTED,
    SHOAL_MEMBER_CANCELLED, /* Removed by the driver, without having failed. */
} shoal_member_state;

/* A member's position in one group's call sequence; a copy of a Progress message. */
typedef struct shoal_group_progress {
    uint64_t group;
    uint64_t entered;
    uint64_t waiting_ms;
    char call[32];
    uint32_t *members; /* The call's participants, owned; none for the job's view. */
    size_t member_count;
    bool is_p2p;
} shoal_group_progress;

typedef struct shoal_member_counters {
    uint64_t calls;
    uint64_t bytes;
    uint64_t waited_ms;
    uint64_t active_ms;
} shoal_member_counters;

/* Statistics and progress from a member's heartbeats. */
typedef struct shoal_member_activity {
    uint64_t updated_at_ms;
    shoal_member_counters totals;
    shoal_member_counters window_start; /* `totals` when the rates were last computed. */
    uint64_t window_ms;
    double calls_per_s;
    double bytes_per_s;
    double wait_fraction; /* Moving average of the fraction of time spent waiting. */
    shoal_group_progress *groups;
    size_t group_count;
} shoal_member_activity;

struct shoal_member_record {
    shoal_member_state state;
    void *stream; /* Null while the member is detached, and once it has departed. */
    uint64_t instance_id;
    bool may_reconnect; /* The end of its stream only detaches it. Cleared by its next message. */
    bool has_reconnected;
    uint64_t decision_sequence; /* Of the last Decision that it has acknowledged. */
    const shoal_task *task;     /* Null once the task has released the record. */
    uint32_t task_rank;         /* Its task's RANK. */
    uint64_t last_message_ms;
    shoal_member_activity activity;

    Shoal__Peer peer; /* `peer.member` is valid once `admitted`. */
    Shoal__PeerAddress peer_address;
    bool is_remote;   /* It connected to the driver from another host. */
    bool is_loopback; /* `tcp_address` is unreachable from other hosts. */
    char task_name[80];
    char tcp_address[80];
    char unix_socket[108];
    char host_name[256];
    char description[384]; /* "member 2 (worker 2, pid 7 on a)". */

    bool is_spare; /* It is pending, and may not be admitted yet. */
    bool admitted;
    bool joined_later;       /* It was admitted after the first view. */
    uint64_t admitted_after; /* The last call committed before its admission. */
    uint32_t rank;
    bool removal_requested; /* A scale-down removes it at the next sync. */

    bool is_straggler;     /* Other members are waiting for it to enter a call. */
    bool is_waiting;       /* It has itself waited for SHOAL_STRAGGLER_THRESHOLD_MS. */
    bool straggler_warned; /* A warning has named it since it became a straggler. */
    bool wait_checked;     /* Its wait was covered by that of another member in the same call. */

    char reason[256];            /* Why it departed, as a predicate to follow `description`. */
    shoal_code end_code;         /* The status with which its stream was ended. */
    uint64_t dropped_epoch;      /* The epoch of the first view without it; 0 until then. */
    uint64_t failure_order;      /* See shoal_membership_record_failure; 0 if not recorded. */
    bool departed_after_failure; /* The group had already failed when it departed. */
    bool aborted_by_program;     /* Its program called shoal_group_abort. */
    bool failed;                 /* Its task's attempt was classified as failed. */
    bool was_killed;             /* With `failed`: the cause was outside its program. */
    char failure_summary[SHOAL_FAILURE_SUMMARY_BYTES]; /* With `failed`. */

    bool in_membership; /* The membership holds a reference to the record. */
    struct shoal_member_record *prev, *next;
};

/* Returns a pending record without a name or address, or null if allocation fails. */
shoal_member_record *shoal_member_record_allocate(void);

/* Creates a pending record. Returns SHOAL_INVALID_ARGUMENT if `join->address` is missing or
 * malformed. */
[[nodiscard]] shoal_code shoal_member_record_new(const Shoal__Join *join, shoal_member_record **out,
                                                 shoal_error *error);

/* The task and the membership each hold one reference, and the last release frees the record.
 * shoal_member_record_release_from_task accepts null. */
void shoal_member_record_release_from_task(shoal_member_record *member);
void shoal_member_record_release_from_membership(shoal_member_record *member);

/* Makes `member` active, with member id `id`. */
void shoal_member_record_admit(shoal_member_record *member, uint32_t id, uint64_t now_ms);

/* Updates `member->activity`. Does nothing before the member is admitted. */
void shoal_member_record_apply_heartbeat(shoal_member_record *member,
                                         const Shoal__Heartbeat *heartbeat, uint64_t now_ms);

/* For a member that has departed. The Departure borrows from `member`. */
Shoal__Departure shoal_member_record_make_departure(shoal_member_record *member);
void shoal_member_record_get_final_status(const shoal_member_record *member, shoal_error *status);

static inline bool shoal_member_has_departed(const shoal_member_record *member)
{
    return member->state > SHOAL_MEMBER_ACTIVE;
}

#endif
