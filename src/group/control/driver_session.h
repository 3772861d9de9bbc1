/* What a member keeps so that it can continue with another driver: the messages whose effect that
 * driver may lack, and how many Decisions it has received. No I/O is done here. */
#ifndef SHOAL_GROUP_CONTROL_DRIVER_SESSION_H
#define SHOAL_GROUP_CONTROL_DRIVER_SESSION_H

#include "proto/member.pb-c.h"

/* Initialize it with `{}`. */
typedef struct shoal_driver_session {
    uint64_t decision_sequence;   /* Of the last Decision received. */
    Shoal__FromMember **retained; /* Owned, oldest first. */
    size_t retained_count;
    size_t retained_capacity;
} shoal_driver_session;

/* Keeps a copy of `message` instead of an earlier one of the same type and, for a Report, group.
 * Returns false if allocation fails. */
[[nodiscard]] bool shoal_driver_session_retain(shoal_driver_session *session,
                                               const Shoal__FromMember *message);

/* Drops the Report of `group`, if there is one. */
void shoal_driver_session_drop_report(shoal_driver_session *session, uint64_t group);

/* Drops the Report that `decision` answers, and records its sequence number. */
void shoal_driver_session_record_decision(shoal_driver_session *session,
                                          const Shoal__Decision *decision);

void shoal_driver_session_clear(shoal_driver_session *session);

#endif
