/* A non-blocking, bidirectional byte stream between two members. Between hosts it is a TCP socket,
 * normally with TLS. Within a host it is two ring buffers in shared memory, and a Unix socket that
 * only delivers wakeups and detects the peer's exit. */
#ifndef SHOAL_GROUP_CONNECT_LINK_H
#define SHOAL_GROUP_CONNECT_LINK_H

#include <poll.h>
#include <sys/uio.h>

#include "group/connect/connector.h"
#include "group/connect/peer_table.h"

typedef struct shoal_link shoal_link;

/* Starts connecting `self` to `peer`. The connection is queued in both members' connectors. */
[[nodiscard]] shoal_code shoal_link_connect(shoal_connector *connector, const shoal_link_key *key,
                                            const shoal_peer *self, const shoal_peer *peer,
                                            shoal_error *error);

/* Takes ownership of `connection`, even on failure. A connection that failed remotely yields a
 * broken link. A TCP link breaks when the peer's host is unresponsive for
 * `heartbeat_timeout_ms`. */
[[nodiscard]] shoal_code shoal_link_new(shoal_peer_connection connection, bool is_initiator,
                                        uint64_t heartbeat_timeout_ms, shoal_link **out,
                                        shoal_error *error);
void shoal_link_free(shoal_link *link);

/* Both return the number of bytes transferred, 0 if they would block, or -1 if the link is broken.
 * Data that the peer wrote before closing remains readable. After a partial write, the next one
 * must continue with the remaining bytes. */
ssize_t shoal_link_write(shoal_link *link, const struct iovec *slices, size_t count);
ssize_t shoal_link_read(shoal_link *link, void *buffer, size_t size_bytes);

/* Returns whether the peer last wrote from the current CPU, where spinning would delay it. */
bool shoal_link_shares_cpu(const shoal_link *link);

/* Returns whether the peer's host has stopped responding, or a TLS record is incomplete. Call it
 * only after the link has been idle for `heartbeat_timeout_ms`. */
bool shoal_link_is_unreachable(const shoal_link *link, uint64_t heartbeat_timeout_ms);

/* Fills in `*out` for a poll() that waits for `events` (POLLIN, POLLOUT). Returns false if the link
 * is already ready or is closed, in which case the caller must not sleep. */
bool shoal_link_prepare_poll(shoal_link *link, short events, struct pollfd *out);

#endif
