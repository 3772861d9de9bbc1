/* Prevents TensorFlow's server from listening, and supplies it with connections from the
 * channel. */
#ifndef SHOAL_SERVER_TENSORFLOW_CHILD_SOCKETS_H
#define SHOAL_SERVER_TENSORFLOW_CHILD_SOCKETS_H

#include <stdint.h>

/* Between these calls, a socket that the calling thread binds to a wildcard address is replaced by
 * the channel, for which getsockname() reports `port`. shoal_sockets_end_capture returns whether a
 * socket was replaced. */
void shoal_sockets_begin_capture(uint16_t port);
bool shoal_sockets_end_capture(void);

#endif
