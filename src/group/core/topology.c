#include "group/core/topology.h"

#include <stdlib.h>

#include "group/core/view.h"

shoal_topology *shoal_topology_new(const uint64_t *host_ids, uint32_t size)
{
    shoal_topology *topology = calloc(1, sizeof *topology + (4 * size + 1) * sizeof(uint32_t));
    if (topology == nullptr) {
        return nullptr;
    }
    topology->size = size;
    topology->host_of = (uint32_t *)(topology + 1);
    topology->local_rank_of = topology->host_of + size;
    topology->ranks_by_host = topology->local_rank_of + size;
    topology->host_offsets = topology->ranks_by_host + size;

    /* Temporarily, `ranks_by_host` lists the leaders and `host_offsets` holds each host's size. */
    uint32_t *leaders = topology->ranks_by_host;
    uint32_t *counts = topology->host_offsets + 1;
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t host = topology->host_count;
        while (host > 0 && host_ids[leaders[host - 1]] != host_ids[rank]) {
            host--;
        }
        if (host == 0) {
            leaders[topology->host_count++] = rank;
            host = topology->host_count;
        }
        topology->host_of[rank] = host - 1;
        topology->local_rank_of[rank] = counts[host - 1]++;
    }

    for (uint32_t host = 0; host < topology->host_count; host++) {
        topology->host_offsets[host + 1] += topology->host_offsets[host];
    }
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t first = topology->host_offsets[topology->host_of[rank]];
        topology->ranks_by_host[first + topology->local_rank_of[rank]] = rank;
    }
    return topology;
}

/* The members of `host`, or the leaders if `host` is SHOAL_NO_RANK, rotated so that the element at
 * index `origin` has position 0. */
typedef struct rank_ring {
    const shoal_topology *topology;
    uint32_t host;
    uint32_t count;
    uint32_t origin;
} rank_ring;

static uint32_t get_rank_at(const rank_ring *ring, uint32_t position)
{
    const shoal_topology *topology = ring->topology;
    uint32_t index = (ring->origin + position) % ring->count;
    return ring->host == SHOAL_NO_RANK
               ? shoal_topology_get_leader(topology, index)
               : topology->ranks_by_host[topology->host_offsets[ring->host] + index];
}

/* Adds the edges of element `index` in a chain or binomial tree over `ring`, rooted at position
 * 0. */
static void add_tree_edges(shoal_tree_node *node, const rank_ring *ring, uint32_t index,
                           bool is_chain)
{
    uint32_t position = (index + ring->count - ring->origin) % ring->count;
    if (position > 0) {
        node->parent = get_rank_at(ring, is_chain ? position - 1 : position & (position - 1));
    }
    for (uint32_t distance = 1; position + distance < ring->count; distance *= 2) {
        if (is_chain ? distance > 1 : position & distance) {
            break;
        }
        node->children[node->child_count++] = get_rank_at(ring, position + distance);
    }
}

shoal_tree_node shoal_topology_get_tree_node(const shoal_topology *topology,
                                             shoal_tree_kind tree_kind, uint32_t root,
                                             uint32_t rank)
{
    shoal_tree_node node = {.parent = SHOAL_NO_RANK};
    uint32_t host = topology->host_of[rank];
    bool is_root_host = tree_kind != SHOAL_TREE_PER_HOST && host == topology->host_of[root];

    rank_ring members = {topology, host, shoal_topology_get_local_size(topology, host),
                         is_root_host ? topology->local_rank_of[root] : 0};
    add_tree_edges(&node, &members, topology->local_rank_of[rank], false);
    if (tree_kind != SHOAL_TREE_PER_HOST && topology->local_rank_of[rank] == 0) {
        rank_ring leaders = {topology, SHOAL_NO_RANK, topology->host_count,
                             topology->host_of[root]};
        add_tree_edges(&node, &leaders, host, tree_kind == SHOAL_TREE_CHAIN);
    }
    return node;
}
