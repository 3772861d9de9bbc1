#include "group/connect/link.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "group/os/adaptive_copy.h"
#include "group/os/fork_guard.h"
#include "group/os/shared_memory.h"
#include "rpc/net/socket.h"
#include "simd/copy.h"

constexpr size_t RING_BYTES = 256 * SHOAL_KIB;

/* A ring's counters are published at this granularity, so that both sides copy concurrently. */
constexpr size_t STRIDE_BYTES = 32 * SHOAL_KIB;

/* With this much left to read, the current data is evicted from the cache before it is used. */
constexpr size_t NON_TEMPORAL_BYTES_MIN = 4 * SHOAL_MIB;

/* Reading ahead receives a small message and its header in one system call. */
constexpr size_t READ_AHEAD_BYTES = 8 * SHOAL_KIB;

/* One side's counters and outgoing ring. The alignment prevents false sharing. */
typedef struct ring_endpoint {
    alignas(2 * SHOAL_CACHE_LINE_BYTES) _Atomic uint64_t written;
    _Atomic int cpu; /* The CPU of the last write. */
    alignas(2 * SHOAL_CACHE_LINE_BYTES) _Atomic uint64_t read;
    alignas(2 * SHOAL_CACHE_LINE_BYTES) atomic_bool is_sleeping;
    alignas(2 * SHOAL_CACHE_LINE_BYTES) char ring[RING_BYTES];
} ring_endpoint;

struct shoal_link {
    shoal_peer_connection connection;
    bool closed;

    ring_endpoint *endpoints; /* The initiator's and the acceptor's, or nullptr for TCP. */
    ring_endpoint *own;
    ring_endpoint *peer;
    uint64_t peer_read; /* A cached copy of `peer->read`. */
    shoal_adaptive_copier copier;

    size_t read_ahead_start;
    size_t read_ahead_end;
    char read_ahead[];
};

shoal_code shoal_link_connect(shoal_connector *connector, const shoal_link_key *key,
                              const shoal_peer *self, const shoal_peer *peer, shoal_error *error)
{
    int memory_fd = -1;
    if (self->peer_address.host_id == peer->peer_address.host_id) {
        SHOAL_TRY(
            shoal_shared_memory_create("shoal-link", 2 * sizeof(ring_endpoint), &memory_fd, error));
    }
    shoal_code code =
        shoal_connector_connect(connector, key, &peer->peer_address, memory_fd, error);
    shoal_fork_close_fd(memory_fd);
    return code;
}

static bool is_unix_socket(int socket)
{
    int domain = AF_UNSPEC;
    socklen_t size = sizeof domain;
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size);
    return domain == AF_UNIX;
}

static shoal_code map_rings(shoal_link *link, int memory_fd, bool is_initiator, shoal_error *error)
{
    void *endpoints;
    SHOAL_TRY(shoal_shared_memory_map(memory_fd, 2 * sizeof(ring_endpoint), &endpoints, error));
    link->endpoints = endpoints;
    link->own = &link->endpoints[!is_initiator];
    link->peer = &link->endpoints[is_initiator];
    return SHOAL_OK;
}

shoal_code shoal_link_new(shoal_peer_connection connection, bool is_initiator,
                          uint64_t heartbeat_timeout_ms, shoal_link **out, shoal_error *error)
{
    SHOAL_TRY(shoal_peer_connection_check(&connection, error));
    bool local = is_unix_socket(connection.socket);
    shoal_link *link = calloc(1, sizeof *link + (local ? 0 : READ_AHEAD_BYTES));
    shoal_code code = link == nullptr ? shoal_fail_memory(error, "a link")
                      : local         ? map_rings(link, connection.memory_fd, is_initiator, error)
                                      : SHOAL_OK;
    shoal_fork_close_fd(connection.memory_fd);
    connection.memory_fd = -1;
    if (code != SHOAL_OK) {
        shoal_peer_connection_close(&connection);
        free(link);
        return code;
    }

    if (!local && connection.socket >= 0) {
        shoal_socket_set_keepalive(connection.socket, heartbeat_timeout_ms);
    }
    link->connection = connection;
    link->closed = connection.socket < 0;
    *out = link;
    return SHOAL_OK;
}

void shoal_link_free(shoal_link *link)
{
    if (link == nullptr) {
        return;
    }
    if (link->endpoints != nullptr) {
        munmap(link->endpoints, 2 * sizeof(ring_endpoint));
    }
    shoal_peer_connection_close(&link->connection);
    free(link);
}

/* Stores `value` in `*counter`, and wakes the peer if it may be asleep. */
static void publish_counter(shoal_link *link, _Atomic uint64_t *counter, uint64_t value)
{
    *counter = value;
    if (link->peer->is_sleeping && atomic_exchange(&link->peer->is_sleeping, false)) {
        send(link->connection.socket, "", 1, MSG_NOSIGNAL);
    }
}

static size_t get_free_bytes(shoal_link *link, uint64_t written)
{
    if (written - link->peer_read == RING_BYTES) {
        link->peer_read = link->peer->read;
    }
    return RING_BYTES - (written - link->peer_read);
}

/* Returns how much of `size_bytes` fits between `position` and the next stride boundary. */
static size_t limit_to_stride(uint64_t position, size_t size_bytes)
{
    return shoal_min(size_bytes, STRIDE_BYTES - position % STRIDE_BYTES);
}

