#include "group/transport/transport.h"

#include "base/error.h"

const shoal_peer *shoal_transport_get_peer(const shoal_transport_context *context, uint32_t rank)
{
    return shoal_peer_table_find(context->control->peer_table, context->view->members[rank]);
}

shoal_link_key shoal_transport_make_link_key(const shoal_transport_context *context,
                                             shoal_link_purpose purpose, uint32_t initiator_rank,
                                             uint32_t acceptor_rank)
{
    return (shoal_link_key){context->control->group, context->epoch, purpose,
                            context->view->members[initiator_rank],
                            context->view->members[acceptor_rank]};
}

shoal_code shoal_transport_record_stall(shoal_transport_context *context,
                                        Shoal__Report__Cause cause, uint32_t suspect_rank)
{
    context->stall = (shoal_stall){.cause = cause};
    if (suspect_rank != SHOAL_NO_RANK) {
        context->stall.suspect = context->view->members[suspect_rank];
    }
    return SHOAL_ABORTED;
}

static bool must_abort_wait(shoal_transport_context *context, const shoal_wait_timer *wait,
                            uint32_t linked_rank)
{
    shoal_pending_events events = shoal_control_state_poll(context->control, context->view);
    if (events.halted || events.freeze_requested || events.worst_peer_state == SHOAL_PEER_EVICTED) {
        return true;
    }
    if (linked_rank == SHOAL_NO_RANK) {
        return events.worst_peer_state != SHOAL_PEER_ALIVE;
    }
    return shoal_wait_get_elapsed_ms(wait) > SHOAL_LINGER_MS &&
           shoal_transport_get_peer(context, linked_rank)->state != SHOAL_PEER_ALIVE;
}

shoal_code shoal_transport_check_wait(shoal_transport_context *context, shoal_wait_timer *wait,
                                      uint32_t linked_rank, shoal_error *error)
{
    if (context->control->events.has_pending && must_abort_wait(context, wait, linked_rank)) {
        return shoal_transport_record_stall(context, SHOAL__REPORT__CAUSE__BLOCKED, SHOAL_NO_RANK);
    }
    if (shoal_wait_get_elapsed_ms(wait) >= context->control->timeout_ms) {
        context->stall = (shoal_stall){.cause = SHOAL__REPORT__CAUSE__TIMED_OUT,
                                       .waited_ms = shoal_wait_get_elapsed_ms(wait)};
        return SHOAL_ABORTED;
    }
    return shoal_waiter_check_interrupt(context->waiter, wait, error);
}

shoal_code shoal_transport_wait_for_connection(shoal_transport_context *context,
                                               const shoal_link_key *key,
                                               shoal_peer_connection *out, shoal_error *error)
{
    uint32_t own_member = context->view->members[context->view->rank];
    uint32_t peer = key->initiator == own_member ? key->acceptor : key->initiator;
    shoal_wait_timer wait = {};
    shoal_code code = SHOAL_OK;
    for (;;) {
        /* Read the state first: a connection that the peer completed is queued before its departure
         * is recorded. */
        bool has_departed = shoal_peer_table_get_worst_state(context->control->peer_table, &peer,
                                                             1) != SHOAL_PEER_ALIVE;
        if (shoal_connector_take(context->connector, key, out)) {
            break;
        }
        code = has_departed && key->acceptor == own_member
                   ? shoal_transport_record_stall(context, SHOAL__REPORT__CAUSE__BLOCKED,
                                                  SHOAL_NO_RANK)
                   : shoal_transport_check_wait(context, &wait,
                                                shoal_view_find_rank(context->view, peer), error);
        if (code != SHOAL_OK) {
            break;
        }
        shoal_waiter_poll(context->waiter, &wait, &(struct pollfd){}, 0);
    }
    shoal_waiter_end_wait(context->waiter, &wait);
    return code;
}
