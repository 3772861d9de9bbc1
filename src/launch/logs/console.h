/* The launcher's stdout and stderr. A separate thread writes to them, so that a stalled reader such
 * as a pager blocks the tasks that produce output, but never the driver. All functions and
 * callbacks run on the loop's thread. */
#ifndef SHOAL_LAUNCH_LOGS_CONSOLE_H
#define SHOAL_LAUNCH_LOGS_CONSOLE_H

#include <uv.h>

#include "base/error.h"

typedef struct shoal_console shoal_console;

typedef struct shoal_console_callbacks {
    /* Called when the queue becomes full and when it has drained. Producers should pause while
     * `is_full`. */
    void (*on_backpressure)(void *context, bool is_full);

    /* A write failed with the errno value `error_number`. Later output to that descriptor is
     * dropped. */
    void (*on_write_error)(void *context, int error_number);
    void *context;
} shoal_console_callbacks;

/* Starts the writer thread. The console does not keep `loop` running. */
[[nodiscard]] shoal_code shoal_console_open(uv_loop_t *loop, shoal_console_callbacks callbacks,
                                            shoal_console **out, shoal_error *error);

/* Queues a copy of `data` for `fd`, which is stdout or stderr. Order is preserved across both. */
void shoal_console_write(shoal_console *console, int fd, const char *data, size_t size_bytes);

/* Blocks until all queued output has been written. */
void shoal_console_flush(shoal_console *console);

/* Blocks until all queued output has been written or, with `bounded_wait`, for at most two seconds.
 * `console` is freed when the loop next runs. */
void shoal_console_close(shoal_console *console, bool bounded_wait);

/* Returns whether `fd` is a terminal, NO_COLOR is unset or empty, and TERM is not "dumb". */
bool shoal_is_color_enabled(int fd);

#endif