static ssize_t write_ring(shoal_link *link, const struct iovec *slices, size_t count)
{
    uint64_t start = atomic_load_explicit(&link->own->written, memory_order_relaxed);
    uint64_t written = start;
    size_t offset = 0;
    for (size_t free_bytes; count > 0 && (free_bytes = get_free_bytes(link, written)) > 0;) {
        size_t bytes = limit_to_stride(written, shoal_min(free_bytes, slices->iov_len - offset));
        shoal_adaptive_copy(&link->copier, link->own->ring + written % RING_BYTES,
                            (char *)slices->iov_base + offset, bytes);
        written += bytes;
        offset += bytes;
        if (written % STRIDE_BYTES == 0) {
            publish_counter(link, &link->own->written, written);
        }
        if (offset == slices->iov_len) {
            slices++;
            count--;
            offset = 0;
        }
    }
    if (written == start) {
        return link->closed ? -1 : 0;
    }
    atomic_store_explicit(&link->own->cpu, sched_getcpu(), memory_order_relaxed);
    publish_counter(link, &link->own->written, written);
    return (ssize_t)(written - start);
}

static ssize_t read_ring(shoal_link *link, char *buffer, size_t size_bytes)
{
    uint64_t read = atomic_load_explicit(&link->own->read, memory_order_relaxed);
    /* Fetch a short message in parallel with its counter, instead of after it. */
    __builtin_prefetch(link->peer->ring + read % RING_BYTES);
    size_t total = shoal_min(size_bytes, link->peer->written - read);
    void (*copy)(void *, const void *, size_t) =
        size_bytes >= NON_TEMPORAL_BYTES_MIN ? shoal_copy_streaming : shoal_copy;
    for (size_t done = 0; done < total;) {
        size_t bytes = limit_to_stride(read + done, total - done);
        copy(buffer + done, link->peer->ring + (read + done) % RING_BYTES, bytes);
        done += bytes;
        publish_counter(link, &link->own->read, read + done);
    }
    return total == 0 && link->closed ? -1 : (ssize_t)total;
}

/* Converts the result of sendmsg or recv to that of shoal_link_write or shoal_link_read. */
static ssize_t map_socket_result(ssize_t transferred)
{
    return transferred > 0                                          ? transferred
           : transferred < 0 && (errno == EAGAIN || errno == EINTR) ? 0
                                                                    : -1;
}

ssize_t shoal_link_write(shoal_link *link, const struct iovec *slices, size_t count)
{
    if (link->endpoints != nullptr) {
        return write_ring(link, slices, count);
    }
    return map_socket_result(shoal_peer_connection_send(&link->connection, slices, count));
}

ssize_t shoal_link_read(shoal_link *link, void *buffer, size_t size_bytes)
{
    if (link->endpoints != nullptr) {
        return read_ring(link, buffer, size_bytes);
    }
    if (link->read_ahead_start == link->read_ahead_end) {
        /* A TLS session reads ahead by itself. */
        bool direct = size_bytes >= READ_AHEAD_BYTES || link->connection.tls != nullptr;
        ssize_t received = map_socket_result(
            shoal_peer_connection_receive(&link->connection, direct ? buffer : link->read_ahead,
                                          direct ? size_bytes : READ_AHEAD_BYTES));
        if (direct || received <= 0) {
            return received;
        }
        link->read_ahead_start = 0;
        link->read_ahead_end = (size_t)received;
    }
    size_t bytes = shoal_min(size_bytes, link->read_ahead_end - link->read_ahead_start);
    memcpy(buffer, link->read_ahead + link->read_ahead_start, bytes);
    link->read_ahead_start += bytes;
    return (ssize_t)bytes;
}

bool shoal_link_shares_cpu(const shoal_link *link)
{
    return link->endpoints != nullptr &&
           atomic_load_explicit(&link->peer->cpu, memory_order_relaxed) == sched_getcpu();
}

bool shoal_link_is_unreachable(const shoal_link *link, uint64_t heartbeat_timeout_ms)
{
    const shoal_tls_session *tls = link->connection.tls;
    return link->endpoints == nullptr &&
           (shoal_socket_is_unreachable(link->connection.socket, heartbeat_timeout_ms) ||
            (tls != nullptr && shoal_tls_session_awaits_record_end(tls)));
}

static bool has_buffered_input(const shoal_link *link)
{
    const shoal_tls_session *tls = link->connection.tls;
    return tls != nullptr ? shoal_tls_session_has_buffered_input(tls)
                          : link->read_ahead_start < link->read_ahead_end;
}

bool shoal_link_prepare_poll(shoal_link *link, short events, struct pollfd *out)
{
    if (link->endpoints == nullptr) {
        *out = (struct pollfd){.fd = link->connection.socket, .events = events};
        return !link->closed && !(events & POLLIN && has_buffered_input(link));
    }

    /* Drain earlier wakeups, request a new one, and then check the rings again. */
    char wakeup_bytes[64];
    link->closed =
        map_socket_result(recv(link->connection.socket, wakeup_bytes, sizeof wakeup_bytes, 0)) < 0;
    link->own->is_sleeping = true;
    *out = (struct pollfd){.fd = link->connection.socket, .events = POLLIN};
    return !link->closed && !(events & POLLIN && link->peer->written != link->own->read) &&
           !(events & POLLOUT && get_free_bytes(link, link->own->written) > 0);
}
