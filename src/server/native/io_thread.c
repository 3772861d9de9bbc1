#include "server/native/io_thread.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "server/native/methods.h"

/* A step has one open call for each edge from this task, and these calls depend on each other.
 * Reaching the limit would therefore deadlock, so it exceeds any realistic graph. */
constexpr uint32_t CALLS_MAX = 1 << 17;

typedef struct open_request {
    shoal_io_thread *io_thread;
    shoal_code code;
    shoal_error *error;
} open_request;

static void open_service(void *context)
{
    open_request *request = context;
    shoal_io_thread *io_thread = request->io_thread;
    size_t method_count;
    const shoal_method *methods =
        shoal_get_native_methods(io_thread->engine_state->shard != nullptr, &method_count);
    const shoal_service_options options = {
        .methods = methods,
        .method_count = method_count,
        .context = io_thread,
        .message_bytes_max = SHOAL_RPC_MESSAGE_BYTES_MAX,
        .calls_max = CALLS_MAX,
        .secret = io_thread->engine_state->tls_secret,
    };
    request->code = shoal_service_new(shoal_loop_get_uv(io_thread->loop), &options,
                                      &io_thread->service, request->error);
}

shoal_code shoal_io_thread_start(shoal_engine_state *engine_state, shoal_io_thread **out,
                                 shoal_error *error)
{
    shoal_io_thread *io_thread = calloc(1, sizeof *io_thread);
    if (io_thread == nullptr) {
        return shoal_fail_memory(error, "an I/O thread");
    }
    io_thread->engine_state = engine_state;
    open_request request = {io_thread, shoal_loop_start("shoal-io", &io_thread->loop, error),
                            error};
    if (request.code == SHOAL_OK) {
        shoal_loop_call(io_thread->loop, open_service, &request);
    }
    if (request.code != SHOAL_OK) {
        shoal_loop_stop(io_thread->loop);
        free(io_thread);
        return request.code;
    }
    shoal_thread_gate_init(&io_thread->gate, engine_state->shard, io_thread->loop);
    sem_init(&io_thread->drained, 0, 0);
    *out = io_thread;
    return SHOAL_OK;
}

typedef struct adopt_request {
    shoal_loop_task task;
    shoal_io_thread *io_thread;
    int fd;
} adopt_request;

static void run_adopt_request(shoal_loop_task *task)
{
    adopt_request *request = SHOAL_CONTAINER_OF(task, adopt_request, task);
    shoal_service_adopt(request->io_thread->service, request->fd);
    request->io_thread->pending_connection_count--;
    free(request);
}

void shoal_io_thread_adopt_connection(shoal_io_thread *io_thread, int fd)
{
    adopt_request *request = malloc(sizeof *request);
    if (request == nullptr) {
        close(fd);
        return;
    }
    *request = (adopt_request){.task.run = run_adopt_request, .io_thread = io_thread, .fd = fd};
    io_thread->pending_connection_count++;
    shoal_loop_post(io_thread->loop, &request->task);
}

size_t shoal_io_thread_get_connection_count(const shoal_io_thread *io_thread)
{
    size_t pending_count = io_thread->pending_connection_count;
    return pending_count + shoal_service_get_connection_count(io_thread->service);
}

void shoal_io_thread_end_request(shoal_io_thread *io_thread)
{
    if (--io_thread->request_count == 0 && io_thread->service == nullptr) {
        shoal_channel_cache_close(&io_thread->channel_cache);
        sem_post(&io_thread->drained);
    }
}

static void close_service(void *context)
{
    shoal_io_thread *io_thread = context;
    io_thread->request_count++;
    shoal_service_close(io_thread->service);
    io_thread->service = nullptr;
    shoal_io_thread_end_request(io_thread);
}

void shoal_io_thread_close(shoal_io_thread *io_thread)
{
    shoal_loop_call(io_thread->loop, close_service, io_thread);
}

void shoal_io_thread_free(shoal_io_thread *io_thread)
{
    while (sem_wait(&io_thread->drained) != 0 && errno == EINTR) {
    }
    shoal_loop_stop(io_thread->loop);
    sem_destroy(&io_thread->drained);
    free(io_thread);
}
