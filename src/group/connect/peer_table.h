/* The address and liveness of every member that the driver has announced. Thread-safe. */
#ifndef SHOAL_GROUP_CONNECT_PEER_TABLE_H
#define SHOAL_GROUP_CONNECT_PEER_TABLE_H

#include <pthread.h>
#include <stdatomic.h>

#include "group/connect/peer_address.h"

/* In order of increasing severity. */
typedef enum shoal_peer_state {
    SHOAL_PEER_ALIVE,
    SHOAL_PEER_LEFT,         /* Closed its group normally. */
    SHOAL_PEER_DISCONNECTED, /* Its process exited, or its driver stream ended. */
    SHOAL_PEER_EVICTED,      /* May still be running; its data must be ignored. */
} shoal_peer_state;

/* Valid until the table is cleared. */
typedef struct shoal_peer {
    uint32_t member;
    shoal_peer_address peer_address;
    char name[160]; /* "member 2 (worker 2, pid 7 on a)" */
    _Atomic shoal_peer_state state;
    char reason[160]; /* Written before `state`. A predicate that follows `name`: "has left". */
} shoal_peer;

typedef struct shoal_peer_table {
    pthread_mutex_t lock;
    shoal_peer **peers; /* Indexed by member id; nullptr for unknown ids. */
    size_t capacity;
} shoal_peer_table;

#define SHOAL_PEER_TABLE_INITIALIZER {.lock = PTHREAD_MUTEX_INITIALIZER}

/* Adds those of `peers` that are not yet in `table`. */
[[nodiscard]] shoal_code shoal_peer_table_add(shoal_peer_table *table, Shoal__Peer *const *peers,
                                              size_t count, shoal_error *error);

/* Records `departure`, unless the member is unknown or has already departed. */
void shoal_peer_table_mark_departed(shoal_peer_table *table, const Shoal__Departure *departure);

/* Returns nullptr if `member` is unknown. */
const shoal_peer *shoal_peer_table_find(shoal_peer_table *table, uint32_t member);

/* Returns the most severe state among `members`. */
shoal_peer_state shoal_peer_table_get_worst_state(shoal_peer_table *table, const uint32_t *members,
                                                  uint32_t count);

void shoal_peer_table_clear(shoal_peer_table *table);

#endif
