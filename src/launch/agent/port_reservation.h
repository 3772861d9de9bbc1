/* Reserves a TCP port for a task, so that no other job is assigned it. */
#ifndef SHOAL_LAUNCH_AGENT_PORT_RESERVATION_H
#define SHOAL_LAUNCH_AGENT_PORT_RESERVATION_H

#include <stdint.h>

#include "base/error.h"

/* Binds `*port`, or for 0 an ephemeral port to which it sets `*port`, on all interfaces without
 * listening. The kernel then assigns it to no other socket. The reservation is exclusive at first.
 * Closing `*fd` releases it. */
[[nodiscard]] shoal_code shoal_port_reserve(int *fd, uint32_t *port, shoal_error *error);

/* While the reservation `fd` is exclusive, only a socket of this user with SO_REUSEPORT can bind
 * its port, as a task server's does. Otherwise any user's socket with SO_REUSEADDR can too, which
 * programs such as TensorFlow and PyTorch need. */
void shoal_port_set_exclusive(int fd, bool is_exclusive);

/* Listens on the reserved port of the task at `address`, "host:port": on that host if
 * it is numeric and local, and otherwise on all interfaces. While `*fd` is open, a client of a
 * server that is restarting waits in its backlog instead of being refused. */
[[nodiscard]] shoal_code shoal_port_listen(const char *address, int *fd, shoal_error *error);

#endif
