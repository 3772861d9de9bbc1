/* The supervisor: a small process between an agent and each program that it starts. `ps` shows it
 * as "keeper".
 *
 * It is a subreaper, so it inherits every orphan among the program's descendants, even after
 * setsid(). It kills them all when the program has exited or when its control socket closes, which
 * happens however the agent dies. It exits after the last descendant. */
#ifndef SHOAL_LAUNCH_AGENT_SUPERVISOR_H
#define SHOAL_LAUNCH_AGENT_SUPERVISOR_H

#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"
#include "launch/agent/terminal_input.h"

constexpr int SHOAL_INHERITED_FD = 4;

typedef struct shoal_program {
    char *const *arguments; /* Null-terminated. The first is looked up on PATH in `environment`. */
    char *const *environment;
    const char *directory; /* The working directory. Ignored if nullptr or missing on this host. */
    bool shares_stdin;     /* Otherwise stdin is /dev/null. */

    int inherited_fd; /* Unless 0, the program gets it as SHOAL_INHERITED_FD. */

    /* If not nullptr, supplies stdin instead, and the program has no controlling terminal. */
    const shoal_terminal_input *terminal;

    /* Stop signals, SIGUSR1 and SIGUSR2 go to the processes that signal_targets.h selects, and not
     * to the whole process group. The others get SIGTERM when those have exited after a stop. */
    bool spares_children;

    /* If the agent dies, the program gets SIGTERM and is killed after this time. If 0, it is killed
     * immediately. */
    uint64_t grace_ms;

    /* The program has a session of its own, and accepts SHOAL_SUPERVISOR_RELEASE. */
    bool may_be_released;
} shoal_program;

/* A flag for a signal number that the agent sends: the signal is dropped if the supervisor receives
 * it too, since its sender has then signalled every process, including the program. */
constexpr int SHOAL_SIGNAL_UNLESS_BROADCAST = 0x100;

/* Sent instead of a signal number: from now on the program continues if the agent dies, and its
 * output is then discarded. */
constexpr int SHOAL_SUPERVISOR_RELEASE = 0x200;

/* Each message on `control_fd` is one int. The agent sends signal numbers for the program.
 * The supervisor sends the program's pid, and later its wait status. */
typedef struct shoal_supervisor {
    pid_t pid;
    int control_fd;
} shoal_supervisor;

/* Forks a supervisor that runs `program` with `output_fds` as stdout and stderr. If exec fails, the
 * cause is written to that stderr and the exit status is 126 or 127, as in a shell. The caller
 * closes `out->control_fd` and reaps `out->pid`. */
[[nodiscard]] shoal_code shoal_supervisor_start(const shoal_program *program,
                                                const int output_fds[2], shoal_supervisor *out,
                                                shoal_error *error);

/* Prepares the calling process to start many supervisors. Raises its descriptor limit to the hard
 * limit (programs get the original one), and makes it a subreaper for the descendants of a killed
 * supervisor. */
void shoal_supervisor_prepare_parent(void);

/* Kills and reaps all descendants of the calling process, which must be a subreaper. */
void shoal_kill_descendants(void);

#endif
