#include "launch/agent/slot_history.h"

#include <stdlib.h>

#include "rpc/protobuf/clone.h"

shoal_code shoal_slot_history_init(shoal_slot_history *history, uint32_t slot_count,
                                   shoal_error *error)
{
    *history = (shoal_slot_history){
        .start_counts = calloc(slot_count, sizeof *history->start_counts),
        .reports = calloc(slot_count, sizeof *history->reports),
    };
    if (history->start_counts == nullptr || history->reports == nullptr) {
        return shoal_fail_memory(error, "the slots' history");
    }
    history->slot_count = slot_count;
    return SHOAL_OK;
}

static void clear_reports(shoal_slot_reports *reports)
{
    shoal__started__free_unpacked(reports->started, nullptr);
    shoal__exited__free_unpacked(reports->exited, nullptr);
    *reports = (shoal_slot_reports){};
}

void shoal_slot_history_destroy(shoal_slot_history *history)
{
    for (uint32_t slot = 0; slot < history->slot_count; slot++) {
        clear_reports(&history->reports[slot]);
    }
    free(history->reports);
    free(history->start_counts);
}

void shoal_slot_history_begin_attempt(shoal_slot_history *history, uint32_t slot)
{
    if (slot < history->slot_count) {
        history->start_counts[slot]++;
        clear_reports(&history->reports[slot]);
    }
}

void shoal_slot_history_add_started(shoal_slot_history *history, const Shoal__Started *started)
{
    Shoal__Started **entry = &history->reports[started->slot].started;
    *entry = shoal_proto_clone(&started->base);
    history->is_incomplete |= *entry == nullptr;
}

void shoal_slot_history_add_exited(shoal_slot_history *history, const Shoal__Exited *exited)
{
    Shoal__Exited **entry = &history->reports[exited->slot].exited;
    *entry = shoal_proto_clone(&exited->base);
    history->is_incomplete |= *entry == nullptr;
}
