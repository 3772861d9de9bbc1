/* A child process of the launcher that runs the job's agents, such as salloc. Its output goes to
 * the launcher's log, and its exit fails the job. Once an agent has joined, it outlives the
 * launcher if the job does. */
#ifndef SHOAL_LAUNCH_BACKENDS_AGENT_COMMAND_H
#define SHOAL_LAUNCH_BACKENDS_AGENT_COMMAND_H

#include "launch/backend.h"
#include "launch/util/string_list.h"

typedef struct shoal_agent_command_options {
    const shoal_string_list *arguments;
    const char *agent_name; /* That of its only agent, or nullptr if all agents are its own. */
    bool gets_stdin;        /* Its stdin is the launcher's, or the relay of the terminal. */

    /* The job's error if the command exits before an agent has joined, and after. These must be
     * string literals. Without the second, the job continues. */
    const char *start_failure;
    const char *exit_failure;
} shoal_agent_command_options;

/* For a backend's `open`. The command has the job's secret in its environment. */
[[nodiscard]] shoal_code shoal_agent_command_open(shoal_launch_context *launch,
                                                  const shoal_agent_command_options *options,
                                                  void **state, shoal_error *error);

/* A backend's `on_agent_joined` and `close`. */
void shoal_agent_command_on_joined(void *state, const char *name);
void shoal_agent_command_close(void *state, const shoal_job_result *result);

#endif
