/* The state that a group shares with the driver client's thread: events from the driver, statistics
 * for heartbeats, and point-to-point failures to include in the next Report. */
#ifndef SHOAL_GROUP_CONTROL_CONTROL_STATE_H
#define SHOAL_GROUP_CONTROL_CONTROL_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "group/connect/peer_table.h"
#include "group/control/call_stats.h"
#include "group/core/view.h"
#include "rpc/protobuf/unpack.h"

typedef enum shoal_wakeup_reason {
    SHOAL_WAKEUP_EVENT,      /* shoal_control_state_poll may return a new event. */
    SHOAL_WAKEUP_CONNECTION, /* The connector has queued a connection for this group. */
    SHOAL_WAKEUP_CLEANUP,    /* The periodic timer for releasing unused resources expired. */
} shoal_wakeup_reason;

/* Events that the group has yet to process. Any thread may post one. */
typedef struct shoal_driver_events {
    /* Set if an event may be pending. A call that reads false needs no other check. */
    atomic_bool has_pending;

    /* Once `halted` is set, `halt_error` is immutable and every call fails with it. */
    atomic_bool halted;
    shoal_error halt_error;

    pthread_mutex_t lock; /* Guards the fields below, and the setting of `halted`. */
    bool freeze_requested;
    const Shoal__Decision *decision;
    shoal_proto_arena decision_arena;
} shoal_driver_events;

/* Written by the p2p queue, and reported to the driver by the collective runner. */
typedef struct shoal_p2p_failure {
    _Atomic uint64_t timed_out_ms;     /* The wait of a send or receive that timed out, or 0. */
    const shoal_peer *_Atomic suspect; /* A live peer whose p2p link failed, or nullptr. */
} shoal_p2p_failure;

typedef struct shoal_control_state {
    uint64_t group;               /* 0 for the job's group. */
    const shoal_view *fixed_view; /* The view of a subgroup, or nullptr. */
    shoal_peer_table *peer_table;

    /* Wakes the group. Called from any thread. */
    void (*notify)(struct shoal_control_state *control, shoal_wakeup_reason reason);

    _Atomic uint64_t timeout_ms; /* The maximum wait for another member. */
    shoal_group_stats stats;
    shoal_p2p_failure p2p_failure;
    shoal_driver_events events;
    atomic_bool aborted_by_program; /* Set by shoal_group_abort, and reported in the Leave. */

    struct shoal_control_state *prev, *next; /* The driver client's list of groups. */
} shoal_control_state;

/* A snapshot of a group's events. */
typedef struct shoal_pending_events {
    bool halted;
    bool freeze_requested;             /* The member must freeze and send a Report. */
    const Shoal__Decision *decision;   /* Valid until shoal_control_state_clear_decision. */
    shoal_peer_state worst_peer_state; /* Among the members of the polled view. */
} shoal_pending_events;

/* Returns the pending events without consuming them, and clears `has_pending` if there are none. */
shoal_pending_events shoal_control_state_poll(shoal_control_state *control, const shoal_view *view);

/* Sets `has_pending` and wakes the group, as the next three functions also do. */
void shoal_control_state_signal(shoal_control_state *control);
void shoal_control_state_request_freeze(shoal_control_state *control);

/* Takes ownership of `*arena`, which holds `decision`, unless a decision is already pending. */
void shoal_control_state_post_decision(shoal_control_state *control,
                                       const Shoal__Decision *decision, shoal_proto_arena *arena);

/* Makes all calls fail with `cause`. Has no effect if the group is already halted. */
void shoal_control_state_halt(shoal_control_state *control, const shoal_error *cause);

/* Frees the pending decision, if there is one. */
void shoal_control_state_clear_decision(shoal_control_state *control);

#endif
