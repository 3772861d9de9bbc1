#include "rpc/net/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"

constexpr int ACCEPTS_PER_ITERATION = 64;
constexpr uint64_t RETRY_DELAY_MS = 50;

struct shoal_listener {
    uv_poll_t poll;
    uv_timer_t retry_timer;
    int fd;      /* -1 once closed. */
    bool warned; /* A failure has been logged since the backlog was last empty. */
    shoal_accept_callback *on_accept;
    void *context;
};

static void on_readable(uv_poll_t *poll, int status, int events);

static void on_retry(uv_timer_t *retry_timer)
{
    shoal_listener *listener = SHOAL_CONTAINER_OF(retry_timer, shoal_listener, retry_timer);
    uv_poll_start(&listener->poll, UV_READABLE, on_readable);
}

/* The socket stays readable while accept4() fails, so polling it would spin. */
static void pause_accepting(shoal_listener *listener, int errno_value)
{
    if (!listener->warned) {
        listener->warned = true;
        shoal_error error;
        shoal_fail_errno(&error, errno_value, "cannot accept a connection, and will retry");
        shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
    }
    uv_poll_stop(&listener->poll);
    uv_timer_start(&listener->retry_timer, on_retry, RETRY_DELAY_MS, 0);
}

static void on_readable(uv_poll_t *poll, int status, int /* events */)
{
    shoal_listener *listener = SHOAL_CONTAINER_OF(poll, shoal_listener, poll);
    if (status != 0) {
        pause_accepting(listener, -status);
        return;
    }

    for (int i = 0; i < ACCEPTS_PER_ITERATION && listener->fd >= 0; i++) {
        shoal_address peer = {.v6 = {}};
        int fd = accept4(listener->fd, &peer.any, &(socklen_t){sizeof peer},
                         SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            listener->on_accept(listener->context, fd, &peer);
        } else if (errno == EAGAIN) {
            listener->warned = false;
            return;
        } else if (errno != ECONNABORTED && errno != EINTR) {
            pause_accepting(listener, errno);
            return;
        }
    }
}

shoal_code shoal_listener_new(uv_loop_t *loop, int fd, shoal_accept_callback *on_accept,
                              void *context, shoal_listener **out, shoal_error *error)
{
    shoal_listener *listener = calloc(1, sizeof *listener);
    int status = listener == nullptr ? UV_ENOMEM : uv_poll_init_socket(loop, &listener->poll, fd);
    if (status != 0) {
        free(listener);
        close(fd);
        return shoal_fail_errno(error, -status, "cannot accept connections");
    }

    listener->fd = fd;
    listener->on_accept = on_accept;
    listener->context = context;
    uv_timer_init(loop, &listener->retry_timer);
    uv_poll_start(&listener->poll, UV_READABLE, on_readable);
    *out = listener;
    return SHOAL_OK;
}

static void on_retry_closed(uv_handle_t *retry_timer)
{
    free(SHOAL_CONTAINER_OF(retry_timer, shoal_listener, retry_timer));
}

static void on_poll_closed(uv_handle_t *poll)
{
    uv_close((uv_handle_t *)&SHOAL_CONTAINER_OF(poll, shoal_listener, poll)->retry_timer,
             on_retry_closed);
}

void shoal_listener_close(shoal_listener *listener)
{
    if (listener == nullptr) {
        return;
    }
    uv_timer_stop(&listener->retry_timer);
    uv_close((uv_handle_t *)&listener->poll, on_poll_closed);
    /* After close() alone, the socket would still be listening in a forked child. */
    shutdown(listener->fd, SHUT_RDWR);
    close(listener->fd);
    listener->fd = -1;
}
