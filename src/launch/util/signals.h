/* Delivers the signals that a launcher or an agent handles to its libuv loop. */
#ifndef SHOAL_LAUNCH_UTIL_SIGNALS_H
#define SHOAL_LAUNCH_UTIL_SIGNALS_H

#include <uv.h>

constexpr size_t SHOAL_SIGNAL_COUNT = 8;

/* Set the callbacks and `context`, and zero the other fields. */
typedef struct shoal_signal_watcher {
    /* Called for SIGINT, SIGTERM, SIGHUP and SIGQUIT. */
    void (*on_stop)(void *context, int signal);

    /* Called for SIGUSR1 and SIGUSR2. If nullptr, they are ignored. */
    void (*on_user_signal)(void *context, int signal);

    /* Called for SIGTSTP and SIGCONT. If nullptr, they keep their default actions. */
    void (*on_job_control)(void *context, int signal);
    void *context;
    uv_signal_t handles[SHOAL_SIGNAL_COUNT];
    uint64_t last_stop_ms;
} shoal_signal_watcher;

/* Installs the handlers, which do not keep `loop` running. SIGHUP stays ignored under nohup. Also
 * ignores SIGPIPE and SIGXFSZ in the whole process. */
void shoal_signal_watcher_open(shoal_signal_watcher *watcher, uv_loop_t *loop);

/* Removes the handlers. `watcher` must remain valid until the loop has run again. */
void shoal_signal_watcher_close(shoal_signal_watcher *watcher);

#endif
