/* Host names in the allowlist may resolve late or change address. A connection that matches no
 * recent lookup is therefore kept pending while a round of lookups resolves every name again. It is
 * accepted as soon as a lookup returns its address, and rejected at the end of the first round that
 * began after it arrived. */
#include "server/acceptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/limits.h"
#include "rpc/net/listener.h"
#include "rpc/net/loop.h"
#include "rpc/net/resolve.h"
#include "rpc/net/socket.h"
#include "rpc/tls/detector.h"
#include "server/user_filter.h"

constexpr uint64_t ADDRESS_TTL_MS = 10000;
/* Keeps unlisted peers from making this server flood the name server. */
constexpr uint64_t ROUND_INTERVAL_MS_MIN = 200;
constexpr size_t CONCURRENT_LOOKUPS_MAX = 16;
constexpr int BIND_ATTEMPTS_MAX = 64;
constexpr size_t PENDING_CONNECTIONS_MAX = 512;
/* A client sends its first bytes as soon as it connects. A slower one is identified by its user. */
constexpr uint64_t TLS_DETECTION_TIMEOUT_MS = 1000;

typedef struct host_entry {
    shoal_acceptor *acceptor;
    shoal_lookup *lookup; /* nullptr unless a lookup is in progress. */
    uint64_t resolved_ms;
    shoal_address_list addresses;
} host_entry;

/* A connection that waits for lookups. */
typedef struct pending_connection {
    int fd;
    shoal_address peer;
    uint64_t deadline_round;
    struct pending_connection *prev, *next;
} pending_connection;

struct shoal_acceptor {
    const shoal_server_settings *settings;
    const shoal_address_allowlist *allowlist; /* That of `settings`. */
    shoal_acceptor_callback *on_accept;
    void *context;
    shoal_loop *loop;

    uint16_t port;
    size_t socket_count;
    int sockets[SHOAL_ADDRESSES_MAX]; /* -1 once a listener owns the socket. */
    shoal_listener *listeners[SHOAL_ADDRESSES_MAX];

    pending_connection *pending_connections;
    size_t pending_count;
    uv_timer_t round_timer;
    uint64_t round; /* The number of the most recently started round. */
    uint64_t round_start_ms;
    size_t next_host;
    size_t lookup_count;

    shoal_address_allowlist cluster_hosts; /* Empty unless the server is in a job. */
    shoal_tls_detector tls_detector;
    shoal_user_filter user_filter;
    shoal_refusal_log refusal_log;

    host_entry hosts[]; /* One for each of `allowlist->host_names`. */
};

