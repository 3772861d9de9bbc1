#include "group/p2p/p2p.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"

/* Long enough for a reply from another CPU through shared memory. */
constexpr uint32_t SPINS_BEFORE_YIELD = 24;

shoal_code shoal_p2p_check_call(const shoal_group_call *call, const shoal_view *view,
                                shoal_error *error)
{
    const char *name = shoal_call_name(call->kind);
    bool any_source = call->kind == SHOAL_RECEIVE && call->root == SHOAL_ANY_SOURCE;
    if (any_source ? view->size == 1 : call->root >= view->size || call->root == view->rank) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid peer rank %" PRIu32 " for %s: it must be another member's rank "
                          "in a view of size %" PRIu32,
                          call->root, name, view->size);
    }
    size_t element_bytes = shoal_dtype_size(call->dtype);
    if (element_bytes == 0 || call->count > PTRDIFF_MAX / element_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s does not support count %zu of type %s",
                          name, call->count, shoal_dtype_name(call->dtype));
    }
    if (call->count > 0 && (call->kind == SHOAL_SEND ? call->in : call->out) == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the buffer of %s is NULL", name);
    }
    return SHOAL_OK;
}

static shoal_code get_or_create_peer(shoal_p2p *p2p, uint32_t member, shoal_p2p_peer **out,
                                     shoal_error *error)
{
    size_t peer_count = (size_t)member + 1;
    if (!SHOAL_ARRAY_RESERVE(p2p->fds, p2p->fd_capacity, 2 * peer_count + 1) ||
        !SHOAL_ARRAY_RESERVE(p2p->peers, p2p->capacity, peer_count)) {
        return shoal_fail_memory(error, "a link");
    }
    shoal_p2p_peer **entry = &p2p->peers[member];
    if (*entry == nullptr) {
        *entry = calloc(1, sizeof **entry);
        if (*entry == nullptr) {
            return shoal_fail_memory(error, "a link");
        }
        (*entry)->context = &p2p->context;
        (*entry)->peer = shoal_peer_table_find(p2p->control->peer_table, member);
    }
    *out = *entry;
    return SHOAL_OK;
}

/* Fails `request` because `peer` has departed or its link is broken. */
static void fail_request(shoal_p2p *p2p, shoal_request *request, const shoal_peer *peer)
{
    /* If both ends are alive, the driver must evict one. That does not apply in a subgroup, whose
     * links also end when a member closes it. */
    if (peer->state == SHOAL_PEER_ALIVE && p2p->control->group == 0) {
        p2p->control->p2p_failure.suspect = peer;
        shoal_control_state_signal(p2p->control);
    }
    shoal_code code = p2p->elastic ? SHOAL_ABORTED : SHOAL_UNAVAILABLE;
    shoal_error_set(request->error, code, "%s failed because %s %s",
                    shoal_call_name(request->call->kind), peer->name,
                    peer->state != SHOAL_PEER_ALIVE ? peer->reason
                                                    : "has closed its link or is unreachable");
    shoal_queue_finish_request(p2p->context.queue, request, code);
}

static shoal_code advance_send(shoal_p2p *p2p, shoal_request *request, shoal_error *error)
{
    shoal_p2p_peer *destination;
    SHOAL_TRY(get_or_create_peer(p2p, request->call_context.root, &destination, error));
    bool sent = false;
    if (destination->peer->state == SHOAL_PEER_ALIVE && !destination->out_broken &&
        destination->blocked_pass != p2p->pass) {
        SHOAL_TRY(shoal_p2p_peer_send(destination, request, &sent, error));
    }
    if (!sent && (destination->peer->state != SHOAL_PEER_ALIVE || destination->out_broken)) {
        fail_request(p2p, request, destination->peer);
    } else if (!sent) {
        destination->blocked_pass = p2p->pass;
    }
    return SHOAL_OK;
}

/* Returns the member ids that the receive `request` accepts, and sets `*count`. For
 * SHOAL_ANY_SOURCE they include the local member, which callers must skip. */
