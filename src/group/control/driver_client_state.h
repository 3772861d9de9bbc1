/* The state shared by driver_client.c, which has the functions that other threads call, and
 * driver_stream.c, which runs the stream on the client's own thread. */
#ifndef SHOAL_GROUP_CONTROL_DRIVER_CLIENT_STATE_H
#define SHOAL_GROUP_CONTROL_DRIVER_CLIENT_STATE_H

#include "control/reconnector.h"
#include "group/control/closed_subgroups.h"
#include "group/control/driver_client.h"
#include "group/control/driver_session.h"
#include "group/control/heartbeat.h"

/* The Join that each connection repeats, and the storage for its fields. */
typedef struct shoal_join_request {
    Shoal__Join join;
    Shoal__PeerAddress advertised;
    shoal_peer_address local;
    char role[128];
    char tcp_address[SHOAL_ADDRESS_TEXT_BYTES];
    char host_name[SHOAL_HOST_TEXT_BYTES];
} shoal_join_request;

struct shoal_driver_client {
    atomic_uint reference_count;
    shoal_loop *loop;
    shoal_secret secret;
    shoal_encryption encryption;
    shoal_peer_table peer_table;
    atomic_bool sync_requested;

    /* Before this time the driver cannot have evicted the member for missing heartbeats. */
    _Atomic uint64_t lease_expiry_ms;

    /* Written by the loop thread under `lock`. Other threads wait for them on `changed`. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const Shoal__Admit *admit; /* nullptr until the member is admitted. */
    Shoal__JoinAck join_ack;   /* The first one. */
    bool is_connected;         /* The current connection has had its JoinAck. */
    bool ended;
    shoal_error end_status;

    /* The remaining fields are used only on the loop thread. */
    const shoal_settings *settings; /* Valid until the member is admitted. */
    shoal_reconnector *driver;      /* nullptr once `ended`. */
    int socket; /* The stream's socket while it is fork-guarded, otherwise -1. */
    shoal_connector *connector;
    shoal_join_request request;
    shoal_driver_session session;
    shoal_proto_arena admit_arena;
    bool is_paused; /* The member is admitted, and the job's group is not yet attached. */
    uv_timer_t timer;
    shoal_heartbeat heartbeat;
    uint64_t last_heartbeat_ms;
    uint64_t next_cleanup_ms;
    shoal_control_state *controls;
    bool leave_sent;
    shoal_closed_subgroups closed;
};

/* ---- driver_stream.c. These run on the loop thread. ---- */

/* Starts to connect. A failure ends the client. */
void shoal_driver_stream_open(shoal_driver_client *self);

/* Closes the stream, wakes the waiting threads, and halts every attached group with `cause`. */
void shoal_driver_stream_close(shoal_driver_client *self, const shoal_error *cause);

/* Sends `message` if there is a driver and the member has not left. */
void shoal_driver_stream_send(shoal_driver_client *self, const Shoal__FromMember *message);

/* The same, and repeats it to later drivers for as long as driver_session.h retains it. */
void shoal_driver_stream_send_reliably(shoal_driver_client *self, const Shoal__FromMember *message);

void shoal_driver_stream_send_heartbeat(shoal_driver_client *self);

/* Returns the attached group with the id `group`, or nullptr. */
shoal_control_state *shoal_driver_stream_find_control(shoal_driver_client *self, uint64_t group);

#endif
