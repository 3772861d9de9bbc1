/* The Decisions that a member may not have received, and the last Admit. They are part of the
 * driver's record, so that a member that reconnects gets the same answer as its peers did. */
#ifndef SHOAL_DRIVER_MEMBERS_DECISION_LOG_H
#define SHOAL_DRIVER_MEMBERS_DECISION_LOG_H

#include "proto/member.pb-c.h"

/* Initialize it with `{}`. It owns its messages. */
typedef struct shoal_decision_log {
    uint64_t last_sequence;
    Shoal__LoggedDecision **entries; /* Oldest first. */
    size_t count;
    size_t capacity;
    Shoal__Admit *last_admit; /* Without peers. Null before the first. */
    bool is_incomplete;       /* An allocation failed, so the job can have no record. */
} shoal_decision_log;

/* Each copies its message. */
void shoal_decision_log_add(shoal_decision_log *log, const Shoal__LoggedDecision *entry);
void shoal_decision_log_set_admit(shoal_decision_log *log, const Shoal__Admit *admit);

/* The same for serialized messages. They return false if one is invalid or allocation fails. */
[[nodiscard]] bool shoal_decision_log_restore_entry(shoal_decision_log *log, const uint8_t *data,
                                                    size_t size_bytes);
[[nodiscard]] bool shoal_decision_log_restore_admit(shoal_decision_log *log, const uint8_t *data,
                                                    size_t size_bytes);

/* Removes the entries for which `is_needed` returns false. */
void shoal_decision_log_filter(shoal_decision_log *log,
                               bool (*is_needed)(void *context, const Shoal__LoggedDecision *entry),
                               void *context);

/* Frees all messages, and keeps `last_sequence`. */
void shoal_decision_log_clear(shoal_decision_log *log);

#endif
