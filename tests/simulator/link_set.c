/* A fake of the link set: ordered byte streams that have random latency, break when either end
 * closes, and drop all data once partitioned. */
#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "group/transport/link_set.h"
#include "simulator/simulator.h"

typedef struct chunk {
    uint64_t due_us;
    size_t size_bytes;
    size_t read_bytes;
    struct chunk *prev, *next;
    char bytes[];
} chunk;

/* One direction of a link. */
typedef struct pipe_key {
    uint64_t epoch;
    uint32_t from;
    uint32_t to;
} pipe_key;

typedef struct link_pipe {
    pipe_key key;
    chunk *chunks;
    uint64_t last_due_us;
    bool is_open;
    uint64_t closed_at_us;
    struct link_pipe *next_of_sender;
    UT_hash_handle hh;
} link_pipe;

struct shoal_link_set {
    shoal_transport_context *context;
    process *self;
    link_pipe *outgoing;
};

/* A permanent partition between two processes. */
typedef struct partition {
    const process *ends[2];
    struct partition *next;
} partition;

static link_pipe *pipes;
static partition *partitions;

static link_pipe *get_pipe(const shoal_link_set *links, const process *from, const process *to)
{
    pipe_key key;
    memset(&key, 0, sizeof key);
    key.epoch = links->context->epoch;
    key.from = from->id;
    key.to = to->id;
    link_pipe *direction;
    HASH_FIND(hh, pipes, &key, sizeof key, direction);
    if (direction == nullptr) {
        direction = allocate_zeroed(1, sizeof *direction);
        direction->key = key;
        direction->closed_at_us = NEVER;
        HASH_ADD(hh, pipes, key, sizeof key, direction);
    }
    return direction;
}

static process *get_peer(const shoal_link_set *links, uint32_t rank)
{
    return sim.members[links->context->view->members[rank]];
}

void partition_links(process *a, process *b)
{
    partition *added = allocate_zeroed(1, sizeof *added);
    *added = (partition){{a, b}, partitions};
    partitions = added;
}

/* Returns the earliest time at which data can pass between `a` and `b`. */
static uint64_t get_reachable_at_us(const process *a, const process *b)
{
    for (const partition *item = partitions; item != nullptr; item = item->next) {
        if ((item->ends[0] == a && item->ends[1] == b) ||
            (item->ends[0] == b && item->ends[1] == a)) {
            return NEVER;
        }
    }
    return a->host == b->host
               ? 0
               : shoal_max(a->host->unreachable_until_us, b->host->unreachable_until_us);
}

static void on_arrival(void *target, void *)
{
    fiber_wake(target);
}

static uint64_t schedule_arrival(link_pipe *direction, const process *from, process *to)
{
    uint64_t due_us = shoal_max(sim.now_us + get_random_delay_us(), get_reachable_at_us(from, to));
    direction->last_due_us = shoal_max(direction->last_due_us, due_us);
    schedule_event(direction->last_due_us, nullptr, on_arrival, to, nullptr);
    return direction->last_due_us;
}

/* A connection reset may overtake data that is still in flight. */
static void close_pipes(shoal_link_set *links)
{
    for (link_pipe *direction = links->outgoing; direction != nullptr;
         direction = direction->next_of_sender) {
        if (links->self->is_dead && !links->self->has_left && direction->last_due_us != NEVER &&
            get_random_below(2) == 0) {
            direction->last_due_us = 0;
        }
        direction->closed_at_us =
            schedule_arrival(direction, links->self, sim.members[direction->key.to]);
    }
    links->outgoing = nullptr;
    links->self->links = nullptr;
}

void close_process_links(process *self)
{
    if (self->links != nullptr) {
        close_pipes(self->links);
    }
}

void free_links(void)
{
    link_pipe *direction = pipes;
    HASH_CLEAR(hh, pipes);
    for (link_pipe *next; direction != nullptr; direction = next) {
        next = direction->hh.next;
        for (chunk *item = direction->chunks, *next_chunk; item != nullptr; item = next_chunk) {
            next_chunk = item->next;
            free(item);
        }
        free(direction);
    }
    for (partition *next; partitions != nullptr; partitions = next) {
        next = partitions->next;
        free(partitions);
    }
}

shoal_link_set *shoal_link_set_new(shoal_transport_context *context, size_t)
{
    shoal_link_set *links = allocate_zeroed(1, sizeof *links);
    links->context = context;
    links->self = SHOAL_CONTAINER_OF(context, process, runner.transport_context);
    links->self->links = links;
    return links;
}

void shoal_link_set_free(shoal_link_set *links)
{
    if (links != nullptr) {
        close_pipes(links);
        free(links);
    }
}

