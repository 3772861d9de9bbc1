#include "rpc/grpc/rpc_context.h"

#include <stdlib.h>

shoal_rpc_context *shoal_rpc_context_new(uv_loop_t *loop, bool is_service,
                                         const shoal_service_options *options)
{
    shoal_rpc_context *rpc_context = malloc(sizeof *rpc_context + SHOAL_READ_BUFFER_BYTES);
    if (rpc_context == nullptr) {
        return nullptr;
    }

    *rpc_context =
        (shoal_rpc_context){.reference_count = 1, .is_service = is_service, .options = *options};
    if (options->message_bytes_max == 0) {
        rpc_context->options.message_bytes_max = SHOAL_RPC_MESSAGE_BYTES_DEFAULT;
    }
    if (options->calls_max == 0) {
        rpc_context->options.calls_max = SHOAL_RPC_CALLS_DEFAULT;
    }
    if (options->secret != nullptr) {
        shoal_rpc_context_set_secret(rpc_context, options->secret);
    }
    uv_idle_init(loop, &rpc_context->idle);
    shoal_list_init(&rpc_context->deferred_tasks);
    shoal_list_init(&rpc_context->connections);
    shoal_list_init(&rpc_context->detached_calls);
    return rpc_context;
}

shoal_rpc_context *shoal_rpc_context_retain(shoal_rpc_context *rpc_context)
{
    rpc_context->reference_count++;
    return rpc_context;
}

static void on_closed(uv_handle_t *idle)
{
    free(SHOAL_CONTAINER_OF(idle, shoal_rpc_context, idle));
}

void shoal_rpc_context_release(shoal_rpc_context *rpc_context)
{
    if (--rpc_context->reference_count == 0) {
        uv_close((uv_handle_t *)&rpc_context->idle, on_closed);
    }
}

void shoal_rpc_context_set_secret(shoal_rpc_context *rpc_context, const shoal_secret *secret)
{
    rpc_context->secret = *secret;
    rpc_context->options.secret = &rpc_context->secret;
}

void shoal_deferred_task_init(shoal_deferred_task *task, void (*run)(shoal_deferred_task *task))
{
    shoal_list_init(&task->link);
    task->run = run;
}

static void on_idle(uv_idle_t *idle)
{
    shoal_rpc_context_run_deferred(SHOAL_CONTAINER_OF(idle, shoal_rpc_context, idle));
}

void shoal_rpc_context_defer(shoal_rpc_context *rpc_context, shoal_deferred_task *task)
{
    if (shoal_list_is_empty(&task->link)) {
        shoal_list_append(&rpc_context->deferred_tasks, &task->link);
        uv_idle_start(&rpc_context->idle, on_idle);
    }
}

void shoal_rpc_context_run_deferred(shoal_rpc_context *rpc_context)
{
    while (!shoal_list_is_empty(&rpc_context->deferred_tasks)) {
        shoal_deferred_task *task =
            SHOAL_CONTAINER_OF(rpc_context->deferred_tasks.next, shoal_deferred_task, link);
        shoal_list_remove(&task->link);
        task->run(task);
    }
    uv_idle_stop(&rpc_context->idle);
}
