/* Selects the processes of a task that receive a signal, from what /proc shows of them.
 *
 * A program gets a signal alone, because it may need its children to handle it: a training script
 * reads from its data loader's workers until it has saved. A shell does not forward signals, so the
 * commands that it runs are selected too, by the same rules. */
#ifndef SHOAL_LAUNCH_AGENT_SIGNAL_TARGETS_H
#define SHOAL_LAUNCH_AGENT_SIGNAL_TARGETS_H

#include <stddef.h>
#include <sys/types.h>

/* A zeroed struct is an empty list. Release it with free(pids). */
typedef struct shoal_signal_targets {
    pid_t *pids; /* Each process precedes its descendants. */
    size_t count;
    size_t capacity;
} shoal_signal_targets;

/* Returns whether `signal_number` is SIGINT, SIGTERM, SIGHUP or SIGQUIT. */
bool shoal_is_stop_signal(int signal_number);

/* Sends `signal_number` to the process `program_pid`, a child of the caller, or to the commands
 * that it wraps, and replaces `targets` with the recipients. If `program_pid` is 0, starts from all
 * of the caller's children in its session instead.
 *
 * Returns false, having sent nothing, if /proc cannot be read or an allocation fails. */
[[nodiscard]] bool shoal_signal_targets_send(shoal_signal_targets *targets, pid_t program_pid,
                                             int signal_number);

/* Removes the processes that no longer exist from `targets`. */
void shoal_signal_targets_remove_exited(shoal_signal_targets *targets);

#endif
