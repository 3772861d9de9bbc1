#include "driver/members/decision_log.h"

#include <stdlib.h>

#include "base/array.h"
#include "rpc/protobuf/clone.h"

/* Takes ownership of `entry`, which is null after a failure. */
static bool append_entry(shoal_decision_log *log, Shoal__LoggedDecision *entry)
{
    if (entry == nullptr || entry->decision == nullptr ||
        !SHOAL_ARRAY_RESERVE(log->entries, log->capacity, log->count + 1)) {
        shoal__logged_decision__free_unpacked(entry, nullptr);
        return false;
    }
    log->entries[log->count++] = entry;
    return true;
}

/* Takes ownership of `admit`, which is null after a failure. */
static bool replace_admit(shoal_decision_log *log, Shoal__Admit *admit)
{
    shoal__admit__free_unpacked(log->last_admit, nullptr);
    log->last_admit = admit;
    return admit != nullptr;
}

void shoal_decision_log_add(shoal_decision_log *log, const Shoal__LoggedDecision *entry)
{
    log->is_incomplete |= !append_entry(log, shoal_proto_clone(&entry->base));
}

void shoal_decision_log_set_admit(shoal_decision_log *log, const Shoal__Admit *admit)
{
    Shoal__Admit without_peers = *admit;
    without_peers.n_peers = 0;
    log->is_incomplete |= !replace_admit(log, shoal_proto_clone(&without_peers.base));
}

bool shoal_decision_log_restore_entry(shoal_decision_log *log, const uint8_t *data,
                                      size_t size_bytes)
{
    return append_entry(log, shoal__logged_decision__unpack(nullptr, size_bytes, data));
}

bool shoal_decision_log_restore_admit(shoal_decision_log *log, const uint8_t *data,
                                      size_t size_bytes)
{
    return replace_admit(log, shoal__admit__unpack(nullptr, size_bytes, data));
}

void shoal_decision_log_filter(shoal_decision_log *log,
                               bool (*is_needed)(void *context, const Shoal__LoggedDecision *entry),
                               void *context)
{
    size_t kept_count = 0;
    for (size_t i = 0; i < log->count; i++) {
        if (is_needed(context, log->entries[i])) {
            log->entries[kept_count++] = log->entries[i];
        } else {
            shoal__logged_decision__free_unpacked(log->entries[i], nullptr);
        }
    }
    log->count = kept_count;
}

void shoal_decision_log_clear(shoal_decision_log *log)
{
    for (size_t i = 0; i < log->count; i++) {
        shoal__logged_decision__free_unpacked(log->entries[i], nullptr);
    }
    free(log->entries);
    shoal__admit__free_unpacked(log->last_admit, nullptr);
    *log = (shoal_decision_log){.last_sequence = log->last_sequence};
}
