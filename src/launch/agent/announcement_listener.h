/* The agent's Announcements service (proto/agent.proto), through which a new driver says where it
 * listens. */
#ifndef SHOAL_LAUNCH_AGENT_ANNOUNCEMENT_LISTENER_H
#define SHOAL_LAUNCH_AGENT_ANNOUNCEMENT_LISTENER_H

#include "control/auth_server.h"
#include "proto/agent.pb-c.h"
#include "rpc/net/listener.h"

/* Set the first two fields, and zero the others. It must stay at one address while it is open. */
typedef struct shoal_announcement_listener {
    void (*on_announcement)(void *context, const Shoal__Announcement *announcement);
    void *context;
    uint16_t port; /* 0 unless it is open. */
    shoal_listener *listener;
    shoal_auth_server *server;
} shoal_announcement_listener;

/* Listens on a free port of the host `address`. Call shoal_announcement_listener_close afterwards,
 * even on failure. */
[[nodiscard]] shoal_code shoal_announcement_listener_open(shoal_announcement_listener *self,
                                                          uv_loop_t *loop, shoal_address address,
                                                          const shoal_secret *secret,
                                                          shoal_encryption encryption,
                                                          shoal_error *error);

void shoal_announcement_listener_close(shoal_announcement_listener *self);

#endif
