/* A member's stream to the driver, and the event-loop thread that serves it. The job's group and
 * its subgroups share one client. The functions may be called from any other thread. */
#ifndef SHOAL_GROUP_CONTROL_DRIVER_CLIENT_H
#define SHOAL_GROUP_CONTROL_DRIVER_CLIENT_H

#include "group/connect/connector.h"
#include "group/control/control_state.h"
#include "group/control/settings.h"

typedef struct shoal_driver_client shoal_driver_client;

/* The result of joining a job. All pointers are owned by the client. */
typedef struct shoal_join_result {
    const Shoal__JoinAck *join_ack;
    const Shoal__Admit *admit;
    shoal_peer_table *peer_table;
    shoal_connector *connector;
    const atomic_bool *sync_requested;
} shoal_join_result;

/* Joins the job, and blocks until the member is admitted. Later messages from the driver are
 * deferred until the job's group is attached. */
[[nodiscard]] shoal_code shoal_driver_client_open(const shoal_settings *settings,
                                                  shoal_driver_client **out,
                                                  shoal_join_result *join_result,
                                                  shoal_error *error);

/* Reference counting. shoal_driver_client_open returns one reference. */
void shoal_driver_client_retain(shoal_driver_client *self);
void shoal_driver_client_release(shoal_driver_client *self);

/* Start and stop delivering events to `control`, and reporting its statistics in heartbeats. */
void shoal_driver_client_attach(shoal_driver_client *self, shoal_control_state *control);
void shoal_driver_client_detach(shoal_driver_client *self, shoal_control_state *control);

/* Each sends `message`, which is borrowed only for the duration of the call. */
void shoal_driver_client_send_report(shoal_driver_client *self, const Shoal__Report *message);
void shoal_driver_client_send_coverage(shoal_driver_client *self, const Shoal__Coverage *message);

void shoal_driver_client_send_resumable(shoal_driver_client *self, bool is_resumable);

/* Removes the member from the group `final_report->group`, which then receives no more Freeze or
 * Decision messages. `failure` is nullptr for a normal exit. */
void shoal_driver_client_leave(shoal_driver_client *self, const Shoal__Report *final_report,
                               const shoal_error *failure);

/* Blocks until the stream ends, which acknowledges that the member left the job's group, or for a
 * few seconds. If the job has no driver, returns at once, and makes the process's exit wait
 * instead. */
void shoal_driver_client_wait_closed(shoal_driver_client *self);

/* Returns whether the member waits for another driver if it loses this one. */
bool shoal_driver_client_outlives_driver(const shoal_driver_client *self);

/* If the process was suspended for long enough to be evicted, blocks until a pending eviction has
 * been delivered to all attached groups. Otherwise returns immediately. */
void shoal_driver_client_check_lease(shoal_driver_client *self);

#endif
