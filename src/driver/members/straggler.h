/* Straggler detection from heartbeats. A straggler is a member that another member is blocked
 * on: it has entered fewer calls, is the peer of a blocked send or receive, or has stopped
 * sending heartbeats. */
#ifndef SHOAL_DRIVER_MEMBERS_STRAGGLER_H
#define SHOAL_DRIVER_MEMBERS_STRAGGLER_H

#include "driver/members/membership.h"

/* How long a wait lasts before its stragglers appear in the status, and before a warning. */
constexpr uint64_t SHOAL_STRAGGLER_THRESHOLD_MS = 1000;
constexpr uint64_t SHOAL_STRAGGLER_WARNING_MS = 30000;

/* Returns null if the member's last heartbeat had no entry for `group`. */
const shoal_group_progress *shoal_member_find_progress(const shoal_member_record *member,
                                                       uint64_t group);

/* Recomputes `is_straggler` and `is_waiting` of each member, and warns once per long delay. */
void shoal_stragglers_detect(shoal_membership *membership);

/* A member that is slightly late for every call is never a straggler in a single heartbeat, but
 * it waits much less than its peers. Returns whether `wait_fraction` is that far below the
 * group's `highest_fraction`. */
bool shoal_is_consistently_slow(double wait_fraction, double highest_fraction);

#endif
