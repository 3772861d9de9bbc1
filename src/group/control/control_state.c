#include "group/control/control_state.h"

#include "base/error.h"

shoal_pending_events shoal_control_state_poll(shoal_control_state *control, const shoal_view *view)
{
    /* Cleared first, so that an event posted during this function sets it again. */
    control->events.has_pending = false;

    pthread_mutex_lock(&control->events.lock);
    shoal_pending_events events = {control->events.halted, control->events.freeze_requested,
                                   control->events.decision, SHOAL_PEER_ALIVE};
    pthread_mutex_unlock(&control->events.lock);
    const shoal_peer *suspect = control->p2p_failure.suspect;
    events.freeze_requested |= suspect != nullptr && suspect->state == SHOAL_PEER_ALIVE;
    events.worst_peer_state =
        shoal_peer_table_get_worst_state(control->peer_table, view->members, view->size);

    if (events.halted || events.freeze_requested || events.decision != nullptr ||
        events.worst_peer_state != SHOAL_PEER_ALIVE) {
        control->events.has_pending = true;
    }
    return events;
}

void shoal_control_state_signal(shoal_control_state *control)
{
    control->events.has_pending = true;
    control->notify(control, SHOAL_WAKEUP_EVENT);
}

void shoal_control_state_request_freeze(shoal_control_state *control)
{
    pthread_mutex_lock(&control->events.lock);
    control->events.freeze_requested = true;
    pthread_mutex_unlock(&control->events.lock);
    shoal_control_state_signal(control);
}

void shoal_control_state_post_decision(shoal_control_state *control,
                                       const Shoal__Decision *decision, shoal_proto_arena *arena)
{
    pthread_mutex_lock(&control->events.lock);
    /* A second Decision requires a second Report, which is sent only after the first is cleared. */
    if (control->events.decision == nullptr) {
        control->events.freeze_requested = false;
        control->events.decision = decision;
        control->events.decision_arena = *arena;
        *arena = (shoal_proto_arena){};
    }
    pthread_mutex_unlock(&control->events.lock);
    shoal_control_state_signal(control);
}

void shoal_control_state_halt(shoal_control_state *control, const shoal_error *cause)
{
    pthread_mutex_lock(&control->events.lock);
    bool is_first_halt = !control->events.halted;
    if (is_first_halt) {
        shoal_error_copy(&control->events.halt_error, cause);
        control->events.halted = true;
    }
    pthread_mutex_unlock(&control->events.lock);
    if (is_first_halt) {
        shoal_control_state_signal(control);
    }
}

void shoal_control_state_clear_decision(shoal_control_state *control)
{
    pthread_mutex_lock(&control->events.lock);
    control->events.decision = nullptr;
    shoal_proto_arena_clear(&control->events.decision_arena);
    pthread_mutex_unlock(&control->events.lock);
}
