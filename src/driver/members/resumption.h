/* Members that reconnect: what the driver retains for them, and repeats to them. proto/member.proto
 * describes the protocol. */
#ifndef SHOAL_DRIVER_MEMBERS_RESUMPTION_H
#define SHOAL_DRIVER_MEMBERS_RESUMPTION_H

#include "driver/members/decision.h"

/* Logs the Decision of `round` for the participants that reported, and sets its `sequence`. Does
 * nothing in a job that cannot outlive its driver. */
void shoal_resumption_log_decision(shoal_membership *membership, shoal_recovery_round *round,
                                   Shoal__Decision *decision);

/* Drops the Decisions that each recipient has acknowledged or no longer needs. */
void shoal_resumption_trim_log(shoal_membership *membership);

/* Makes `stream` that of `member`, which has not departed, and sends what `join` shows that it may
 * have missed. */
void shoal_resumption_attach(shoal_membership *membership, shoal_member_record *member,
                             const Shoal__Join *join, void *stream);

/* Returns `report` as it must be recorded, given that `member` may have been without a driver. */
Shoal__Report shoal_resumption_adjust_report(const shoal_membership *membership,
                                             const shoal_member_record *member,
                                             const Shoal__Report *report);

#endif
