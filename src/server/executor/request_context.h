/* The state shared by all work of one request. It is confined to the event loop that received the
 * request, so it needs no lock. The first failure cancels all pending work.
 *
 * Cheap kernels run inline on the loop, since a thread handoff costs more than most ops. Costs are
 * in bytes accessed. Expensive or blocking work is offloaded to the thread pool, and a request that
 * has used up its time slice yields to the loop's other requests. */
#ifndef SHOAL_SERVER_EXECUTOR_REQUEST_CONTEXT_H
#define SHOAL_SERVER_EXECUTOR_REQUEST_CONTEXT_H

#include "server/executor/channel_cache.h"
#include "server/executor/client_context.h"

constexpr size_t SHOAL_INLINE_COST_MAX = 2 * SHOAL_MIB;
constexpr size_t SHOAL_TIME_SLICE_COST = 8 * SHOAL_MIB;
constexpr size_t SHOAL_NODE_COST = 2 * SHOAL_KIB; /* The fixed cost of any op. */

/* Limits a request's function runs, iterations and pending nodes, which even a small function can
 * multiply. */
constexpr size_t SHOAL_REQUEST_STATE_BYTES_MAX = 128 * SHOAL_MIB;

/* An operation that may block indefinitely. `cancel` must not complete it synchronously. */
typedef struct shoal_cancellable {
    void (*cancel)(struct shoal_cancellable *cancellable);
    struct shoal_cancellable *prev, *next;
} shoal_cancellable;

typedef struct shoal_request_context {
    shoal_loop *loop;
    shoal_channel_cache *channel_cache;
    shoal_client_context *client; /* The owner sets `client` and `step`, and keeps them alive. */
    shoal_rendezvous_step *step;
    struct shoal_step_trace *trace; /* nullptr unless the client requested step statistics. */

    size_t slice_cost; /* Accumulated since the request last yielded. */
    size_t allocated_bytes;
    shoal_cancellable *cancellables;
    bool has_failed;
    bool has_deferred_failure; /* `failure` is not reported yet, and precedes any later one. */
    shoal_error failure;
} shoal_request_context;

void shoal_request_context_init(shoal_request_context *context, shoal_loop *loop,
                                shoal_channel_cache *channel_cache);

/* Records `failure` and cancels every cancellable. Does nothing after the first failure. */
void shoal_request_context_fail(shoal_request_context *context, const shoal_error *failure);

/* Fails `context` with `error` unless `code` is SHOAL_OK. Returns whether it is SHOAL_OK. */
static inline bool shoal_request_context_check(shoal_request_context *context, shoal_code code,
                                               const shoal_error *error)
{
    if (SHOAL_UNLIKELY(code != SHOAL_OK)) {
        shoal_request_context_fail(context, error);
    }
    return code == SHOAL_OK;
}

/* Like shoal_request_context_fail, with a formatted message. */
void shoal_request_context_failf(shoal_request_context *context, shoal_code code,
                                 const char *format, ...) SHOAL_PRINTF(3, 4) __attribute__((cold));

/* Returns zeroed memory that counts toward SHOAL_REQUEST_STATE_BYTES_MAX, or fails `context` and
 * returns nullptr. Release it with shoal_request_context_free. */
void *shoal_request_context_allocate(shoal_request_context *context, size_t size_bytes);
void shoal_request_context_free(shoal_request_context *context, void *memory);

#define shoal_request_context_fail_memory(context, object_name) \
    shoal_request_context_failf(context, SHOAL_RESOURCE_EXHAUSTED, "no memory for %s", object_name)

void shoal_request_context_add_cancellable(shoal_request_context *context,
                                           shoal_cancellable *cancellable);
void shoal_request_context_remove_cancellable(shoal_request_context *context,
                                              shoal_cancellable *cancellable);

/* If this returns true, the caller posts a loop task that resets `slice_cost` and resumes. */
static inline bool shoal_request_context_should_yield(const shoal_request_context *context)
{
    return context->slice_cost > SHOAL_TIME_SLICE_COST;
}

typedef struct shoal_work_item shoal_work_item;
struct shoal_work_item {
    /* Runs on a pool thread. May access only the `client` of the request context. */
    shoal_code (*run)(shoal_work_item *work_item, shoal_error *error);
    /* Runs later on the loop, exactly once. If `run` failed, the request context has failed. */
    void (*on_done)(shoal_work_item *work_item);

    shoal_request_context *request_context;
    shoal_loop_task task;
    shoal_code code;
    char *message;
};

/* Queues `work_item` on the thread pool. The caller sets `run` and `on_done`. */
void shoal_request_context_offload(shoal_request_context *context, shoal_work_item *work_item);

#endif
