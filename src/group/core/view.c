#include "group/core/view.h"

#include <stdlib.h>
#include <string.h>

shoal_view *shoal_view_new(uint64_t epoch, const uint32_t *members, uint32_t size,
                           uint32_t own_member, const shoal_view *previous_view)
{
    uint32_t previous_size = previous_view != nullptr ? previous_view->size : 0;
    shoal_view *view = malloc(sizeof *view + (size + previous_size) * sizeof *members);
    if (view == nullptr) {
        return nullptr;
    }
    *view = (shoal_view){.epoch = epoch, .size = size};
    memcpy(view->members, members, size * sizeof *members);
    view->rank = shoal_view_find_rank(view, own_member);

    /* Survivors keep their order and precede new members, so one pass finds the lost members. */
    view->lost = view->members + size;
    for (uint32_t previous_rank = 0, rank = 0; previous_rank < previous_size; previous_rank++) {
        if (rank < size && members[rank] == previous_view->members[previous_rank]) {
            rank++;
        } else {
            view->lost[view->lost_count++] = previous_view->members[previous_rank];
        }
    }
    return view;
}

void shoal_view_free(shoal_view *view)
{
    while (view != nullptr) {
        shoal_view *previous = view->previous;
        free(view);
        view = previous;
    }
}

uint32_t shoal_view_find_rank(const shoal_view *view, uint32_t member)
{
    if (member < view->size && view->members[member] == member) {
        return member;
    }
    for (uint32_t rank = 0; rank < view->size; rank++) {
        if (view->members[rank] == member) {
            return rank;
        }
    }
    return SHOAL_NO_RANK;
}
