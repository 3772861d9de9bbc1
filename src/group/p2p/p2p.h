/* A group's sends and receives. They advance concurrently, independently of collectives, and
 * continue across view changes. Only the owner of the p2p queue may use this state. */
#ifndef SHOAL_GROUP_P2P_P2P_H
#define SHOAL_GROUP_P2P_P2P_H

#include "group/control/control_state.h"
#include "group/p2p/p2p_peer.h"

typedef struct shoal_p2p {
    shoal_p2p_context context;
    shoal_control_state *control;
    bool elastic;

    shoal_p2p_peer **peers; /* Indexed by member id, and created on demand. */
    size_t capacity;
    struct pollfd *fds; /* Two per peer, and one for the waiter. */
    size_t fd_capacity;
    uint64_t pass;           /* Counts passes over the active requests. */
    uint64_t released_epoch; /* The peers lost up to this epoch have been freed. */

    /* Valid during shoal_p2p_advance. */
    const shoal_request *awaited_request;
    shoal_wait_timer wait;
} shoal_p2p;

/* Validates the arguments of a send or receive that is submitted in `view`. */
[[nodiscard]] shoal_code shoal_p2p_check_call(const shoal_group_call *call, const shoal_view *view,
                                              shoal_error *error);

/* Implements shoal_progress_queue_ops.advance. Fails only if this member cannot continue, and the
 * caller must then halt the group. */
[[nodiscard]] shoal_code shoal_p2p_advance(shoal_p2p *p2p, const shoal_request *awaited_request,
                                           shoal_error *error);

/* Closes the links of departed members that have no more data to deliver. Also frees all state,
 * including unreceived messages, of the members lost up to `oldest_view`, which no call can address
 * any longer. */
void shoal_p2p_release_departed(shoal_p2p *p2p, const shoal_view *oldest_view);

void shoal_p2p_clear(shoal_p2p *p2p);

#endif
