#include "launch/backends/yarn/failure_policy.h"

#include <stdlib.h>
#include <string.h>

#include "driver/job/restart.h"

typedef struct shoal_failed_node {
    struct shoal_failed_node *next;
    uint64_t duration_ms; /* Of the latest blacklisting; 0 if an agent has joined since. */
    uint64_t expiry_ms;
    bool is_blacklisted; /* The value last passed to `on_change`. */
    char name[];
} failed_node;

static failed_node *find_node(const shoal_node_blacklist *blacklist, const char *name)
{
    failed_node *node = blacklist->nodes;
    while (node != nullptr && strcmp(node->name, name) != 0) {
        node = node->next;
    }
    return node;
}

/* Returns nullptr if there is no memory. */
static failed_node *find_or_add_node(shoal_node_blacklist *blacklist, const char *name)
{
    failed_node *node = find_node(blacklist, name);
    if (node != nullptr) {
        return node;
    }
    size_t name_bytes = strlen(name) + 1;
    node = calloc(1, sizeof *node + name_bytes);
    if (node != nullptr) {
        memcpy(node->name, name, name_bytes);
        node->next = blacklist->nodes;
        blacklist->nodes = node;
    }
    return node;
}

static bool has_recent_failure(const failed_node *node, uint64_t now_ms)
{
    return node->duration_ms > 0 && now_ms < node->expiry_ms + SHOAL_RESTART_RESET_MS;
}

static bool have_all_nodes_failed(const shoal_node_blacklist *blacklist, uint64_t now_ms)
{
    uint32_t failed_count = 0;
    for (const failed_node *node = blacklist->nodes; node != nullptr; node = node->next) {
        failed_count += has_recent_failure(node, now_ms);
    }
    return failed_count >= blacklist->cluster_node_count;
}

bool shoal_node_blacklist_record_failure(shoal_node_blacklist *blacklist, const char *node,
                                         uint64_t now_ms)
{
    failed_node *failed = find_or_add_node(blacklist, node);
    if (failed == nullptr) {
        return true;
    }
    bool is_first = !has_recent_failure(failed, now_ms);
    /* Containers that were allocated together fail together, and extend the duration once. */
    if (is_first || now_ms >= failed->expiry_ms) {
        failed->duration_ms =
            is_first ? SHOAL_BLACKLIST_DURATION_MS_MIN
                     : shoal_min(2 * failed->duration_ms, SHOAL_BLACKLIST_DURATION_MS_MAX);
        failed->expiry_ms = now_ms + failed->duration_ms;
    }
    return is_first || have_all_nodes_failed(blacklist, now_ms);
}

void shoal_node_blacklist_record_success(shoal_node_blacklist *blacklist, const char *node)
{
    failed_node *recovered = find_node(blacklist, node);
    if (recovered != nullptr) {
        recovered->duration_ms = 0;
        recovered->expiry_ms = 0;
    }
}

void shoal_node_blacklist_update(shoal_node_blacklist *blacklist, uint64_t now_ms)
{
    bool is_enabled = !have_all_nodes_failed(blacklist, now_ms);
    for (failed_node **link = &blacklist->nodes; *link != nullptr;) {
        failed_node *node = *link;
        bool is_blacklisted = is_enabled && now_ms < node->expiry_ms;
        if (is_blacklisted != node->is_blacklisted) {
            node->is_blacklisted = is_blacklisted;
            blacklist->on_change(blacklist->context, node->name, is_blacklisted);
        }
        if (has_recent_failure(node, now_ms)) {
            link = &node->next;
        } else {
            *link = node->next;
            free(node);
        }
    }
}

void shoal_node_blacklist_free(shoal_node_blacklist *blacklist)
{
    while (blacklist->nodes != nullptr) {
        failed_node *node = blacklist->nodes;
        blacklist->nodes = node->next;
        free(node);
    }
}
