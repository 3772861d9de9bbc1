#include "driver/record/outbox.h"

#include <stddef.h>

#include <utlist.h>

void shoal_outbox_add(shoal_outbox *outbox, shoal_held_action *action)
{
    DL_APPEND(outbox->waiting, action);
    outbox->is_stale = true;
}

bool shoal_outbox_begin_store(shoal_outbox *outbox)
{
    if (!outbox->is_stale || outbox->is_storing) {
        return false;
    }
    *outbox = (shoal_outbox){.is_storing = true, .storing = outbox->waiting};
    return true;
}

static void run_actions(shoal_held_action **list, bool is_cancelled)
{
    while (*list != nullptr) {
        shoal_held_action *action = *list;
        DL_DELETE(*list, action);
        action->run(action, is_cancelled);
    }
}

void shoal_outbox_end_store(shoal_outbox *outbox)
{
    run_actions(&outbox->storing, false);
    outbox->is_storing = false;
}

static void cancel_matching(shoal_held_action **list, const void *stream)
{
    for (shoal_held_action *action = *list, *next; action != nullptr; action = next) {
        next = action->next;
        if (action->stream == stream) {
            DL_DELETE(*list, action);
            action->run(action, true);
        }
    }
}

void shoal_outbox_cancel_stream(shoal_outbox *outbox, const void *stream)
{
    cancel_matching(&outbox->storing, stream);
    cancel_matching(&outbox->waiting, stream);
}

void shoal_outbox_cancel_all(shoal_outbox *outbox)
{
    run_actions(&outbox->storing, true);
    run_actions(&outbox->waiting, true);
}
