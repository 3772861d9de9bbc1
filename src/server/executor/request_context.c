#include "server/executor/request_context.h"

#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "server/executor/thread_pool.h"

void shoal_request_context_init(shoal_request_context *context, shoal_loop *loop,
                                shoal_channel_cache *channel_cache)
{
    memset(context, 0, offsetof(shoal_request_context, failure));
    context->loop = loop;
    context->channel_cache = channel_cache;
}

void shoal_request_context_fail(shoal_request_context *context, const shoal_error *failure)
{
    if (context->has_failed) {
        return;
    }
    context->has_failed = true;
    if (!context->has_deferred_failure) {
        shoal_error_copy(&context->failure, failure);
    }
    for (shoal_cancellable *cancellable = context->cancellables; cancellable != nullptr;
         cancellable = cancellable->next) {
        cancellable->cancel(cancellable);
    }
}

void shoal_request_context_failf(shoal_request_context *context, shoal_code code,
                                 const char *format, ...)
{
    shoal_error failure;
    va_list arguments;
    va_start(arguments, format);
    shoal_error_vset(&failure, code, format, arguments);
    va_end(arguments);
    shoal_request_context_fail(context, &failure);
}

typedef union allocation_header {
    size_t size_bytes;
    max_align_t alignment;
} allocation_header;

void *shoal_request_context_allocate(shoal_request_context *context, size_t size_bytes)
{
    if (size_bytes > SHOAL_REQUEST_STATE_BYTES_MAX - context->allocated_bytes) {
        shoal_request_context_failf(context, SHOAL_RESOURCE_EXHAUSTED,
                                    "the pending calls, iterations and receives of this request "
                                    "exceed the limit of %zu MiB",
                                    SHOAL_REQUEST_STATE_BYTES_MAX / SHOAL_MIB);
        return nullptr;
    }
    allocation_header *header = calloc(1, sizeof *header + size_bytes);
    if (header == nullptr) {
        shoal_request_context_fail_memory(context, "a request's execution state");
        return nullptr;
    }
    header->size_bytes = size_bytes;
    context->allocated_bytes += size_bytes;
    return header + 1;
}

void shoal_request_context_free(shoal_request_context *context, void *memory)
{
    allocation_header *header = (allocation_header *)memory - 1;
    context->allocated_bytes -= header->size_bytes;
    free(header);
}

void shoal_request_context_add_cancellable(shoal_request_context *context,
                                           shoal_cancellable *cancellable)
{
    DL_APPEND(context->cancellables, cancellable);
}

void shoal_request_context_remove_cancellable(shoal_request_context *context,
                                              shoal_cancellable *cancellable)
{
    DL_DELETE(context->cancellables, cancellable);
}

static void complete_work_item(shoal_loop_task *task)
{
    shoal_work_item *work_item = SHOAL_CONTAINER_OF(task, shoal_work_item, task);
    if (work_item->code != SHOAL_OK) {
        shoal_request_context_failf(work_item->request_context, work_item->code, "%s",
                                    work_item->message != nullptr ? work_item->message
                                                                  : "no memory for a message");
        free(work_item->message);
    }
    work_item->on_done(work_item);
}

static void post_work_result(shoal_work_item *work_item, shoal_code code, const shoal_error *error)
{
    work_item->code = code;
    work_item->message = code != SHOAL_OK ? strdup(error->message) : nullptr;
    work_item->task.run = complete_work_item;
    shoal_loop_post(work_item->request_context->loop, &work_item->task);
}

static void run_work_item(shoal_loop_task *task)
{
    shoal_work_item *work_item = SHOAL_CONTAINER_OF(task, shoal_work_item, task);
    shoal_error error;
    post_work_result(work_item, work_item->run(work_item, &error), &error);
}

void shoal_request_context_offload(shoal_request_context *context, shoal_work_item *work_item)
{
    work_item->request_context = context;
    work_item->task.run = run_work_item;
    shoal_error error;
    shoal_code code =
        shoal_thread_pool_post(context->client->env->thread_pool, &work_item->task, &error);
    if (code != SHOAL_OK) {
        post_work_result(work_item, code, &error);
    }
}
