/* The private definition of shoal_group. Each subdirectory uses only those listed before it:
 *
 *   core/       views, call validation, schedules and the recovery protocol, without I/O
 *   os/         fork handling, shared memory, copies and CPU placement
 *   connect/    peer addresses, authentication and links
 *   control/    the driver client, the state that it shares with a group, and waiting
 *   transport/  the data path of collectives: shared memory or network
 *   progress/   request queues, and running collectives with recovery
 *   p2p/        sends and receives
 *
 * A call passes through blocking_calls.c, submit.c, a progress queue and queue_ops.c, and then
 * reaches the collective runner or p2p. */
#ifndef SHOAL_GROUP_GROUP_H
#define SHOAL_GROUP_GROUP_H

#include "group/p2p/p2p.h"
#include "group/progress/progress_queue.h"
#include "group/progress/sync.h"

struct shoal_group {
    unsigned fork_depth; /* shoal_fork_depth of the process that opened the group. */
    uint32_t member;
    shoal_interrupt interrupt;
    shoal_control_state control;

    pthread_mutex_t lock;
    pthread_cond_t event_posted;                /* Wakes shoal_group_watch. */
    const shoal_view *_Atomic visible_view;     /* The latest view returned to the caller. */
    struct shoal_async_request *async_requests; /* Started, and not yet waited for. */
    struct shoal_subgroup_counter *subgroup_counters;
    bool is_joining; /* The member joined a running job, and has submitted no call. */
    bool must_resume;
    atomic_bool aborted;
    atomic_bool cleanup_due;

    shoal_progress_queue collective_queue;
    shoal_collective_runner runner;
    shoal_sync_state sync;

    shoal_progress_queue p2p_queue;
    shoal_p2p p2p;
};

/* Defined in queue_ops.c. */
extern const shoal_progress_queue_ops shoal_collective_queue_ops;
extern const shoal_progress_queue_ops shoal_p2p_queue_ops;

/* Halts the group with `cause`, and makes the member leave it. Thread-safe. */
void shoal_group_fail(shoal_group *group, const shoal_error *cause);

/* Fails if `group` is nullptr, or if the caller is a forked child of the process that opened it. */
[[nodiscard]] shoal_code shoal_group_check_process(const shoal_group *group, shoal_error *error);

/* Returns whether any non-blocking request is unfinished. */
bool shoal_group_has_unfinished(shoal_group *group);

/* Frees the requests that were never waited for. */
void shoal_group_free_requests(shoal_group *group);

#endif
