#include "group/control/closed_subgroups.h"

#include <stdlib.h>
#include <string.h>

typedef struct shoal_closed_subgroup {
    Shoal__Report report;
    uint32_t members[]; /* Storage for `report.members`, followed by `report.result`. */
} closed_subgroup;

bool shoal_closed_subgroups_add(shoal_closed_subgroups *closed, const Shoal__Report *report)
{
    size_t members_bytes = report->n_members * sizeof *report->members;
    closed_subgroup *added = malloc(sizeof *added + members_bytes + report->result.len);
    if (added == nullptr) {
        return false;
    }
    added->report = *report;
    added->report.members = memcpy(added->members, report->members, members_bytes);
    added->report.result.data = (uint8_t *)added->members + members_bytes;
    if (report->result.len > 0) {
        memcpy(added->report.result.data, report->result.data, report->result.len);
    }
    closed_subgroup **entry = &closed->entries[closed->added_count++ % SHOAL_CLOSED_SUBGROUPS_MAX];
    free(*entry);
    *entry = added;
    return true;
}

Shoal__Report *shoal_closed_subgroups_find(const shoal_closed_subgroups *closed, uint64_t group)
{
    for (size_t i = 0; i < SHOAL_CLOSED_SUBGROUPS_MAX; i++) {
        if (closed->entries[i] != nullptr && closed->entries[i]->report.group == group) {
            return &closed->entries[i]->report;
        }
    }
    return nullptr;
}

void shoal_closed_subgroups_clear(shoal_closed_subgroups *closed)
{
    for (size_t i = 0; i < SHOAL_CLOSED_SUBGROUPS_MAX; i++) {
        free(closed->entries[i]);
    }
}
