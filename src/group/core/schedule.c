#include "group/core/schedule.h"

/* The size of one step: enough to saturate a link, and small enough to be reduced in cache. */
constexpr size_t CHUNK_BYTES = 256 * SHOAL_KIB;

/* Chunks in flight per ring, so that one is transferred while another is reduced. */
constexpr uint32_t RING_CHANNELS = 2;

/* Below this size per host, latency dominates bandwidth, and a tree is faster than a ring. */
constexpr size_t PIPELINED_BYTES_MIN = 16 * SHOAL_KIB;

/* The agreement reduces up each host's tree, runs a butterfly (recursive doubling) among the
 * leaders, and broadcasts down again. If the host count is not a power of two, each excess leader
 * becomes the child of a leader in the butterfly. */
uint32_t shoal_schedule_build_agreement(const shoal_topology *topology, uint32_t rank,
                                        shoal_agreement_step steps[SHOAL_AGREEMENT_STEPS_MAX])
{
    uint32_t host = topology->host_of[rank];
    uint32_t butterfly_size = 1;
    while (2 * butterfly_size <= topology->host_count) {
        butterfly_size *= 2;
    }
    shoal_tree_node node = shoal_topology_get_tree_node(topology, SHOAL_TREE_PER_HOST, rank, rank);
    if (node.parent == SHOAL_NO_RANK && host >= butterfly_size) {
        node.parent = shoal_topology_get_leader(topology, host - butterfly_size);
    } else if (node.parent == SHOAL_NO_RANK && host + butterfly_size < topology->host_count) {
        node.children[node.child_count++] =
            shoal_topology_get_leader(topology, host + butterfly_size);
    }

    uint32_t count = 0;
    for (uint32_t i = 0; i < node.child_count; i++) {
        steps[count++] = (shoal_agreement_step){node.children[i], false, SHOAL_MERGE_APPEND};
    }
    if (node.parent != SHOAL_NO_RANK) {
        steps[count++] = (shoal_agreement_step){node.parent, true, SHOAL_MERGE_REPLACE};
    } else {
        for (uint32_t bit = 1; bit < butterfly_size; bit *= 2) {
            steps[count++] =
                (shoal_agreement_step){shoal_topology_get_leader(topology, host ^ bit), true,
                                       host & bit ? SHOAL_MERGE_PREPEND : SHOAL_MERGE_APPEND};
        }
    }
    for (uint32_t i = node.child_count; i-- > 0;) {
        steps[count++] = (shoal_agreement_step){node.children[i], true, SHOAL_MERGE_NONE};
    }
    return count;
}

bool shoal_schedule_is_inline(const shoal_collective *collective)
{
    return collective->kind == SHOAL_BARRIER ||
           (!shoal_kind_has_blocks(collective->kind) &&
            collective->signature.count <=
                SHOAL_INLINE_PAYLOAD_BYTES_MAX / shoal_collective_get_partial_bytes(collective));
}

size_t shoal_schedule_get_max_steps(const shoal_topology *topology)
{
    return 4 * RING_CHANNELS * (size_t)topology->size + 2 * SHOAL_CHILDREN_MAX + 2;
}

/* The state for building one segment. */
typedef struct segment_builder {
    const shoal_topology *topology;
    const shoal_collective *collective;
    shoal_pipeline_segment *segment;
    size_t count;        /* Elements in the segment. */
    shoal_buffer_ref in; /* The start of the segment in each buffer. */
    shoal_buffer_ref out;
    shoal_buffer_ref partial;
} segment_builder;

static void add_step(const segment_builder *builder, shoal_schedule_step step)
{
    if (step.count > 0) {
        builder->segment->steps[builder->segment->step_count++] = step;
    }
}

static shoal_buffer_ref advance_ref(shoal_buffer_ref ref, size_t count)
{
    ref.first += count;
    return ref;
}

static void add_send(const segment_builder *builder, uint32_t peer, shoal_buffer_ref source,
                     size_t count)
{
    add_step(builder,
             (shoal_schedule_step){
                 .action = SHOAL_STEP_SEND, .peer = peer, .count = count, .source = source});
}

static void add_receive(const segment_builder *builder, uint32_t peer, shoal_buffer_ref target,
                        size_t count)
{
    add_step(builder,
             (shoal_schedule_step){
                 .action = SHOAL_STEP_RECEIVE, .peer = peer, .count = count, .target = target});
}

static void add_combine(const segment_builder *builder, uint32_t peer, bool is_peer_partial,
                        shoal_buffer_ref source, shoal_buffer_ref target, size_t count)
{
    add_step(builder, (shoal_schedule_step){SHOAL_STEP_COMBINE, peer, is_peer_partial, count,
                                            source, target});
}

/* Reduces toward `root`. Returns the location of the result of this member's subtree, which is
 * `out` at the root of a tree that spans all hosts. */
