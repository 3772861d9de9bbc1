/* Runs the user's kubectl, so that their kubeconfig and credentials apply. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_KUBECTL_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_KUBECTL_H

#include <jansson.h>
#include <sys/types.h>

#include "base/error.h"

/* A running kubectl, with its output in two anonymous files. */
typedef struct shoal_kubectl {
    pid_t pid; /* 0 once it has been reaped. */
    int exit_status;
    int stdout_fd;
    int stderr_fd;
} shoal_kubectl;

/* Describes one run of kubectl. */
typedef struct shoal_kubectl_command {
    const char *scope; /* "NAMESPACE/CONTEXT"; an empty part selects kubectl's default. */
    const char *const *arguments; /* Null-terminated. */
    const json_t *input;          /* Its stdin, or nullptr. */

    /* It ignores the terminal's signals, and is killed when this process exits. */
    bool is_background;
} shoal_kubectl_command;

/* On success the caller closes `process`. */
[[nodiscard]] shoal_code shoal_kubectl_start(const shoal_kubectl_command *command,
                                             shoal_kubectl *process, shoal_error *error);

/* Reaps the process if it has exited. */
bool shoal_kubectl_is_running(shoal_kubectl *process);

/* Sets `error` from the stderr of a process that has failed, and returns its code. */
shoal_code shoal_kubectl_get_error(const shoal_kubectl *process, shoal_error *error);

/* Kills the process if it is running, and closes its files. */
void shoal_kubectl_close(shoal_kubectl *process);

/* Runs `command` to its end. Unless `output` is nullptr, parses its stdout into a new reference. */
[[nodiscard]] shoal_code shoal_kubectl_run(const shoal_kubectl_command *command, json_t **output,
                                           shoal_error *error);

#endif
