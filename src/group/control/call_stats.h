/* Counters that a group's calls write and that heartbeats report to the driver. */
#ifndef SHOAL_GROUP_CONTROL_CALL_STATS_H
#define SHOAL_GROUP_CONTROL_CALL_STATS_H

#include <stdatomic.h>

#include <shoal/group.h>

/* The statistics of one progress queue. Only the queue's owner writes them; any thread may read. */
typedef struct shoal_call_stats {
    _Atomic uint64_t entered;          /* Sequence number of the last collective entered. */
    _Atomic uint64_t calls;            /* Calls completed successfully. */
    _Atomic uint64_t bytes;            /* Total payload of those calls. */
    _Atomic uint64_t waited_ns;        /* Total duration of completed waits. */
    _Atomic uint64_t waiting_since_ms; /* Start of the current wait once it has slept, else 0. */
    _Atomic shoal_call_kind kind;      /* Kind of the current call. */
    _Atomic uint32_t peer;             /* Member id of a p2p call's peer, or SHOAL_NO_MEMBER. */
} shoal_call_stats;

typedef struct shoal_group_stats {
    shoal_call_stats collectives;
    shoal_call_stats p2p;
} shoal_group_stats;

/* Adds `amount` to a counter that has a single writer, without a locked instruction. */
static inline void shoal_counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

#endif
