/* The state that the connections and calls of one channel or service share.
 *
 * They never invoke their owner's callbacks, or write to a socket, inside a function that the owner
 * called. They queue a deferred task instead, and the context runs its tasks after each read and
 * before the loop blocks. This prevents reentrancy, and batches small messages into one write. */
#ifndef SHOAL_RPC_GRPC_RPC_CONTEXT_H
#define SHOAL_RPC_GRPC_RPC_CONTEXT_H

#include <stdatomic.h>

#include "rpc/grpc/list.h"
#include "rpc/grpc/service.h"
#include "rpc/tls/policy.h"

constexpr size_t SHOAL_READ_BUFFER_BYTES = 64 * SHOAL_KIB;

typedef struct shoal_deferred_task {
    shoal_list link;
    void (*run)(struct shoal_deferred_task *task);
} shoal_deferred_task;

typedef struct shoal_rpc_context {
    uv_idle_t idle; /* Active while `deferred_tasks` is not empty. */
    shoal_list deferred_tasks;
    shoal_list connections;
    shoal_list detached_calls; /* Paused client calls whose status has arrived. */
    atomic_size_t connection_count;
    size_t reference_count;
    bool is_service;
    bool closing;
    shoal_service_options options; /* A channel sets `message_bytes_max` and `secret`. */
    shoal_secret secret;           /* `options.secret` points here, or is nullptr without TLS. */
    shoal_encryption encryption;   /* Channel only. */
    uint8_t read_buffer[];         /* SHOAL_READ_BUFFER_BYTES, shared by the connections. */
} shoal_rpc_context;

/* Returns a context with one reference, or nullptr if the allocation fails. */
shoal_rpc_context *shoal_rpc_context_new(uv_loop_t *loop, bool is_service,
                                         const shoal_service_options *options);
shoal_rpc_context *shoal_rpc_context_retain(shoal_rpc_context *rpc_context);
void shoal_rpc_context_release(shoal_rpc_context *rpc_context);

/* Enables TLS on later connections, with a copy of `secret`. */
void shoal_rpc_context_set_secret(shoal_rpc_context *rpc_context, const shoal_secret *secret);

void shoal_deferred_task_init(shoal_deferred_task *task, void (*run)(shoal_deferred_task *task));

/* Queues `task` unless it is already queued. To cancel it, remove its `link`. */
void shoal_rpc_context_defer(shoal_rpc_context *rpc_context, shoal_deferred_task *task);

/* Runs tasks until the queue is empty, including those queued meanwhile. */
void shoal_rpc_context_run_deferred(shoal_rpc_context *rpc_context);

#endif
