#include "launch/logs/console.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "base/thread.h"

/* Backpressure starts at this queue size. The writer thread wakes the loop below half of it. */
constexpr size_t QUEUE_FULL_BYTES = SHOAL_MIB;
constexpr int CLOSE_TIMEOUT_SECONDS = 2;

typedef struct chunk {
    struct chunk *prev;
    struct chunk *next;
    int fd;
    size_t size_bytes;
    char data[];
} chunk;

struct shoal_console {
    shoal_console_callbacks callbacks;
    uv_async_t wakeup; /* From the writer thread to the loop. */
    pthread_t writer;

    pthread_mutex_t mutex; /* Protects the fields below. */
    pthread_cond_t changed;
    chunk *queue;
    size_t queued_bytes;
    int write_errno; /* An errno value not yet reported to the loop, or 0. */
    bool is_full;
    bool closing;
};

/* Returns 0 or an errno value. Cancellation of the writer thread is enabled only in here. */
static int write_chunk(const chunk *next)
{
    int write_errno = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
    for (size_t written_bytes = 0; written_bytes < next->size_bytes && write_errno == 0;) {
        ssize_t size =
            write(next->fd, next->data + written_bytes, next->size_bytes - written_bytes);
        if (size >= 0) {
            written_bytes += (size_t)size;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = next->fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            write_errno = errno;
        }
    }
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    return write_errno;
}

static void remove_first_chunk(shoal_console *console)
{
    chunk *first = console->queue;
    DL_DELETE(console->queue, first);
    console->queued_bytes -= sizeof *first + first->size_bytes;
    free(first);
}

static void *run_writer(void *argument)
{
    shoal_console *console = argument;
    bool has_failed[STDERR_FILENO + 1] = {};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    pthread_mutex_lock(&console->mutex);
    while (console->queue != nullptr || !console->closing) {
        const chunk *next = console->queue;
        if (next == nullptr) {
            pthread_cond_broadcast(&console->changed);
            pthread_cond_wait(&console->changed, &console->mutex);
            continue;
        }
        pthread_mutex_unlock(&console->mutex);
        int write_errno = has_failed[next->fd] ? 0 : write_chunk(next);
        pthread_mutex_lock(&console->mutex);

        if (write_errno != 0) {
            has_failed[next->fd] = true;
            console->write_errno = write_errno;
        }
        remove_first_chunk(console);
        if (write_errno != 0 ||
            (console->is_full && console->queued_bytes < QUEUE_FULL_BYTES / 2)) {
            uv_async_send(&console->wakeup);
        }
    }
    pthread_mutex_unlock(&console->mutex);
    return nullptr;
}

static void on_wakeup(uv_async_t *wakeup)
{
    shoal_console *console = wakeup->data;
    pthread_mutex_lock(&console->mutex);
    bool has_drained = console->is_full && console->queued_bytes < QUEUE_FULL_BYTES;
    console->is_full &= !has_drained;
    int write_errno = console->write_errno;
    console->write_errno = 0;
    pthread_mutex_unlock(&console->mutex);

    if (write_errno != 0) {
        console->callbacks.on_write_error(console->callbacks.context, write_errno);
    }
    if (has_drained) {
        console->callbacks.on_backpressure(console->callbacks.context, false);
    }
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

shoal_code shoal_console_open(uv_loop_t *loop, shoal_console_callbacks callbacks,
                              shoal_console **out, shoal_error *error)
{
    shoal_console *console = malloc(sizeof *console);
    if (console == nullptr) {
        return shoal_fail_memory(error, "the console");
    }
    *console = (shoal_console){.callbacks = callbacks,
                               .wakeup.data = console,
                               .mutex = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER};
    int status = uv_async_init(loop, &console->wakeup, on_wakeup);
    if (status != 0) {
        free(console);
        return shoal_fail_errno(error, -status, "cannot open the console");
    }
    uv_unref((uv_handle_t *)&console->wakeup);

    shoal_code code = shoal_thread_start(&console->writer, "console", run_writer, console, error);
    if (code != SHOAL_OK) {
        uv_close((uv_handle_t *)&console->wakeup, on_closed);
        return code;
    }
    *out = console;
    return SHOAL_OK;
}

void shoal_console_write(shoal_console *console, int fd, const char *data, size_t size_bytes)
{
    chunk *last = malloc(sizeof *last + size_bytes);
    if (last == nullptr) {
        return; /* The output is still written to the log files. */
    }
    *last = (chunk){.fd = fd, .size_bytes = size_bytes};
    memcpy(last->data, data, size_bytes);

    pthread_mutex_lock(&console->mutex);
    DL_APPEND(console->queue, last);
    console->queued_bytes += sizeof *last + size_bytes;
    bool became_full = !console->is_full && console->queued_bytes >= QUEUE_FULL_BYTES;
    console->is_full |= became_full;
    pthread_mutex_unlock(&console->mutex);
    pthread_cond_broadcast(&console->changed);

    if (became_full) {
        console->callbacks.on_backpressure(console->callbacks.context, true);
    }
}

void shoal_console_flush(shoal_console *console)
{
    pthread_mutex_lock(&console->mutex);
    while (console->queue != nullptr) {
        pthread_cond_wait(&console->changed, &console->mutex);
    }
    pthread_mutex_unlock(&console->mutex);
}

void shoal_console_close(shoal_console *console, bool bounded_wait)
{
    pthread_mutex_lock(&console->mutex);
    console->closing = true;
    pthread_mutex_unlock(&console->mutex);
    pthread_cond_broadcast(&console->changed);

    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_TIMEOUT_SECONDS;
    if (pthread_timedjoin_np(console->writer, nullptr, bounded_wait ? &deadline : nullptr) != 0) {
        pthread_cancel(console->writer);
        pthread_join(console->writer, nullptr);
    }
    while (console->queue != nullptr) {
        remove_first_chunk(console);
    }
    uv_close((uv_handle_t *)&console->wakeup, on_closed);
}

bool shoal_is_color_enabled(int fd)
{
    const char *no_color = getenv("NO_COLOR");
    const char *terminal = getenv("TERM");
    return isatty(fd) && (no_color == nullptr || *no_color == '\0') &&
           (terminal == nullptr || strcmp(terminal, "dumb") != 0);
}
