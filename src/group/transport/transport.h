/* The interface between the collective runner and the transports, and the helpers that transports
 * share. A transport instance serves one view, and is used only by the owner of the collective
 * queue. */
#ifndef SHOAL_GROUP_TRANSPORT_TRANSPORT_H
#define SHOAL_GROUP_TRANSPORT_TRANSPORT_H

#include "group/connect/connector.h"
#include "group/control/driver_client.h"
#include "group/control/waiter.h"
#include "group/core/collective.h"

/* The reason that a collective stalled, for the Report to the driver. */
typedef struct shoal_stall {
    Shoal__Report__Cause cause;
    uint32_t suspect; /* Member id of the peer, if a link failed. */
    uint64_t waited_ms;
    bool has_result; /* The output is complete, but not committed. */
} shoal_stall;

/* The group's resources that a transport uses. It outlives the transport. */
typedef struct shoal_transport_context {
    const shoal_view *view;
    uint64_t epoch; /* The recovery epoch. In a subgroup it advances while the view is fixed. */
    shoal_control_state *control;
    shoal_driver_client *driver_client; /* nullptr in a standalone group. */
    shoal_connector *connector;
    shoal_waiter *waiter;
    uint64_t heartbeat_timeout_ms; /* A host that is unresponsive for this long is lost. */
    shoal_stall stall;             /* Set when an operation returns SHOAL_ABORTED. */
} shoal_transport_context;

/* The operations of a transport. `state` is the instance that `open` created. */
typedef struct shoal_transport_ops {
    /* Creates an instance for `context->view`. May wait for other members, and returns the same
     * codes as `run`. Sets `*state` only on success. */
    shoal_code (*open)(shoal_transport_context *context, void **state, shoal_error *error);

    /* Runs `collective`, and fills in its summary. Returns:
     *  - SHOAL_OK if it finished, whether or not the summary is valid;
     *  - SHOAL_ABORTED if it stalled, and the driver must decide its outcome;
     *  - any other code if this member cannot continue. */
    shoal_code (*run)(void *state, shoal_collective *collective, shoal_error *error);

    /* Returns the data with which a lagging member can finish the collective that last succeeded in
     * `run` or `adopt_result`. It is valid until the next such success, or `close`.
     *
     * This and `adopt_result` are nullptr if no member can lag without having its output. */
    ProtobufCBinaryData (*get_result)(const void *state);

    /* Finishes the stalled `collective` from another member's `result`. */
    shoal_code (*adopt_result)(void *state, shoal_collective *collective,
                               ProtobufCBinaryData result, shoal_error *error);

    /* Frees the instance. Members that wait for this one, now or later, stall. */
    void (*close)(void *state);
} shoal_transport_ops;

const shoal_peer *shoal_transport_get_peer(const shoal_transport_context *context, uint32_t rank);

static inline uint64_t shoal_transport_get_host_id(const shoal_transport_context *context,
                                                   uint32_t rank)
{
    return shoal_transport_get_peer(context, rank)->peer_address.host_id;
}

shoal_link_key shoal_transport_make_link_key(const shoal_transport_context *context,
                                             shoal_link_purpose purpose, uint32_t initiator_rank,
                                             uint32_t acceptor_rank);

/* Sets `context->stall`, and returns SHOAL_ABORTED. `suspect_rank` may be SHOAL_NO_RANK. */
[[nodiscard]] shoal_code shoal_transport_record_stall(shoal_transport_context *context,
                                                      Shoal__Report__Cause cause,
                                                      uint32_t suspect_rank);

/* Returns SHOAL_OK if a wait may continue, SHOAL_ABORTED on a stall, and SHOAL_CANCELLED on an
 * interrupt. A timeout, a halt, a Freeze and an eviction are always stalls. If `linked_rank` is
 * SHOAL_NO_RANK, so is any departure. Otherwise the wait is on the link to that rank, where data
 * may still be in flight, and only that peer's departure counts, after SHOAL_LINGER_MS. */
[[nodiscard]] shoal_code shoal_transport_check_wait(shoal_transport_context *context,
                                                    shoal_wait_timer *wait, uint32_t linked_rank,
                                                    shoal_error *error);

/* Blocks until the connector has the connection for `key`, and moves it to `*out`. */
[[nodiscard]] shoal_code shoal_transport_wait_for_connection(shoal_transport_context *context,
                                                             const shoal_link_key *key,
                                                             shoal_peer_connection *out,
                                                             shoal_error *error);

#endif
