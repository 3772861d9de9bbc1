/* Accepts a server's connections on a dedicated thread, and passes on those whose user is allowed
 * (user_filter.h) or, if the peer's host cannot identify its users, whose address is. It also
 * passes on TLS connections from the hosts of the server's job, which the engine authenticates. */
#ifndef SHOAL_SERVER_ACCEPTOR_H
#define SHOAL_SERVER_ACCEPTOR_H

#include "server/core/settings.h"

typedef struct shoal_acceptor shoal_acceptor;

/* Takes ownership of `fd`. Runs on the acceptor's thread. */
typedef void shoal_acceptor_callback(void *context, int fd);

/* Listens on the local addresses that `listen_address` resolves to, or on all interfaces if there
 * are none or it resolves to Debian's 127.0.1.1. A replicated task uses its agent's socket for its
 * own port. Connections stay in the listen backlog until shoal_acceptor_start. `settings` must
 * outlive the acceptor. */
[[nodiscard]] shoal_code shoal_acceptor_new(const shoal_host_port *listen_address,
                                            const shoal_server_settings *settings,
                                            shoal_acceptor **out, shoal_error *error);

/* Returns the bound port, which the kernel chose if `listen_address` had port 0. */
uint16_t shoal_acceptor_get_port(const shoal_acceptor *acceptor);

/* Starts the thread, which calls `on_accept` with `context` for each allowed connection. */
[[nodiscard]] shoal_code shoal_acceptor_start(shoal_acceptor *acceptor,
                                              shoal_acceptor_callback *on_accept, void *context,
                                              shoal_error *error);

/* On return the port is released, and `on_accept` is not called again. */
void shoal_acceptor_free(shoal_acceptor *acceptor);

#endif
