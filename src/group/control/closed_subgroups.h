/* The final Reports of a member's closed subgroups. Other members may still be in a subgroup's last
 * call, and need the Report for recovery. */
#ifndef SHOAL_GROUP_CONTROL_CLOSED_SUBGROUPS_H
#define SHOAL_GROUP_CONTROL_CLOSED_SUBGROUPS_H

#include "proto/member.pb-c.h"

/* Only the latest are kept. */
constexpr size_t SHOAL_CLOSED_SUBGROUPS_MAX = 64;

/* Initialize it with `{}`. */
typedef struct shoal_closed_subgroups {
    struct shoal_closed_subgroup *entries[SHOAL_CLOSED_SUBGROUPS_MAX]; /* A ring buffer. */
    size_t added_count;
} shoal_closed_subgroups;

/* Copies `report`. Returns false if allocation fails. */
[[nodiscard]] bool shoal_closed_subgroups_add(shoal_closed_subgroups *closed,
                                              const Shoal__Report *report);

/* Returns the final Report of `group`, or nullptr. */
Shoal__Report *shoal_closed_subgroups_find(const shoal_closed_subgroups *closed, uint64_t group);

void shoal_closed_subgroups_clear(shoal_closed_subgroups *closed);

#endif
