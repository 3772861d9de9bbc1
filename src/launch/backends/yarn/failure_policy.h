/* Decides which container failures count against a job, and which nodes to blacklist. No I/O.
 *
 * A node that fails to launch containers always has free capacity, so the scheduler would give it
 * every replacement. It is therefore blacklisted, with exponential backoff since the failure may be
 * transient, and only its first failure counts. If every node fails, the cause is probably the job:
 * then no node is blacklisted, and every failure counts. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_FAILURE_POLICY_H
#define SHOAL_LAUNCH_BACKENDS_YARN_FAILURE_POLICY_H

#include <stdint.h>

constexpr uint64_t SHOAL_BLACKLIST_DURATION_MS_MIN = 10000;
constexpr uint64_t SHOAL_BLACKLIST_DURATION_MS_MAX = 600000;

/* Set `on_change` and `context`, and zero the other fields. */
typedef struct shoal_node_blacklist {
    /* Called by shoal_node_blacklist_update for each node that is added or removed. */
    void (*on_change)(void *context, const char *node, bool is_blacklisted);
    void *context;
    uint32_t cluster_node_count; /* Kept current by the caller; 0 if unknown. */

    struct shoal_failed_node *nodes;
} shoal_node_blacklist;

/* Records that a container failed on `node` before its agent joined. Returns whether that counts
 * against the job. */
[[nodiscard]] bool shoal_node_blacklist_record_failure(shoal_node_blacklist *blacklist,
                                                       const char *node, uint64_t now_ms);

/* Records that an agent has joined from `node`, which clears the node's failures. */
void shoal_node_blacklist_record_success(shoal_node_blacklist *blacklist, const char *node);

/* Applies the recorded events and the expiry times. Call it before requesting containers. */
void shoal_node_blacklist_update(shoal_node_blacklist *blacklist, uint64_t now_ms);

void shoal_node_blacklist_free(shoal_node_blacklist *blacklist);

#endif
