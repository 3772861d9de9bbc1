/* The placement of a view's members on hosts, and the spanning trees over them.
 *
 * The lowest rank on each host is its leader, and only leaders have tree edges between hosts. The
 * distance of every edge, within a host or between leaders, is a power of two, so a member has
 * O(log n) neighbors over all roots. */
#ifndef SHOAL_GROUP_CORE_TOPOLOGY_H
#define SHOAL_GROUP_CORE_TOPOLOGY_H

#include <stdint.h>

typedef struct shoal_topology {
    uint32_t size;
    uint32_t host_count;
    uint32_t *host_of;       /* Indexed by rank. Hosts are numbered in leader order. */
    uint32_t *local_rank_of; /* Indexed by rank: its index among the members of its host. */
    uint32_t *host_offsets;  /* `host_count` + 1 offsets into `ranks_by_host`. */
    uint32_t *ranks_by_host; /* All ranks, grouped by host. */
} shoal_topology;

/* `host_ids` is indexed by rank. Returns nullptr if allocation fails. Release with free(). */
shoal_topology *shoal_topology_new(const uint64_t *host_ids, uint32_t size);

static inline uint32_t shoal_topology_get_leader(const shoal_topology *topology, uint32_t host)
{
    return topology->ranks_by_host[topology->host_offsets[host]];
}

static inline uint32_t shoal_topology_get_local_size(const shoal_topology *topology, uint32_t host)
{
    return topology->host_offsets[host + 1] - topology->host_offsets[host];
}

/* The shape of a tree between hosts. Within a host the tree is always binomial. */
typedef enum shoal_tree_kind {
    SHOAL_TREE_PER_HOST, /* No edges between hosts: each leader is a root. */
    SHOAL_TREE_BINOMIAL, /* Minimizes the hop count. */
    SHOAL_TREE_CHAIN,    /* Each host sends the data only once. */
} shoal_tree_kind;

constexpr uint32_t SHOAL_CHILDREN_MAX = 32;

/* The edges of one member in a tree. Children with smaller subtrees come first. */
typedef struct shoal_tree_node {
    uint32_t parent; /* SHOAL_NO_RANK at a root. */
    uint32_t child_count;
    uint32_t children[SHOAL_CHILDREN_MAX];
} shoal_tree_node;

/* Returns the node of `rank` in the tree rooted at rank `root`. */
shoal_tree_node shoal_topology_get_tree_node(const shoal_topology *topology,
                                             shoal_tree_kind tree_kind, uint32_t root,
                                             uint32_t rank);

#endif
