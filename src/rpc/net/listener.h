/* Accepts connections and passes them to a callback, which decides whether and on which loop to
 * serve them. */
#ifndef SHOAL_RPC_NET_LISTENER_H
#define SHOAL_RPC_NET_LISTENER_H

#include <uv.h>

#include "rpc/net/address.h"

typedef struct shoal_listener shoal_listener;

/* Takes ownership of the non-blocking socket `fd`, which may be used later and on any loop. */
typedef void shoal_accept_callback(void *context, int fd, const shoal_address *peer);

/* Takes ownership of the listening socket `fd`, even on failure. While the process is out of file
 * descriptors, new connections stay in the kernel's backlog. */
[[nodiscard]] shoal_code shoal_listener_new(uv_loop_t *loop, int fd,
                                            shoal_accept_callback *on_accept, void *context,
                                            shoal_listener **out, shoal_error *error);

/* On return the port is free, and `on_accept` is not called again. `listener` may be nullptr. */
void shoal_listener_close(shoal_listener *listener);

#endif