static const uint32_t *get_sources(const shoal_request *request, uint32_t *count)
{
    bool is_any_source = request->call->root == SHOAL_ANY_SOURCE;
    *count = is_any_source ? request->view->size : 1;
    return is_any_source ? request->view->members : &request->call_context.root;
}

/* Matches the receive `request` with an unexpected message, or marks its sources to be read. */
static shoal_code prepare_receive(shoal_p2p *p2p, shoal_request *request, shoal_error *error)
{
    uint32_t count;
    const uint32_t *sources = get_sources(request, &count);
    for (uint32_t i = 0; i < count; i++) {
        shoal_p2p_peer *source;
        SHOAL_TRY(get_or_create_peer(p2p, sources[i], &source, error));
        if (!request->is_receiving && shoal_p2p_peer_match_unexpected(source, request)) {
            break;
        }
        if (source->peer != p2p->context.self) {
            source->read_pass = p2p->pass;
        }
    }
    return SHOAL_OK;
}

static shoal_code read_from_peer(shoal_p2p *p2p, shoal_p2p_peer *source, shoal_error *error)
{
    /* Load the state before reading, so that the read sees all data sent before a departure. */
    shoal_peer_state state = source->peer->state;
    if (state != SHOAL_PEER_EVICTED && !source->in_broken) {
        SHOAL_TRY(shoal_p2p_peer_read(source, error));
    }
    bool is_draining =
        source->in != nullptr &&
        (p2p->context.made_progress || shoal_wait_get_elapsed_ms(&p2p->wait) < SHOAL_LINGER_MS);
    source->in_broken |= state == SHOAL_PEER_EVICTED || (state != SHOAL_PEER_ALIVE && !is_draining);
    if (source->in_broken && source->current_receive != nullptr) {
        fail_request(p2p, source->current_receive, source->peer);
        source->current_receive = nullptr;
    }
    return SHOAL_OK;
}

/* Fails a receive if all its sources are closed or, in an elastic job, if any source failed, since
 * that one may have been the intended sender. */
static void fail_if_no_source(shoal_p2p *p2p, shoal_request *request)
{
    uint32_t count;
    const uint32_t *sources = get_sources(request, &count);
    const shoal_peer *departed = nullptr;
    bool has_live_source = false;
    for (uint32_t i = 0; i < count; i++) {
        const shoal_p2p_peer *source = p2p->peers[sources[i]];
        if (!source->in_broken) {
            has_live_source |= source->peer != p2p->context.self;
        } else if (p2p->elastic && source->peer->state > SHOAL_PEER_LEFT) {
            fail_request(p2p, request, source->peer);
            return;
        } else {
            departed = source->peer;
        }
    }
    if (!has_live_source && departed != nullptr) {
        fail_request(p2p, request, departed);
    }
}

/* Marks all other members of `view` to be read. */
static shoal_code mark_all_sources(shoal_p2p *p2p, const shoal_view *view, shoal_error *error)
{
    for (uint32_t rank = 0; rank < view->size; rank++) {
        shoal_p2p_peer *source;
        SHOAL_TRY(get_or_create_peer(p2p, view->members[rank], &source, error));
        if (rank != view->rank) {
            source->read_pass = p2p->pass;
        }
    }
    return SHOAL_OK;
}

/* Advances each active request as far as possible without blocking. */
static shoal_code run_pass(shoal_p2p *p2p, shoal_error *error)
{
    shoal_progress_queue *queue = p2p->context.queue;
    p2p->pass++;
    p2p->context.made_progress = false;
    for (shoal_request *next, *request = queue->active; request != nullptr; request = next) {
        next = request->next;
        SHOAL_TRY(request->call->kind == SHOAL_SEND ? advance_send(p2p, request, error)
                                                    : prepare_receive(p2p, request, error));
    }
    if (p2p->context.phase == SHOAL_P2P_FLUSHING && queue->active != nullptr) {
        SHOAL_TRY(mark_all_sources(p2p, queue->active->view, error));
    }
    for (size_t member = 0; member < p2p->capacity; member++) {
        shoal_p2p_peer *source = p2p->peers[member];
        if (source != nullptr && source->read_pass == p2p->pass) {
            SHOAL_TRY(read_from_peer(p2p, source, error));
        }
    }
    /* After any progress, an unexpected message may still match in the next pass. */
    for (shoal_request *next, *request = queue->active;
         request != nullptr && !p2p->context.made_progress; request = next) {
        next = request->next;
        if (request->call->kind == SHOAL_RECEIVE && !request->is_receiving) {
            fail_if_no_source(p2p, request);
        }
    }
    return SHOAL_OK;
}

