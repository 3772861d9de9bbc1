/* A view: the members of a group in one epoch. It is immutable and lives as long as its group, so a
 * shoal_outcome can point into it. */
#ifndef SHOAL_GROUP_CORE_VIEW_H
#define SHOAL_GROUP_CORE_VIEW_H

#include <stdint.h>

constexpr uint32_t SHOAL_NO_RANK = UINT32_MAX;
constexpr uint32_t SHOAL_NO_MEMBER = UINT32_MAX;

typedef struct shoal_view {
    struct shoal_view *previous; /* Owned by this view. */
    uint64_t epoch;
    uint32_t rank; /* The local member's rank. */
    uint32_t size;
    uint32_t lost_count;
    uint32_t *lost;     /* Members of the previous outcome's view that are not in this one. */
    uint32_t members[]; /* Member ids, indexed by rank. */
} shoal_view;

/* Creates the view of `members`, as seen by `own_member`. `lost` is computed against
 * `previous_view`, the view of the last outcome, which may be nullptr. Returns nullptr if
 * allocation fails. */
shoal_view *shoal_view_new(uint64_t epoch, const uint32_t *members, uint32_t size,
                           uint32_t own_member, const shoal_view *previous_view);

/* Frees `view` and the chain of previous views. */
void shoal_view_free(shoal_view *view);

/* Returns the rank of `member`, or SHOAL_NO_RANK if it is not in `view`. */
uint32_t shoal_view_find_rank(const shoal_view *view, uint32_t member);

#endif
