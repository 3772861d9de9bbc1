#include "rpc/net/loop.h"

#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd_limit.h"
#include "base/log.h"
#include "base/thread.h"

/* The descriptors that the first loop of a process needs. They include libuv's global signal pipe,
 * without which libuv aborts. */
constexpr size_t FIRST_LOOP_FD_COUNT = 6;

struct shoal_loop {
    uv_loop_t uv;
    uv_async_t wakeup;
    pthread_t thread;
    shoal_loop_task stop_task;

    pthread_mutex_t mutex; /* Guards the queue. */
    shoal_loop_task *head;
    shoal_loop_task **tail;
};

static thread_local const shoal_loop *current_loop;

shoal_code shoal_uv_loop_init(uv_loop_t *loop, shoal_error *error)
{
    static atomic_bool is_first = true;
    int status = is_first ? -shoal_fd_probe(FIRST_LOOP_FD_COUNT) : 0;
    if (status == 0) {
        status = uv_loop_init(loop);
        if (status != 0 && uv_backend_fd(loop) > 0) {
            close(uv_backend_fd(loop));
        }
    }
    if (status != 0) {
        return shoal_fail_errno(error, -status, "cannot create an event loop");
    }
    is_first = false;
    return SHOAL_OK;
}

/* Runs the tasks posted so far, and returns whether there were any. */
static bool run_tasks(shoal_loop *loop)
{
    pthread_mutex_lock(&loop->mutex);
    shoal_loop_task *task = loop->head;
    loop->head = nullptr;
    loop->tail = &loop->head;
    pthread_mutex_unlock(&loop->mutex);

    bool has_tasks = task != nullptr;
    while (task != nullptr) {
        shoal_loop_task *next = task->next;
        task->run(task);
        task = next;
    }
    return has_tasks;
}

static void on_wakeup(uv_async_t *wakeup)
{
    run_tasks(SHOAL_CONTAINER_OF(wakeup, shoal_loop, wakeup));
}

static void *run_loop(void *argument)
{
    shoal_loop *loop = argument;
    current_loop = loop;
    do {
        uv_run(&loop->uv, UV_RUN_DEFAULT);
    } while (run_tasks(loop));
    return nullptr;
}

static void free_loop(shoal_loop *loop)
{
    uv_close((uv_handle_t *)&loop->wakeup, nullptr);
    uv_run(&loop->uv, UV_RUN_NOWAIT);
    if (uv_loop_close(&loop->uv) != 0) {
        shoal_log(SHOAL_LOG_ERROR, "an event loop was stopped with handles still open");
        return;
    }
    pthread_mutex_destroy(&loop->mutex);
    free(loop);
}

shoal_code shoal_loop_start(const char *name, shoal_loop **out, shoal_error *error)
{
    shoal_loop *loop = calloc(1, sizeof *loop);
    if (loop == nullptr) {
        return shoal_fail_memory(error, "an event loop");
    }

    shoal_code code = shoal_uv_loop_init(&loop->uv, error);
    if (code != SHOAL_OK) {
        free(loop);
        return code;
    }
    uv_async_init(&loop->uv, &loop->wakeup,
                  on_wakeup); /* Reuses the loop's eventfd: cannot fail. */
    pthread_mutex_init(&loop->mutex, nullptr);
    loop->tail = &loop->head;

    code = shoal_thread_start(&loop->thread, name, run_loop, loop, error);
    if (code != SHOAL_OK) {
        free_loop(loop);
        return code;
    }
    *out = loop;
    return SHOAL_OK;
}

uv_loop_t *shoal_loop_get_uv(shoal_loop *loop)
{
    return &loop->uv;
}

bool shoal_loop_is_current(const shoal_loop *loop)
{
    return current_loop == loop;
}

void shoal_loop_post(shoal_loop *loop, shoal_loop_task *task)
{
    task->next = nullptr;
    pthread_mutex_lock(&loop->mutex);
    *loop->tail = task;
    loop->tail = &task->next;
    /* The wakeup is sent under the mutex, since the loop may be freed as soon as the task runs. */
    if (loop->head == task) {
        uv_async_send(&loop->wakeup);
    }
    pthread_mutex_unlock(&loop->mutex);
}

typedef struct blocking_task {
    shoal_loop_task task;
    void (*function)(void *context);
    void *context;
    sem_t done;
} blocking_task;

static void run_blocking_task(shoal_loop_task *task)
{
    blocking_task *blocking = SHOAL_CONTAINER_OF(task, blocking_task, task);
    blocking->function(blocking->context);
    sem_post(&blocking->done);
}

void shoal_loop_call(shoal_loop *loop, void (*function)(void *context), void *context)
{
    if (shoal_loop_is_current(loop)) {
        function(context);
        return;
    }

    blocking_task blocking = {
        .task.run = run_blocking_task, .function = function, .context = context};
    sem_init(&blocking.done, 0, 0);
    shoal_loop_post(loop, &blocking.task);
    while (sem_wait(&blocking.done) != 0 && errno == EINTR) {
    }
    sem_destroy(&blocking.done);
}

/* Lets uv_run() return once the other handles have closed. */
static void unref_wakeup(shoal_loop_task *task)
{
    uv_unref((uv_handle_t *)&SHOAL_CONTAINER_OF(task, shoal_loop, stop_task)->wakeup);
}

void shoal_loop_stop(shoal_loop *loop)
{
    if (loop == nullptr) {
        return;
    }
    loop->stop_task.run = unref_wakeup;
    shoal_loop_post(loop, &loop->stop_task);
    pthread_join(loop->thread, nullptr);
    free_loop(loop);
}