/* Sleeps until one of the links that the last pass was blocked on is ready. */
static void poll_links(shoal_p2p *p2p, const shoal_request *awaited_request)
{
    uint64_t heartbeat_timeout_ms = p2p->context.heartbeat_timeout_ms;
    size_t count = 0;
    for (size_t member = 0; member < p2p->capacity; member++) {
        shoal_p2p_peer *peer = p2p->peers[member];
        if (peer == nullptr) {
            continue;
        }
        bool reads = peer->read_pass == p2p->pass && peer->in != nullptr && !peer->in_broken;
        bool writes = peer->blocked_pass == p2p->pass && peer->out != nullptr;
        if (reads && shoal_wait_get_elapsed_ms(&p2p->wait) >= heartbeat_timeout_ms &&
            shoal_link_is_unreachable(peer->in, heartbeat_timeout_ms)) {
            peer->in_broken = true;
            return;
        }
        if ((reads && !shoal_link_prepare_poll(peer->in, POLLIN, &p2p->fds[count++])) ||
            (writes && !shoal_link_prepare_poll(peer->out, POLLOUT, &p2p->fds[count++]))) {
            return;
        }
    }
    shoal_waiter *waiter = &p2p->context.queue->waiter;
    if (awaited_request != nullptr) {
        waiter->stats->kind = awaited_request->call->kind;
        waiter->stats->peer = awaited_request->call_context.root;
    }
    shoal_waiter_poll(waiter, &p2p->wait, p2p->fds, count);
}

/* Halts the group locally. The Report that follows makes the driver end it on all members. */
static void halt_on_timeout(shoal_p2p *p2p, const shoal_request *awaited_request)
{
    const shoal_peer *peer =
        shoal_peer_table_find(p2p->control->peer_table, awaited_request->call_context.root);
    shoal_error timeout_error;
    shoal_error_set(&timeout_error, SHOAL_DEADLINE_EXCEEDED,
                    "%s with tag %" PRIu64 " waited %.1f s for %s",
                    shoal_call_name(awaited_request->call->kind), awaited_request->call->tag,
                    (double)shoal_wait_get_elapsed_ms(&p2p->wait) / 1000,
                    peer != nullptr ? peer->name : "any member");
    p2p->control->p2p_failure.timed_out_ms = shoal_wait_get_elapsed_ms(&p2p->wait);
    shoal_control_state_request_freeze(p2p->control);
    shoal_control_state_halt(p2p->control, &timeout_error);
}

static bool should_yield(const shoal_p2p *p2p, const shoal_request *awaited_request)
{
    uint32_t member = awaited_request->call_context.root;
    const shoal_p2p_peer *peer = member < p2p->capacity ? p2p->peers[member] : nullptr;
    return p2p->wait.spin_count >= SPINS_BEFORE_YIELD ||
           (peer != nullptr && peer->in != nullptr && shoal_link_shares_cpu(peer->in));
}

/* Returns the error with which all requests end, or nullptr if they can advance. */
static inline const shoal_error *get_terminal_error(const shoal_p2p *p2p)
{
    static const shoal_error finished_error = {SHOAL_CANCELLED, "this member finished the group"};
    return p2p->control->events.halted                ? &p2p->control->events.halt_error
           : p2p->context.phase == SHOAL_P2P_FINISHED ? &finished_error
                                                      : nullptr;
}