static shoal_buffer_ref add_tree_reduce(const segment_builder *builder, shoal_tree_kind tree_kind,
                                        uint32_t root)
{
    shoal_tree_node node =
        shoal_topology_get_tree_node(builder->topology, tree_kind, root, builder->collective->rank);
    bool is_final_root = tree_kind != SHOAL_TREE_PER_HOST && node.parent == SHOAL_NO_RANK;
    shoal_buffer_ref accumulated = builder->in;
    for (uint32_t i = 0; i < node.child_count; i++) {
        uint32_t child = node.children[i];
        bool has_children =
            shoal_topology_get_tree_node(builder->topology, tree_kind, root, child).child_count > 0;
        shoal_buffer_ref target =
            is_final_root && i + 1 == node.child_count ? builder->out : builder->partial;
        add_combine(builder, child, has_children, accumulated, target, builder->count);
        accumulated = target;
    }
    if (node.parent != SHOAL_NO_RANK) {
        add_send(builder, node.parent, accumulated, builder->count);
    }
    return accumulated;
}

static void add_tree_broadcast(const segment_builder *builder, shoal_tree_kind tree_kind,
                               uint32_t root)
{
    shoal_tree_node node =
        shoal_topology_get_tree_node(builder->topology, tree_kind, root, builder->collective->rank);
    if (node.parent != SHOAL_NO_RANK) {
        add_receive(builder, node.parent, builder->out, builder->count);
    }
    for (uint32_t i = node.child_count; i-- > 0;) {
        add_send(builder, node.children[i], builder->out, builder->count);
    }
}

/* Returns the chunk of `channel` that is first sent by host `owner` (modulo the host count). */
static shoal_block get_ring_chunk(const segment_builder *builder, uint32_t owner, uint32_t channel)
{
    size_t host_count = builder->topology->host_count;
    size_t channel_count =
        builder->count * builder->collective->element_bytes / host_count > CHUNK_BYTES / 2
            ? RING_CHANNELS
            : 1;
    size_t length = shoal_divide_up(builder->count, host_count * channel_count);
    return shoal_block_slice((shoal_block){0, channel < channel_count ? builder->count : 0},
                             (owner % host_count * channel_count + channel) * length, length);
}

/* A ring allreduce among the leaders. Each sends its own chunk first. For `host_count` - 1 hops
 * (reduce-scatter) each leader adds its host's result to the chunk that it receives, and for as
 * many more (allgather) the reduced chunk is copied. */
static void add_ring_allreduce(const segment_builder *builder, shoal_buffer_ref host_result)
{
    uint32_t host_count = builder->topology->host_count;
    uint32_t host = builder->topology->host_of[builder->collective->rank];
    uint32_t previous_host = (host + host_count - 1) % host_count;
    uint32_t previous_leader = shoal_topology_get_leader(builder->topology, previous_host);
    uint32_t next_leader = shoal_topology_get_leader(builder->topology, (host + 1) % host_count);

    for (uint32_t channel = 0; channel < RING_CHANNELS; channel++) {
        shoal_block chunk = get_ring_chunk(builder, host, channel);
        add_send(builder, next_leader, advance_ref(host_result, chunk.first), chunk.count);
    }
    for (uint32_t hop = 1; hop <= 2 * (host_count - 1); hop++) {
        for (uint32_t channel = 0; channel < RING_CHANNELS; channel++) {
            shoal_block chunk = get_ring_chunk(builder, host + 2 * host_count - hop, channel);
            shoal_buffer_ref target =
                advance_ref(hop < host_count - 1 ? builder->partial : builder->out, chunk.first);
            if (hop < host_count) {
                bool is_peer_partial =
                    hop > 1 || shoal_topology_get_local_size(builder->topology, previous_host) > 1;
                add_combine(builder, previous_leader, is_peer_partial,
                            advance_ref(host_result, chunk.first), target, chunk.count);
            } else {
                add_receive(builder, previous_leader, target, chunk.count);
            }
            if (hop < 2 * (host_count - 1)) {
                add_send(builder, next_leader, target, chunk.count);
            }
        }
    }
}

static bool is_pipelined(const segment_builder *builder)
{
    size_t bytes = builder->collective->signature.count * builder->collective->element_bytes;
    return bytes / builder->topology->host_count >= PIPELINED_BYTES_MIN;
}

/* Positions `builder` at segment `index` of a buffer of `total` elements. Returns false if `index`
 * is past the last segment. */
static bool select_segment(segment_builder *builder, size_t index, size_t total,
                           size_t segment_bytes)
{
    size_t length =
        shoal_max(1, segment_bytes / shoal_collective_get_partial_bytes(builder->collective));
    shoal_block block = shoal_block_slice((shoal_block){0, total}, index * length, length);
    builder->count = block.count;
    builder->in = (shoal_buffer_ref){SHOAL_BUFFER_IN, false, block.first};
    builder->out = (shoal_buffer_ref){SHOAL_BUFFER_OUT, false, block.first};
    builder->partial = (shoal_buffer_ref){SHOAL_BUFFER_SCRATCH, true, 0};
    builder->segment->end = block.first + block.count;
    return block.count > 0;
}

