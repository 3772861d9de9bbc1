#include "rpc/net/resolve.h"

#include <errno.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/thread.h"

bool shoal_address_list_contains(const shoal_address_list *addresses, const shoal_address *host)
{
    for (size_t i = 0; i < addresses->count; i++) {
        if (shoal_address_is_same_host(&addresses->items[i], host)) {
            return true;
        }
    }
    return false;
}

shoal_code shoal_resolve_host(const char *host, uint16_t port, shoal_address_list *out,
                              shoal_error *error)
{
    if (shoal_address_from_host(host, port, &out->items[0])) {
        out->count = 1;
        return SHOAL_OK;
    }

    struct addrinfo *results;
    int status =
        getaddrinfo(host, nullptr, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &results);
    if (status == EAI_SYSTEM) {
        return shoal_fail_errno(error, errno, "cannot resolve %s", host);
    }
    if (status != 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "cannot resolve %s: %s", host,
                          gai_strerror(status));
    }

    out->count = 0;
    for (const struct addrinfo *entry = results;
         entry != nullptr && out->count < SHOAL_ADDRESSES_MAX; entry = entry->ai_next) {
        shoal_address *address = &out->items[out->count];
        memset(address, 0, sizeof *address);
        memcpy(address, entry->ai_addr, shoal_min(entry->ai_addrlen, sizeof *address));
        shoal_address_set_port(address, port);
        /* /etc/hosts may list a name twice, and a server cannot bind an address twice. */
        out->count += !shoal_address_list_contains(out, address);
    }
    freeaddrinfo(results);
    return SHOAL_OK;
}

/* Each lookup of a name runs on a detached thread. uv_getaddrinfo() cannot be cancelled once it has
 * started, and would delay the loop's shutdown. */
struct shoal_lookup {
    uv_async_t completion;
    atomic_uint reference_count; /* One for the loop, and one for the resolver thread. */
    pthread_mutex_t mutex;
    bool closed; /* Guarded by `mutex`. If set, `completion` must not be used. */

    shoal_host_port target;
    shoal_lookup_callback *on_done;
    void *context;

    shoal_code code;
    shoal_address_list addresses;
    shoal_error error;
};

static void release_lookup(shoal_lookup *lookup)
{
    if (atomic_fetch_sub(&lookup->reference_count, 1) == 1) {
        pthread_mutex_destroy(&lookup->mutex);
        free(lookup);
    }
}

static void *run_lookup(void *argument)
{
    shoal_lookup *lookup = argument;
    lookup->code = shoal_resolve_host(lookup->target.host, lookup->target.port, &lookup->addresses,
                                      &lookup->error);

    pthread_mutex_lock(&lookup->mutex);
    if (!lookup->closed) {
        uv_async_send(&lookup->completion);
    }
    pthread_mutex_unlock(&lookup->mutex);
    release_lookup(lookup);
    return nullptr;
}

static void on_closed(uv_handle_t *handle)
{
    release_lookup(handle->data);
}

void shoal_lookup_cancel(shoal_lookup *lookup)
{
    if (lookup == nullptr) {
        return;
    }
    pthread_mutex_lock(&lookup->mutex);
    lookup->closed = true;
    pthread_mutex_unlock(&lookup->mutex);
    uv_close((uv_handle_t *)&lookup->completion, on_closed);
}

static void on_completion(uv_async_t *completion)
{
    shoal_lookup *lookup = completion->data;
    shoal_lookup_cancel(lookup);
    bool found = lookup->code == SHOAL_OK;
    lookup->on_done(lookup->context, found ? &lookup->addresses : nullptr,
                    found ? nullptr : &lookup->error);
}

static shoal_code start_resolver(shoal_lookup *lookup, shoal_error *error)
{
    if (shoal_address_from_host(lookup->target.host, lookup->target.port,
                                &lookup->addresses.items[0])) {
        lookup->addresses.count = 1;
        lookup->reference_count = 1;
        uv_async_send(&lookup->completion);
        return SHOAL_OK;
    }

    pthread_t thread;
    lookup->reference_count = 2;
    shoal_code code = shoal_thread_start(&thread, "shoal-resolve", run_lookup, lookup, error);
    if (code != SHOAL_OK) {
        lookup->reference_count = 1;
        return code;
    }
    pthread_detach(thread);
    return SHOAL_OK;
}

shoal_code shoal_lookup_start(uv_loop_t *loop, const char *host, uint16_t port,
                              shoal_lookup_callback *on_done, void *context, shoal_lookup **out,
                              shoal_error *error)
{
    shoal_lookup *lookup = calloc(1, sizeof *lookup);
    if (lookup == nullptr) {
        return shoal_fail_memory(error, "a host name lookup");
    }
    int status = uv_async_init(loop, &lookup->completion, on_completion);
    if (status != 0) {
        free(lookup);
        return shoal_fail_errno(error, -status, "cannot resolve %s", host);
    }

    lookup->completion.data = lookup;
    pthread_mutex_init(&lookup->mutex, nullptr);
    snprintf(lookup->target.host, sizeof lookup->target.host, "%s", host);
    lookup->target.port = port;
    lookup->on_done = on_done;
    lookup->context = context;

    shoal_code code = start_resolver(lookup, error);
    if (code != SHOAL_OK) {
        shoal_lookup_cancel(lookup);
        return code;
    }
    *out = lookup;
    return SHOAL_OK;
}