shoal_code shoal_link_set_request(shoal_link_set *links, uint32_t rank, shoal_error *)
{
    link_pipe *direction = get_pipe(links, links->self, get_peer(links, rank));
    if (!direction->is_open && !links->self->is_dead) {
        direction->is_open = true;
        LL_PREPEND2(links->outgoing, direction, next_of_sender);
    }
    return SHOAL_OK;
}

shoal_code shoal_link_set_connect(shoal_link_set *links, shoal_error *error)
{
    return shoal_link_set_flush(links, error);
}

static shoal_code record_stall(shoal_link_set *links, Shoal__Report__Cause cause, uint32_t rank)
{
    return shoal_transport_record_stall(links->context, cause, rank);
}

/* Runs a fault point. Blocks while the process is stopped, and stalls if it was killed. */
static shoal_code run_protocol_step(shoal_link_set *links, process *peer)
{
    process *self = links->self;
    run_fault_point(self, peer);
    while (!self->is_dead && self->stopped_until_us > sim.now_us) {
        fiber_wake(self);
        fiber_suspend(self);
    }
    return self->is_dead ? record_stall(links, SHOAL__REPORT__CAUSE__BLOCKED, SHOAL_NO_RANK)
                         : SHOAL_OK;
}

shoal_code shoal_link_set_send(shoal_link_set *links, uint32_t rank, const void *data,
                               size_t size_bytes)
{
    process *peer = get_peer(links, rank);
    SHOAL_TRY(run_protocol_step(links, peer));
    link_pipe *direction = get_pipe(links, links->self, peer);
    if (!direction->is_open) {
        fail_invariant("member %u sent on a link that it did not request", links->self->id);
    }
    if (get_pipe(links, peer, links->self)->closed_at_us <= sim.now_us &&
        get_random_below(2) == 0) {
        return record_stall(links, SHOAL__REPORT__CAUSE__LINK_FAILED, rank);
    }
    chunk *sent = allocate_zeroed(1, sizeof *sent + size_bytes);
    sent->size_bytes = size_bytes;
    memcpy(sent->bytes, data, size_bytes);
    sent->due_us = schedule_arrival(direction, links->self, peer);
    DL_APPEND(direction->chunks, sent);
    return SHOAL_OK;
}

static size_t read_arrived(link_pipe *direction, char *data, size_t size_bytes)
{
    chunk *first = direction->chunks;
    if (first == nullptr || first->due_us > shoal_min(sim.now_us, direction->closed_at_us)) {
        return 0;
    }
    size_t count = shoal_min(size_bytes, first->size_bytes - first->read_bytes);
    memcpy(data, first->bytes + first->read_bytes, count);
    first->read_bytes += count;
    if (first->read_bytes == first->size_bytes) {
        DL_DELETE(direction->chunks, first);
        free(first);
    }
    return count;
}

static shoal_code wait_for_data(shoal_link_set *links, const link_pipe *direction, uint32_t rank,
                                shoal_wait_timer *wait, shoal_error *error)
{
    const process *peer = get_peer(links, rank);
    bool is_unreachable = shoal_wait_get_elapsed_ms(wait) >= HEARTBEAT_TIMEOUT_MS &&
                          get_reachable_at_us(links->self, peer) == NEVER;
    if (direction->closed_at_us <= sim.now_us || is_unreachable) {
        return record_stall(links, SHOAL__REPORT__CAUSE__LINK_FAILED, rank);
    }
    if (!direction->is_open && links->self->peer_states[peer->id] != SHOAL_PEER_ALIVE) {
        return record_stall(links, SHOAL__REPORT__CAUSE__BLOCKED, SHOAL_NO_RANK);
    }
    SHOAL_TRY(shoal_transport_check_wait(links->context, wait, rank, error));
    shoal_waiter_poll(links->context->waiter, wait, nullptr, 0);
    return SHOAL_OK;
}

shoal_code shoal_link_set_receive(shoal_link_set *links, uint32_t rank, void *data,
                                  size_t size_bytes, shoal_error *error)
{
    process *peer = get_peer(links, rank);
    link_pipe *direction = get_pipe(links, peer, links->self);
    shoal_wait_timer wait = {};
    shoal_code code = run_protocol_step(links, peer);
    for (size_t done = 0; code == SHOAL_OK && done < size_bytes;) {
        size_t count = read_arrived(direction, (char *)data + done, size_bytes - done);
        done += count;
        if (count == 0) {
            code = wait_for_data(links, direction, rank, &wait, error);
        }
    }
    shoal_waiter_end_wait(links->context->waiter, &wait);
    return code;
}

shoal_code shoal_link_set_flush(shoal_link_set *links, shoal_error *)
{
    return run_protocol_step(links, nullptr);
}

/* ---- The connector, which the runner and transport.c reference but do not need here ---- */

void shoal_connector_purge(shoal_connector *, uint64_t, uint64_t)
{
}

bool shoal_connector_take(shoal_connector *, const shoal_link_key *, shoal_peer_connection *)
{
    fail_invariant("a member waited for a real connection");
}
