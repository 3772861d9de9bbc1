/* A supervised program on a libuv loop: its output, its exit status and signals to it. */
#ifndef SHOAL_LAUNCH_AGENT_PROCESS_H
#define SHOAL_LAUNCH_AGENT_PROCESS_H

#include <uv.h>

#include "launch/agent/supervisor.h"

typedef struct shoal_process shoal_process;

typedef struct shoal_exit_info {
    int status;
    int signal; /* The signal that terminated the program, or 0. */
} shoal_exit_info;

/* Called from the loop in this order, except that `on_output` may be called at any time before
 * `on_close`. `on_start` and `on_exit` may be nullptr. */
typedef struct shoal_process_callbacks {
    void (*on_start)(void *context, pid_t pid);
    void (*on_output)(void *context, bool is_stderr, const char *data, size_t size_bytes);

    /* The program has exited and all of its output has been delivered. Descendants may still be
     * running. */
    void (*on_exit)(void *context, shoal_exit_info exit_info);

    /* All descendants have exited. The shoal_process frees itself and must not be used again. */
    void (*on_close)(void *context, shoal_exit_info exit_info);
} shoal_process_callbacks;

/* Starts `program` under a supervisor. `callbacks` must outlive the process; `program` is used only
 * during the call. */
[[nodiscard]] shoal_code shoal_process_start(uv_loop_t *loop, const shoal_program *program,
                                             const shoal_process_callbacks *callbacks,
                                             void *context, shoal_process **out,
                                             shoal_error *error);

/* Sends `signal` to the program's process group, or as `spares_children` specifies. */
void shoal_process_signal(shoal_process *process, int signal);

/* Kills the program and its descendants after `delay_ms`, unless an earlier kill is scheduled. */
void shoal_process_kill_after(shoal_process *process, uint64_t delay_ms);

/* While `paused`, the pipes are not read, so the program blocks when they are full. */
void shoal_process_set_output_paused(shoal_process *process, bool paused);

/* Returns the path of the running `shoal` executable, in static storage. */
const char *shoal_get_executable_path(void);

#endif
