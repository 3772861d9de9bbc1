#include "group/transport/link_set.h"

#include <stdlib.h>

#include "base/error.h"
#include "group/connect/link.h"

typedef struct peer_link {
    shoal_link *link;
    bool is_requested;
    uint32_t queued_count;
    uint64_t blocked_pass; /* The last pass over the queue in which the link was full. */
} peer_link;

typedef struct queued_send {
    uint32_t rank;
    struct iovec remaining;
} queued_send;

struct shoal_link_set {
    shoal_transport_context *context;
    peer_link *peers;          /* Indexed by rank. */
    uint32_t *requested_ranks; /* Requested, but not yet connected. */
    uint32_t requested_count;
    queued_send *queue;
    size_t queued_count;
    uint64_t pass; /* Counts calls of write_queue. */
    struct pollfd *fds;
};

shoal_link_set *shoal_link_set_new(shoal_transport_context *context, size_t sends_max)
{
    shoal_link_set *links = calloc(1, sizeof *links);
    if (links == nullptr) {
        return nullptr;
    }
    uint32_t size = context->view->size;
    links->context = context;
    links->peers = calloc(size, sizeof *links->peers);
    links->requested_ranks = malloc(size * sizeof *links->requested_ranks);
    links->queue = malloc(sends_max * sizeof *links->queue);
    links->fds = malloc((size + 1) * sizeof *links->fds);
    if (links->peers == nullptr || links->requested_ranks == nullptr || links->queue == nullptr ||
        links->fds == nullptr) {
        shoal_link_set_free(links);
        return nullptr;
    }
    return links;
}

void shoal_link_set_free(shoal_link_set *links)
{
    if (links == nullptr) {
        return;
    }
    for (uint32_t rank = 0; links->peers != nullptr && rank < links->context->view->size; rank++) {
        shoal_link_free(links->peers[rank].link);
    }
    free(links->peers);
    free(links->requested_ranks);
    free(links->queue);
    free(links->fds);
    free(links);
}

/* Both ends request a link at the same step, and the lower rank initiates it. */
static shoal_link_key make_link_key(const shoal_link_set *links, uint32_t rank)
{
    uint32_t own_rank = links->context->view->rank;
    return shoal_transport_make_link_key(links->context, SHOAL_LINK_COLLECTIVE,
                                         own_rank < rank ? own_rank : rank,
                                         own_rank < rank ? rank : own_rank);
}

shoal_code shoal_link_set_request(shoal_link_set *links, uint32_t rank, shoal_error *error)
{
    const shoal_transport_context *context = links->context;
    uint32_t own_rank = context->view->rank;
    if (links->peers[rank].is_requested || rank == own_rank) {
        return SHOAL_OK;
    }
    links->peers[rank].is_requested = true;
    links->requested_ranks[links->requested_count++] = rank;
    if (own_rank > rank) {
        return SHOAL_OK;
    }
    shoal_link_key key = make_link_key(links, rank);
    return shoal_link_connect(context->connector, &key, shoal_transport_get_peer(context, own_rank),
                              shoal_transport_get_peer(context, rank), error);
}

static shoal_code report_broken_link(shoal_link_set *links, uint32_t rank)
{
    return shoal_transport_record_stall(links->context, SHOAL__REPORT__CAUSE__LINK_FAILED, rank);
}

shoal_code shoal_link_set_connect(shoal_link_set *links, shoal_error *error)
{
    shoal_transport_context *context = links->context;
    /* Outgoing connections first, so that detecting a failed connect does not depend on a peer. */
    for (int is_initiator = 1; is_initiator >= 0; is_initiator--) {
        for (uint32_t i = 0; i < links->requested_count; i++) {
            uint32_t rank = links->requested_ranks[i];
            if ((context->view->rank < rank) != is_initiator) {
                continue;
            }
            shoal_link_key key = make_link_key(links, rank);
            shoal_peer_connection connection;
            SHOAL_TRY(shoal_transport_wait_for_connection(context, &key, &connection, error));
            SHOAL_TRY(shoal_link_new(connection, is_initiator, context->heartbeat_timeout_ms,
                                     &links->peers[rank].link, error));
            if (connection.socket < 0) {
                return report_broken_link(links, rank);
            }
        }
    }
    links->requested_count = 0;
    return SHOAL_OK;
}

/* Writes as much of `send` as the link accepts. Returns false if the link is broken. */
static bool try_write(shoal_link_set *links, queued_send *send, bool *made_progress)
{
    ssize_t written = shoal_link_write(links->peers[send->rank].link, &send->remaining, 1);
    if (written > 0) {
        send->remaining.iov_base = (char *)send->remaining.iov_base + written;
        send->remaining.iov_len -= (size_t)written;
        *made_progress = true;
    }
    return written >= 0;
}

