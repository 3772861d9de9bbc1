/* Relays the launcher's terminal to its tasks, through a pseudoterminal that is their stdin.
 *
 * Tasks run outside the terminal's foreground process group, so that Ctrl-C and Ctrl-Z reach only
 * the launcher, and therefore cannot read the terminal themselves. The launcher reads it only while
 * it is in the foreground and a task is waiting for input. So a background job is never stopped,
 * and input that is meant for the shell or a pager stays in the terminal.
 *
 * All functions and callbacks run on the loop's thread. */
#ifndef SHOAL_LAUNCH_AGENT_TERMINAL_INPUT_H
#define SHOAL_LAUNCH_AGENT_TERMINAL_INPUT_H

#include <uv.h>

#include "base/error.h"

typedef struct shoal_terminal_input shoal_terminal_input;

/* Called after relaying a line whose newline the terminal has echoed. */
typedef void shoal_line_entered_fn(void *context);

/* Starts to relay stdin, which must be a terminal. The relay does not keep `loop` running. */
[[nodiscard]] shoal_code shoal_terminal_input_open(uv_loop_t *loop,
                                                   shoal_line_entered_fn *on_line_entered,
                                                   void *context, shoal_terminal_input **out,
                                                   shoal_error *error);

/* Returns the descriptor for the tasks' stdin, which `input` owns. */
int shoal_terminal_input_get_task_fd(const shoal_terminal_input *input);

/* Inspects a chunk of a task's output. A prompt is the only sign of a task that waits for input in
 * poll() and not in read(). */
void shoal_terminal_input_observe_output(shoal_terminal_input *input, const char *data,
                                         size_t size_bytes);

/* Restores the terminal's modes. `input` is freed when the loop next runs. */
void shoal_terminal_input_close(shoal_terminal_input *input);

#endif
