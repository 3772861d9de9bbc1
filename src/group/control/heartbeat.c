#include "group/control/heartbeat.h"

#include <stdlib.h>
#include <utlist.h>

#include "base/macros.h"

typedef struct shoal_heartbeat_entry {
    Shoal__Progress progress;
    uint32_t peer;
} heartbeat_entry;

static void add_counts(struct shoal_heartbeat_totals *totals, const shoal_control_state *control)
{
    totals->calls += control->stats.collectives.calls + control->stats.p2p.calls;
    totals->bytes += control->stats.collectives.bytes + control->stats.p2p.bytes;
    totals->waited_ns += control->stats.collectives.waited_ns + control->stats.p2p.waited_ns;
}

/* Describes one group, and the call that it is waiting in, if any. A collective takes precedence
 * over a send or receive. */
static void fill_entry(const shoal_control_state *control, uint64_t now_ms, heartbeat_entry *out)
{
    Shoal__Progress *progress = &out->progress;
    shoal__progress__init(progress);
    progress->group = control->group;
    progress->entered = control->stats.collectives.entered;

    const shoal_call_stats *stats = control->stats.collectives.waiting_since_ms != 0
                                        ? &control->stats.collectives
                                        : &control->stats.p2p;
    uint64_t since_ms = stats->waiting_since_ms;
    if (since_ms == 0 || since_ms >= now_ms) {
        return;
    }
    progress->waiting_ms = now_ms - since_ms;
    progress->call = (char *)shoal_call_name(stats->kind);
    progress->is_p2p = stats == &control->stats.p2p;
    if (progress->is_p2p) {
        out->peer = stats->peer;
        progress->members = &out->peer;
        progress->n_members = out->peer != SHOAL_NO_MEMBER;
    } else if (control->fixed_view != nullptr) {
        progress->members = (uint32_t *)control->fixed_view->members;
        progress->n_members = control->fixed_view->size;
    }
}

/* Sets `capacity` to 0 if allocation fails. */
static void reserve_entries(shoal_heartbeat *heartbeat, size_t count)
{
    if (count <= heartbeat->capacity) {
        return;
    }
    shoal_heartbeat_clear(heartbeat);
    heartbeat->entries = malloc(count * sizeof *heartbeat->entries);
    heartbeat->pointers = malloc(count * sizeof *heartbeat->pointers);
    heartbeat->capacity =
        heartbeat->entries != nullptr && heartbeat->pointers != nullptr ? count : 0;
}

Shoal__Heartbeat *shoal_heartbeat_build(shoal_heartbeat *heartbeat,
                                        const shoal_control_state *controls, uint64_t now_ms)
{
    const shoal_control_state *control;
    size_t count;
    DL_COUNT(controls, control, count);
    reserve_entries(heartbeat, count);

    Shoal__Heartbeat *message = &heartbeat->message;
    shoal__heartbeat__init(message);
    message->groups = heartbeat->pointers;
    struct shoal_heartbeat_totals totals = heartbeat->closed_totals;
    for (control = controls; control != nullptr; control = control->next) {
        add_counts(&totals, control);
        if (message->n_groups < heartbeat->capacity) {
            heartbeat_entry *next = &heartbeat->entries[message->n_groups];
            fill_entry(control, now_ms, next);
            totals.waited_ns += next->progress.waiting_ms * 1'000'000;
            message->groups[message->n_groups++] = &next->progress;
        }
    }
    message->calls = totals.calls;
    message->bytes = totals.bytes;
    message->waited_ms = totals.waited_ns / 1'000'000;
    return message;
}

void shoal_heartbeat_add_closed_group(shoal_heartbeat *heartbeat,
                                      const shoal_control_state *control)
{
    add_counts(&heartbeat->closed_totals, control);
}

void shoal_heartbeat_clear(shoal_heartbeat *heartbeat)
{
    free(heartbeat->entries);
    free(heartbeat->pointers);
}
