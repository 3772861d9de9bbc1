/* The links of a multi-host view, opened on demand. Sends are queued and are written while the
 * member waits to receive, so two members that send to each other cannot deadlock.
 *
 * Functions return the codes of shoal_transport_ops.run. */
#ifndef SHOAL_GROUP_TRANSPORT_LINK_SET_H
#define SHOAL_GROUP_TRANSPORT_LINK_SET_H

#include "group/transport/transport.h"

typedef struct shoal_link_set shoal_link_set;

/* At most `sends_max` sends may be queued between flushes. Returns nullptr if allocation fails. */
shoal_link_set *shoal_link_set_new(shoal_transport_context *context, size_t sends_max);
void shoal_link_set_free(shoal_link_set *links);

/* Starts opening the link to `rank`, unless it was already requested. Request all links that a list
 * of steps uses and then connect them, so that no wait for a connection delays a queued send. */
[[nodiscard]] shoal_code shoal_link_set_request(shoal_link_set *links, uint32_t rank,
                                                shoal_error *error);

/* Blocks until all requested links are open. */
[[nodiscard]] shoal_code shoal_link_set_connect(shoal_link_set *links, shoal_error *error);

/* Writes as much as possible, and queues the rest. `data` is borrowed until the next flush. */
[[nodiscard]] shoal_code shoal_link_set_send(shoal_link_set *links, uint32_t rank, const void *data,
                                             size_t size_bytes);

/* Blocks until `size_bytes` have arrived from `rank`. */
[[nodiscard]] shoal_code shoal_link_set_receive(shoal_link_set *links, uint32_t rank, void *data,
                                                size_t size_bytes, shoal_error *error);

/* Blocks until all queued sends are written. */
[[nodiscard]] shoal_code shoal_link_set_flush(shoal_link_set *links, shoal_error *error);

#endif