static inline shoal_code advance_requests(void *state, shoal_readiness *readiness,
                                          shoal_error *error)
{
    shoal_p2p *p2p = state;
    const shoal_progress_queue *queue = p2p->context.queue;
    if (get_terminal_error(p2p) != nullptr) {
        *readiness = SHOAL_READINESS_DONE;
        return SHOAL_OK;
    }
    SHOAL_TRY(run_pass(p2p, error));
    if (queue->finished != nullptr || queue->yield_requested) {
        *readiness = SHOAL_READINESS_DONE;
    } else if (p2p->context.made_progress) {
        *readiness = SHOAL_READINESS_PROGRESS;
    } else if (p2p->awaited_request == nullptr) {
        *readiness = SHOAL_READINESS_SLEEP;
    } else {
        *readiness =
            should_yield(p2p, p2p->awaited_request) ? SHOAL_READINESS_YIELD : SHOAL_READINESS_SPIN;
    }
    return SHOAL_OK;
}

/* Only a request that a caller waits for can time out. */
static shoal_code sleep_on_links(void *state, shoal_error *error)
{
    shoal_p2p *p2p = state;
    if (p2p->awaited_request != nullptr &&
        shoal_wait_get_elapsed_ms(&p2p->wait) >= p2p->control->timeout_ms) {
        halt_on_timeout(p2p, p2p->awaited_request);
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_waiter_check_interrupt(&p2p->context.queue->waiter, &p2p->wait, error));
    poll_links(p2p, p2p->awaited_request);
    return SHOAL_OK;
}

shoal_code shoal_p2p_advance(shoal_p2p *p2p, const shoal_request *awaited_request,
                             shoal_error *error)
{
    shoal_progress_queue *queue = p2p->context.queue;
    queue->waiter.is_background = awaited_request == nullptr;
    p2p->awaited_request = awaited_request;
    shoal_code code =
        shoal_waiter_run(&queue->waiter, &p2p->wait, advance_requests, sleep_on_links, p2p, error);

    const shoal_error *terminal_error = get_terminal_error(p2p);
    while (terminal_error != nullptr && queue->active != nullptr) {
        shoal_queue_finish_request(queue, queue->active,
                                   shoal_error_copy(queue->active->error, terminal_error));
    }
    return code;
}

static void remove_peer(shoal_p2p *p2p, uint32_t member)
{
    /* Create the peer if necessary: the member may have opened a link that was never read. */
    shoal_p2p_peer *lost;
    if (get_or_create_peer(p2p, member, &lost, nullptr) == SHOAL_OK) {
        shoal_p2p_peer_clear(lost);
        free(lost);
        p2p->peers[member] = nullptr;
    }
}

void shoal_p2p_release_departed(shoal_p2p *p2p, const shoal_view *oldest_view)
{
    for (const shoal_view *view = oldest_view;
         view->previous != nullptr && view->epoch > p2p->released_epoch; view = view->previous) {
        for (uint32_t i = 0; i < view->lost_count; i++) {
            remove_peer(p2p, view->lost[i]);
        }
    }
    p2p->released_epoch = shoal_max(p2p->released_epoch, oldest_view->epoch);

    for (size_t member = 0; member < p2p->capacity; member++) {
        shoal_p2p_peer *peer = p2p->peers[member];
        if (peer != nullptr && peer->peer->state != SHOAL_PEER_ALIVE) {
            shoal_link_free(peer->out);
            peer->out = nullptr;
            if (peer->in_broken) {
                shoal_link_free(peer->in);
                peer->in = nullptr;
            }
        }
    }
}

void shoal_p2p_clear(shoal_p2p *p2p)
{
    for (size_t member = 0; member < p2p->capacity; member++) {
        if (p2p->peers[member] != nullptr) {
            shoal_p2p_peer_clear(p2p->peers[member]);
            free(p2p->peers[member]);
        }
    }
    free(p2p->peers);
    free(p2p->fds);
}