shoal_code shoal_link_set_send(shoal_link_set *links, uint32_t rank, const void *data,
                               size_t size_bytes)
{
    queued_send send = {rank, {(void *)data, size_bytes}};
    bool made_progress;
    if (links->peers[rank].queued_count == 0 && !try_write(links, &send, &made_progress)) {
        return report_broken_link(links, rank);
    }
    if (send.remaining.iov_len > 0) {
        links->queue[links->queued_count++] = send;
        links->peers[rank].queued_count++;
    }
    return SHOAL_OK;
}

/* Makes one pass over the queue, preserving the order of the sends on each link. */
static shoal_code write_queue(shoal_link_set *links, bool *made_progress)
{
    links->pass++;
    size_t remaining_count = 0;
    for (size_t i = 0; i < links->queued_count; i++) {
        queued_send send = links->queue[i];
        peer_link *peer = &links->peers[send.rank];
        if (peer->blocked_pass != links->pass && !try_write(links, &send, made_progress)) {
            return report_broken_link(links, send.rank);
        }
        if (send.remaining.iov_len == 0) {
            peer->queued_count--;
        } else {
            peer->blocked_pass = links->pass;
            links->queue[remaining_count++] = send;
        }
    }
    links->queued_count = remaining_count;
    return SHOAL_OK;
}

/* A receive or a flush in progress. */
typedef struct link_transfer {
    shoal_link_set *links;
    shoal_wait_timer *timer;
    uint32_t source_rank;
    char *data; /* The rest of the receive buffer, or nullptr for a flush. */
    size_t remaining_bytes;
} link_transfer;

static inline shoal_code advance_transfer(void *state, shoal_readiness *readiness, shoal_error *)
{
    link_transfer *transfer = state;
    shoal_link_set *links = transfer->links;
    bool is_receive = transfer->data != nullptr;
    if ((is_receive ? transfer->remaining_bytes : links->queued_count) == 0) {
        *readiness = SHOAL_READINESS_DONE;
        return SHOAL_OK;
    }

    bool made_progress = false;
    if (is_receive) {
        ssize_t read_bytes = shoal_link_read(links->peers[transfer->source_rank].link,
                                             transfer->data, transfer->remaining_bytes);
        if (read_bytes < 0) {
            return report_broken_link(links, transfer->source_rank);
        }
        transfer->data += read_bytes;
        transfer->remaining_bytes -= (size_t)read_bytes;
        made_progress = read_bytes > 0;
    }
    SHOAL_TRY(write_queue(links, &made_progress));
    *readiness = made_progress ? SHOAL_READINESS_PROGRESS : SHOAL_READINESS_YIELD;
    return SHOAL_OK;
}

/* Sleeps until the source is readable, or a link with queued sends is writable. */
static shoal_code sleep_on_links(void *state, shoal_error *error)
{
    const link_transfer *transfer = state;
    shoal_link_set *links = transfer->links;
    bool is_receive = transfer->data != nullptr;
    uint32_t awaited_rank = is_receive ? transfer->source_rank : links->queue[0].rank;
    SHOAL_TRY(shoal_transport_check_wait(links->context, transfer->timer, awaited_rank, error));

    uint64_t heartbeat_timeout_ms = links->context->heartbeat_timeout_ms;
    if (shoal_wait_get_elapsed_ms(transfer->timer) >= heartbeat_timeout_ms &&
        shoal_link_is_unreachable(links->peers[awaited_rank].link, heartbeat_timeout_ms)) {
        return report_broken_link(links, awaited_rank);
    }

    size_t fd_count = 0;
    for (uint32_t rank = 0; rank < links->context->view->size; rank++) {
        peer_link *peer = &links->peers[rank];
        short events = (short)((is_receive && rank == awaited_rank ? POLLIN : 0) |
                               (peer->queued_count > 0 ? POLLOUT : 0));
        if (events != 0 && !shoal_link_prepare_poll(peer->link, events, &links->fds[fd_count++])) {
            return SHOAL_OK;
        }
    }
    shoal_waiter_poll(links->context->waiter, transfer->timer, links->fds, fd_count);
    return SHOAL_OK;
}

/* Receives `size_bytes` from `rank` or, if `data` is nullptr, flushes the queue. */
static shoal_code run_transfer(shoal_link_set *links, uint32_t rank, void *data, size_t size_bytes,
                               shoal_error *error)
{
    shoal_wait_timer timer = {};
    link_transfer transfer = {links, &timer, rank, data, size_bytes};
    return shoal_waiter_run(links->context->waiter, &timer, advance_transfer, sleep_on_links,
                            &transfer, error);
}

shoal_code shoal_link_set_receive(shoal_link_set *links, uint32_t rank, void *data,
                                  size_t size_bytes, shoal_error *error)
{
    return run_transfer(links, rank, data, size_bytes, error);
}

shoal_code shoal_link_set_flush(shoal_link_set *links, shoal_error *error)
{
    return run_transfer(links, SHOAL_NO_RANK, nullptr, 0, error);
}
