/* Runs a launcher in the background, for --detach. */
#ifndef SHOAL_CLI_DETACH_H
#define SHOAL_CLI_DETACH_H

#include "base/error.h"

/* Calls `run`, which returns an exit status, in a child process with a new session. `ready_fd` is
 * for shoal_launcher_options. Blocks until the launcher has detached or exited, and sets
 * `*is_ready` to which it was. One that exits has printed its error. */
[[nodiscard]] shoal_code shoal_detach_launcher(int (*run)(void *context, int ready_fd),
                                               void *context, bool *is_ready, shoal_error *error);

#endif