static bool build_allreduce(segment_builder *builder, size_t index)
{
    /* Partial results of the same width as the elements are stored in `out`, so that the size of
     * the scratch buffer does not limit the segment. */
    bool accumulates_in_output = shoal_collective_get_partial_bytes(builder->collective) ==
                                 builder->collective->element_bytes;
    size_t bytes = builder->topology->host_count * RING_CHANNELS * CHUNK_BYTES;
    if (!select_segment(builder, index, builder->collective->signature.count,
                        accumulates_in_output ? bytes : shoal_min(bytes, SHOAL_SCRATCH_BYTES))) {
        return false;
    }
    if (accumulates_in_output) {
        builder->partial = (shoal_buffer_ref){SHOAL_BUFFER_OUT, true, builder->out.first};
    }

    shoal_tree_kind tree_kind = is_pipelined(builder) ? SHOAL_TREE_PER_HOST : SHOAL_TREE_BINOMIAL;
    shoal_buffer_ref host_result = add_tree_reduce(builder, tree_kind, 0);
    if (tree_kind == SHOAL_TREE_PER_HOST &&
        builder->topology->local_rank_of[builder->collective->rank] == 0) {
        add_ring_allreduce(builder, host_result);
    }
    add_tree_broadcast(builder, tree_kind, 0);
    return true;
}

/* Builds a segment of a reduce or broadcast. */
static bool build_rooted(segment_builder *builder, size_t index)
{
    const shoal_collective *collective = builder->collective;
    if (!select_segment(builder, index, collective->signature.count, CHUNK_BYTES)) {
        return false;
    }

    /* A pipelined chain is faster than a tree only with more chunks than hops. */
    size_t chunk_count = collective->signature.count * collective->element_bytes / CHUNK_BYTES;
    shoal_tree_kind tree_kind =
        chunk_count > builder->topology->host_count ? SHOAL_TREE_CHAIN : SHOAL_TREE_BINOMIAL;
    if (collective->reduces) {
        add_tree_reduce(builder, tree_kind, collective->root);
        return true;
    }
    if (collective->received.count == 0 && collective->rank != collective->root) {
        builder->out = (shoal_buffer_ref){SHOAL_BUFFER_SCRATCH, false, 0};
    }
    add_tree_broadcast(builder, tree_kind, collective->root);
    return true;
}

static size_t get_max_block_count(const shoal_collective *collective)
{
    size_t count = collective->signature.count;
    for (uint32_t peer = 0; peer < collective->size; peer++) {
        count = shoal_max(count, shoal_layout_get_block(&collective->received, peer).count);
    }
    return count;
}

/* Blocks are sent directly between pairs of ranks. Each member starts with the next rank, which
 * avoids incast. */
static bool build_block_exchange(segment_builder *builder, size_t index)
{
    const shoal_collective *collective = builder->collective;
    uint32_t rank = collective->rank;
    uint32_t size = collective->size;
    if (!select_segment(builder, index, get_max_block_count(collective),
                        collective->reduces ? 2 * CHUNK_BYTES : SIZE_MAX / 2)) {
        return false;
    }
    size_t offset_count = builder->in.first;
    shoal_buffer_ref in = {.buffer = SHOAL_BUFFER_IN};
    shoal_buffer_ref out = {.buffer = SHOAL_BUFFER_OUT};

    for (uint32_t distance = 1; distance < size; distance++) {
        uint32_t peer = (rank + distance) % size;
        shoal_block sent = shoal_block_slice(shoal_layout_get_block(&collective->sent, peer),
                                             offset_count, builder->count);
        add_send(builder, peer, advance_ref(in, sent.first), sent.count);
    }

    shoal_buffer_ref accumulated =
        advance_ref(in, shoal_layout_get_block(&collective->sent, rank).first + offset_count);
    for (uint32_t distance = 0; distance < size; distance++) {
        uint32_t peer = (rank + size - distance) % size;
        shoal_block received = shoal_block_slice(
            shoal_layout_get_block(&collective->received, peer), offset_count, builder->count);
        shoal_buffer_ref target = advance_ref(out, received.first);
        if (collective->reduces && distance > 0) {
            target = distance + 1 < size ? builder->partial : target;
            add_combine(builder, peer, false, accumulated, target, received.count);
            accumulated = target;
        } else if (distance > 0) {
            add_receive(builder, peer, target, received.count);
        } else if (!collective->reduces) {
            add_step(builder, (shoal_schedule_step){SHOAL_STEP_COPY, rank, false, received.count,
                                                    accumulated, target});
        }
    }
    return true;
}

bool shoal_schedule_build_segment(const shoal_topology *topology,
                                  const shoal_collective *collective, size_t index,
                                  shoal_pipeline_segment *segment)
{
    segment_builder builder = {.topology = topology, .collective = collective, .segment = segment};
    segment->step_count = 0;
    if (shoal_kind_has_blocks(collective->kind)) {
        return build_block_exchange(&builder, index);
    }
    return collective->kind == SHOAL_ALLREDUCE ? build_allreduce(&builder, index)
                                               : build_rooted(&builder, index);
}
