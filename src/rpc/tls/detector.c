#include "rpc/tls/detector.h"

#include <stdlib.h>
#include <unistd.h>

#include <utlist.h>

#include "base/macros.h"

typedef struct shoal_pending_detection {
    shoal_tls_detector *detector;
    int fd;
    uv_poll_t poll;
    uv_timer_t timer;
    struct shoal_pending_detection *prev, *next;
} pending_detection;

static void on_timer_closed(uv_handle_t *timer)
{
    free(SHOAL_CONTAINER_OF(timer, pending_detection, timer));
}

static void on_poll_closed(uv_handle_t *poll)
{
    pending_detection *pending = SHOAL_CONTAINER_OF(poll, pending_detection, poll);
    uv_close((uv_handle_t *)&pending->timer, on_timer_closed);
}

/* Returns the socket. `pending` is freed in a later loop iteration. */
static int release_pending(pending_detection *pending)
{
    DL_DELETE(pending->detector->pending, pending);
    uv_timer_stop(&pending->timer);
    uv_close((uv_handle_t *)&pending->poll, on_poll_closed);
    return pending->fd;
}

static void finish_detection(pending_detection *pending)
{
    const shoal_tls_detector *detector = pending->detector;
    int fd = release_pending(pending);
    detector->on_detected(detector->context, fd, shoal_tls_detect(fd));
}

static void on_readable(uv_poll_t *poll, int, int)
{
    finish_detection(SHOAL_CONTAINER_OF(poll, pending_detection, poll));
}

static void on_timeout(uv_timer_t *timer)
{
    finish_detection(SHOAL_CONTAINER_OF(timer, pending_detection, timer));
}

void shoal_tls_detector_add(shoal_tls_detector *detector, int fd)
{
    shoal_tls_detection detection = shoal_tls_detect(fd);
    pending_detection *pending =
        detection == SHOAL_TLS_DETECTION_PENDING ? calloc(1, sizeof *pending) : nullptr;
    if (pending == nullptr || uv_poll_init_socket(detector->loop, &pending->poll, fd) != 0) {
        free(pending);
        detector->on_detected(detector->context, fd, detection);
        return;
    }
    pending->detector = detector;
    pending->fd = fd;
    DL_APPEND(detector->pending, pending);
    uv_poll_start(&pending->poll, UV_READABLE, on_readable);
    uv_timer_init(detector->loop, &pending->timer);
    uv_timer_start(&pending->timer, on_timeout, detector->timeout_ms, 0);
}

void shoal_tls_detector_close(shoal_tls_detector *detector)
{
    while (detector->pending != nullptr) {
        close(release_pending(detector->pending));
    }
}