static void reject_connection(shoal_acceptor *acceptor, int fd, const shoal_address *peer)
{
    char host[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_address_format_host(peer, host);
    shoal_refusal_log_write(
        &acceptor->refusal_log,
        "%s, which is not a host of the %s; --allow %s admits all of its users", host,
        shoal_server_settings_is_in_job(acceptor->settings) ? "job" : "cluster", host);
    close(fd);
}

static void remove_pending_connection(shoal_acceptor *acceptor, pending_connection *pending)
{
    DL_DELETE(acceptor->pending_connections, pending);
    acceptor->pending_count--;
    free(pending);
}

static void continue_round(shoal_acceptor *acceptor);

static void on_lookup(void *context, const shoal_address_list *addresses, const shoal_error *error)
{
    host_entry *entry = context;
    shoal_acceptor *acceptor = entry->acceptor;
    entry->lookup = nullptr;
    entry->resolved_ms = shoal_now_ms();
    entry->addresses = error == nullptr ? *addresses : (shoal_address_list){};

    pending_connection *pending, *next;
    DL_FOREACH_SAFE(acceptor->pending_connections, pending, next)
    {
        if (shoal_address_list_contains(&entry->addresses, &pending->peer)) {
            acceptor->on_accept(acceptor->context, pending->fd);
            remove_pending_connection(acceptor, pending);
        }
    }
    acceptor->lookup_count--;
    continue_round(acceptor);
}

static void begin_round(uv_timer_t *timer)
{
    shoal_acceptor *acceptor = timer->data;
    acceptor->round++;
    acceptor->round_start_ms = shoal_now_ms();
    acceptor->next_host = 0;
    continue_round(acceptor);
}

static void schedule_round(shoal_acceptor *acceptor)
{
    uint64_t elapsed_ms = shoal_now_ms() - acceptor->round_start_ms;
    if (acceptor->lookup_count == 0 && !uv_is_active((uv_handle_t *)&acceptor->round_timer)) {
        uv_timer_start(&acceptor->round_timer, begin_round,
                       elapsed_ms < ROUND_INTERVAL_MS_MIN ? ROUND_INTERVAL_MS_MIN - elapsed_ms : 0,
                       0);
    }
}

static void continue_round(shoal_acceptor *acceptor)
{
    while (acceptor->next_host < acceptor->allowlist->host_name_count &&
           acceptor->lookup_count < CONCURRENT_LOOKUPS_MAX) {
        host_entry *entry = &acceptor->hosts[acceptor->next_host];
        const char *name = acceptor->allowlist->host_names[acceptor->next_host++];
        entry->acceptor = acceptor;
        if (shoal_lookup_start(shoal_loop_get_uv(acceptor->loop), name, 0, on_lookup, entry,
                               &entry->lookup, nullptr) == SHOAL_OK) {
            acceptor->lookup_count++;
        }
    }
    if (acceptor->lookup_count > 0) {
        return;
    }
    pending_connection *pending, *next;
    DL_FOREACH_SAFE(acceptor->pending_connections, pending, next)
    {
        if (pending->deadline_round <= acceptor->round) {
            reject_connection(acceptor, pending->fd, &pending->peer);
            remove_pending_connection(acceptor, pending);
        }
    }
    if (acceptor->pending_connections != nullptr) {
        schedule_round(acceptor);
    }
}

static bool is_recently_resolved(const shoal_acceptor *acceptor, const shoal_address *peer)
{
    uint64_t now_ms = shoal_now_ms();
    for (size_t i = 0; i < acceptor->allowlist->host_name_count; i++) {
        const host_entry *entry = &acceptor->hosts[i];
        if (now_ms - entry->resolved_ms < ADDRESS_TTL_MS &&
            shoal_address_list_contains(&entry->addresses, peer)) {
            return true;
        }
    }
    return false;
}

static void check_address(void *context, int fd, const shoal_address *peer)
{
    shoal_acceptor *acceptor = context;
    if (shoal_address_allowlist_contains(acceptor->allowlist, peer) ||
        is_recently_resolved(acceptor, peer)) {
        acceptor->on_accept(acceptor->context, fd);
        return;
    }
    if (acceptor->allowlist->host_name_count == 0) {
        reject_connection(acceptor, fd, peer);
        return;
    }
    pending_connection *pending =
        acceptor->pending_count < PENDING_CONNECTIONS_MAX ? malloc(sizeof *pending) : nullptr;
    if (pending == nullptr) {
        close(fd); /* The client retries, and the names are resolved by then. */
        return;
    }
    *pending = (pending_connection){.fd = fd, .peer = *peer, .deadline_round = acceptor->round + 1};
    DL_APPEND(acceptor->pending_connections, pending);
    acceptor->pending_count++;
    schedule_round(acceptor);
}

static void admit_connection(void *context, int fd)
{
    shoal_acceptor *acceptor = context;
    acceptor->on_accept(acceptor->context, fd);
}

/* The engine sees the same first byte, so it serves a TLS connection only after the client has
 * proved the job's secret. That needs no voucher, and so works while the job has no driver. */
static void on_tls_detection(void *context, int fd, shoal_tls_detection detection)
{
    shoal_acceptor *acceptor = context;
    if (detection == SHOAL_TLS_DETECTION_TLS) {
        admit_connection(acceptor, fd);
    } else {
        shoal_address peer = shoal_socket_get_peer_address(fd);
        shoal_user_filter_check(&acceptor->user_filter, fd, &peer);
    }
}

static void on_connection(void *context, int fd, const shoal_address *peer)
{
    shoal_acceptor *acceptor = context;
    if (shoal_address_allowlist_contains(&acceptor->cluster_hosts, peer) &&
        !shoal_socket_is_within_host(fd, peer)) {
        shoal_tls_detector_add(&acceptor->tls_detector, fd);
    } else {
        shoal_user_filter_check(&acceptor->user_filter, fd, peer);
    }
}

/* Debian's /etc/hosts maps the host name to 127.0.1.1, which other hosts cannot reach. */
static bool is_debian_placeholder(const char *name, const shoal_address *address)
{
    shoal_address placeholder, numeric;
    shoal_address_from_host("127.0.1.1", 0, &placeholder);
    return shoal_address_is_same_host(address, &placeholder) &&
           !shoal_address_from_host(name, 0, &numeric);
}

static shoal_address_list choose_addresses(const shoal_host_port *listen_address)
{
    shoal_address_list found, chosen = {};
    if (shoal_resolve_host(listen_address->host, 0, &found, nullptr) != SHOAL_OK) {
        found.count = 0;
    }
    for (size_t i = 0; i < found.count; i++) {
        if (is_debian_placeholder(listen_address->host, &found.items[i])) {
            chosen.count = 0;
            break;
        }
        if (shoal_address_is_local(&found.items[i]) || shoal_address_is_wildcard(&found.items[i])) {
            chosen.items[chosen.count++] = found.items[i];
        }
    }
    if (chosen.count == 0) {
        shoal_address_from_host("", 0, &chosen.items[chosen.count++]);
    }
    return chosen;
}

static void close_sockets(shoal_acceptor *acceptor)
{
    for (; acceptor->socket_count > 0; acceptor->socket_count--) {
        if (acceptor->sockets[acceptor->socket_count - 1] >= 0) {
            close(acceptor->sockets[acceptor->socket_count - 1]);
        }
    }
}

static shoal_code listen_on_addresses(shoal_acceptor *acceptor, shoal_address_list addresses,
                                      uint16_t port, shoal_error *error)
{
    auto open_socket = shoal_server_settings_is_in_job(acceptor->settings)
                           ? shoal_socket_listen_reserved
                           : shoal_socket_listen;
    acceptor->port = port;
    for (size_t i = 0; i < addresses.count; i++) {
        shoal_address_set_port(&addresses.items[i], acceptor->port);
        SHOAL_TRY(open_socket(&addresses.items[i], &acceptor->sockets[i], error));
        acceptor->socket_count++;
        shoal_address bound = shoal_socket_get_local_address(acceptor->sockets[i]);
        acceptor->port = shoal_address_get_port(&bound);
    }
    return SHOAL_OK;
}

static shoal_code borrow_agent_socket(shoal_acceptor *acceptor, uint16_t port, shoal_error *error)
{
    int agent_fd = acceptor->settings->listen_fd;
    acceptor->sockets[0] = fcntl(agent_fd, F_DUPFD_CLOEXEC, 0);
    if (acceptor->sockets[0] < 0 || fcntl(agent_fd, F_SETFD, FD_CLOEXEC) != 0) {
        return shoal_fail_errno(error, errno, "cannot use the socket in " SHOAL_LISTEN_FD_VARIABLE);
    }
    acceptor->socket_count = 1;
    acceptor->port = port;
    return SHOAL_OK;
}

static shoal_code open_sockets(shoal_acceptor *acceptor, const shoal_host_port *listen_address,
                               shoal_error *error)
{
    if (acceptor->settings->replica_count > 1 && listen_address->port != 0) {
        return borrow_agent_socket(acceptor, listen_address->port, error);
    }
    shoal_address_list addresses = choose_addresses(listen_address);
    /* The port that the kernel picks for the first address may be in use on another address. */
    for (int attempt = 1;; attempt++) {
        shoal_code code = listen_on_addresses(acceptor, addresses, listen_address->port, error);
        if (code == SHOAL_OK || listen_address->port != 0 || attempt == BIND_ATTEMPTS_MAX) {
            return code;
        }
        close_sockets(acceptor);
    }
}

shoal_code shoal_acceptor_new(const shoal_host_port *listen_address,
                              const shoal_server_settings *settings, shoal_acceptor **out,
                              shoal_error *error)
{
    const shoal_address_allowlist *allowlist = &settings->address_allowlist;
    shoal_acceptor *acceptor =
        calloc(1, sizeof *acceptor + allowlist->host_name_count * sizeof acceptor->hosts[0]);
    if (acceptor == nullptr) {
        return shoal_fail_memory(error, "a connection acceptor");
    }
    acceptor->settings = settings;
    acceptor->allowlist = allowlist;
    shoal_code code = open_sockets(acceptor, listen_address, error);
    if (code == SHOAL_OK && shoal_server_settings_is_in_job(settings)) {
        code = shoal_address_allowlist_init(&acceptor->cluster_hosts, settings->cluster, nullptr, 0,
                                            error);
    }
    if (code != SHOAL_OK) {
        shoal_acceptor_free(acceptor);
        return code;
    }
    *out = acceptor;
    return SHOAL_OK;
}

uint16_t shoal_acceptor_get_port(const shoal_acceptor *acceptor)
{
    return acceptor->port;
}

typedef struct start_request {
    shoal_acceptor *acceptor;
    shoal_code code;
    shoal_error *error;
} start_request;

static void start_listeners(void *context)
{
    start_request *request = context;
    shoal_acceptor *acceptor = request->acceptor;
    uv_loop_t *loop = shoal_loop_get_uv(acceptor->loop);
    uv_timer_init(loop, &acceptor->round_timer);
    acceptor->round_timer.data = acceptor;
    acceptor->tls_detector = (shoal_tls_detector){.loop = loop,
                                                  .timeout_ms = TLS_DETECTION_TIMEOUT_MS,
                                                  .on_detected = on_tls_detection,
                                                  .context = acceptor};
    const shoal_user_filter_options filter_options = {.settings = acceptor->settings,
                                                      .refusal_log = &acceptor->refusal_log,
                                                      .on_admitted = admit_connection,
                                                      .on_foreign_host = check_address,
                                                      .context = acceptor};
    shoal_user_filter_init(&acceptor->user_filter, loop, &filter_options);
    for (size_t i = 0; i < acceptor->socket_count && request->code == SHOAL_OK; i++) {
        request->code = shoal_listener_new(loop, acceptor->sockets[i], on_connection, acceptor,
                                           &acceptor->listeners[i], request->error);
        acceptor->sockets[i] = -1;
    }
}

shoal_code shoal_acceptor_start(shoal_acceptor *acceptor, shoal_acceptor_callback *on_accept,
                                void *context, shoal_error *error)
{
    acceptor->on_accept = on_accept;
    acceptor->context = context;
    SHOAL_TRY(shoal_loop_start("shoal-acceptor", &acceptor->loop, error));
    start_request request = {.acceptor = acceptor, .error = error};
    shoal_loop_call(acceptor->loop, start_listeners, &request);
    return request.code;
}

static void close_loop_handles(void *context)
{
    shoal_acceptor *acceptor = context;
    for (size_t i = 0; i < acceptor->socket_count; i++) {
        shoal_listener_close(acceptor->listeners[i]);
    }
    for (size_t i = 0; i < acceptor->allowlist->host_name_count; i++) {
        shoal_lookup_cancel(acceptor->hosts[i].lookup);
    }
    while (acceptor->pending_connections != nullptr) {
        close(acceptor->pending_connections->fd);
        remove_pending_connection(acceptor, acceptor->pending_connections);
    }
    shoal_tls_detector_close(&acceptor->tls_detector);
    shoal_user_filter_close(&acceptor->user_filter);
    uv_close((uv_handle_t *)&acceptor->round_timer, nullptr);
}

void shoal_acceptor_free(shoal_acceptor *acceptor)
{
    if (acceptor->loop != nullptr) {
        shoal_loop_call(acceptor->loop, close_loop_handles, acceptor);
        shoal_loop_stop(acceptor->loop);
    }
    close_sockets(acceptor);
    shoal_address_allowlist_clear(&acceptor->cluster_hosts);
    free(acceptor);
}
