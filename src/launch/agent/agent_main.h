/* Runs an agent as a standalone process, on a host or in a container. */
#ifndef SHOAL_LAUNCH_AGENT_AGENT_MAIN_H
#define SHOAL_LAUNCH_AGENT_AGENT_MAIN_H

#include "launch/agent/agent.h"

/* Which signals an agent forwards to its tasks. */
typedef enum shoal_signal_policy {
    SHOAL_FORWARD_USER_SIGNALS, /* SIGUSR1 and SIGUSR2. */

    /* For a scheduler that signals either the agent or every process: SIGUSR1 and SIGUSR2 unless
     * the tasks got them too. SIGTSTP, which precedes a suspension, stops the tasks until SIGCONT.
     */
    SHOAL_FORWARD_SCHEDULER_SIGNALS,
} shoal_signal_policy;

/* Runs an agent until the job ends or a stop signal arrives. Ignores the callbacks in `options`.
 *
 * Unless `log_directory` is nullptr, writes a copy of the tasks' output there. Unless
 * `stop_signal` is nullptr, sets it to the signal that stopped the agent, or to 0. */
[[nodiscard]] shoal_code shoal_agent_run(const shoal_agent_options *options,
                                         const char *log_directory,
                                         shoal_signal_policy signal_policy, int *stop_signal,
                                         shoal_error *error);

#endif
