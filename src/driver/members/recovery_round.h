/* Recovery rounds, each from a group's first Report to its Decision. proto/member.proto
 * describes the protocol. */
#ifndef SHOAL_DRIVER_MEMBERS_RECOVERY_ROUND_H
#define SHOAL_DRIVER_MEMBERS_RECOVERY_ROUND_H

#include "driver/members/membership.h"

/* The limit on open rounds. A member whose Report would exceed it is evicted. */
constexpr uint32_t SHOAL_ROUNDS_MAX = 16384;

/* Raises `max_progress` to `report->finished`, and keeps a copy of that call's result. */
void shoal_max_progress_update(shoal_max_progress *max_progress, const Shoal__Report *report);

/* Records `report`, first opening a round if necessary. Completes the round if no participant is
 * still awaited. */
void shoal_rounds_receive_report(shoal_membership *membership, shoal_member_record *member,
                                 const Shoal__Report *report);

/* Sends Freeze to `member`, which has reconnected, for each round that awaits its reply. */
void shoal_rounds_repeat_freezes(const shoal_membership *membership,
                                 const shoal_member_record *member);

/* Marks member `id` as departed in every open round. */
void shoal_rounds_remove_member(shoal_membership *membership, uint32_t id);

/* Completes every round in which no participant is still awaited. */
void shoal_rounds_complete_ready(shoal_membership *membership);

/* Evicts members that have not replied to Freeze in time, and times out syncs. */
void shoal_rounds_check_timeouts(shoal_membership *membership);

/* Returns how long other members have waited at a sync for `member`, or 0 if none is waiting. */
uint64_t shoal_rounds_get_sync_wait_ms(const shoal_membership *membership,
                                       const shoal_member_record *member);

/* Discards all open rounds without a Decision. */
void shoal_rounds_clear(shoal_membership *membership);

#endif
