/* Builds Heartbeat messages from the statistics of a member's groups. The driver uses them to
 * detect stragglers. */
#ifndef SHOAL_GROUP_CONTROL_HEARTBEAT_H
#define SHOAL_GROUP_CONTROL_HEARTBEAT_H

#include "group/control/control_state.h"

/* Zero-initialize before use. */
typedef struct shoal_heartbeat {
    Shoal__Heartbeat message;
    struct shoal_heartbeat_entry *entries;
    Shoal__Progress **pointers;
    size_t capacity;
    struct shoal_heartbeat_totals {
        uint64_t calls;
        uint64_t bytes;
        uint64_t waited_ns;
    } closed_totals;
} shoal_heartbeat;

/* Returns a message that covers the list `controls`, valid until the next call. If allocation
 * fails, the message has the totals but no per-group entries. */
Shoal__Heartbeat *shoal_heartbeat_build(shoal_heartbeat *heartbeat,
                                        const shoal_control_state *controls, uint64_t now_ms);

/* Adds the counters of a closing group to the totals of all later heartbeats. */
void shoal_heartbeat_add_closed_group(shoal_heartbeat *heartbeat,
                                      const shoal_control_state *control);

void shoal_heartbeat_clear(shoal_heartbeat *heartbeat);

#endif
