/* What an agent has received and reported about the latest attempt in each slot, so that it can
 * bring a new driver up to date. */
#ifndef SHOAL_LAUNCH_AGENT_SLOT_HISTORY_H
#define SHOAL_LAUNCH_AGENT_SLOT_HISTORY_H

#include "base/error.h"
#include "proto/agent.pb-c.h"

typedef struct shoal_slot_reports {
    Shoal__Started *started; /* Each is owned, and nullptr until it is reported. */
    Shoal__Exited *exited;
} shoal_slot_reports;

typedef struct shoal_slot_history {
    uint32_t slot_count;
    uint32_t *start_counts; /* For Offer.start_counts. */
    shoal_slot_reports *reports;
    bool is_incomplete; /* An allocation failed. */
} shoal_slot_history;

/* Call shoal_slot_history_destroy afterwards, even on failure. */
[[nodiscard]] shoal_code shoal_slot_history_init(shoal_slot_history *history, uint32_t slot_count,
                                                 shoal_error *error);
void shoal_slot_history_destroy(shoal_slot_history *history);

/* Counts a Start and drops the slot's reports. Ignores a `slot` that is out of range. */
void shoal_slot_history_begin_attempt(shoal_slot_history *history, uint32_t slot);

/* Each copies its message. */
void shoal_slot_history_add_started(shoal_slot_history *history, const Shoal__Started *started);
void shoal_slot_history_add_exited(shoal_slot_history *history, const Shoal__Exited *exited);

#endif
