/* The launcher: the process that hosts a job's driver and backend, prints the tasks' output and
 * writes their log files. */
#ifndef SHOAL_LAUNCH_LAUNCHER_H
#define SHOAL_LAUNCH_LAUNCHER_H

#include "launch/agent/terminal_input.h"
#include "launch/backend.h"

typedef struct shoal_launcher_options {
    /* Unless it is -1, the launcher detaches once its driver listens: it redirects stdin, stdout
     * and stderr to /dev/null, writes one byte to `ready_fd` and closes it. */
    int ready_fd;

    /* Required if the job has a driver timeout. With a previous record, the driver takes over. */
    shoal_record_store *store;

    /* For a takeover. */
    bool may_move;  /* Listen at the previous driver's address if possible, and else at another. */
    bool stops_job; /* Stop the job at once, and print none of its output. */
} shoal_launcher_options;

/* Runs the job until it ends, logs the result, and returns the exit status for `shoal run`.
 * `job->directory` must exist. The driver's address is saved in the job record once it listens.
 *
 * If the driver is replaced, or fails to take over, the job has not ended. The process then exits
 * with a message and status 1. */
int shoal_launcher_run(const shoal_job_config *config, shoal_job_record *job,
                       const shoal_backend *backend, const shoal_launcher_options *options);

/* ---- For backends, on the launcher's loop ---- */

/* Writes a message to the console and to shoal.log. */
void shoal_launcher_log(shoal_launch_context *launch, shoal_log_level level, const char *format,
                        ...) SHOAL_PRINTF(3, 4);

/* Writes the output of a backend's helper program to the console and to shoal.log. */
void shoal_launcher_relay_output(shoal_launch_context *launch, const char *data, size_t size_bytes);

/* Sends the final status to log clients, and then closes the log service. */
void shoal_launcher_finish_logs(shoal_launch_context *launch);

/* Starts to relay the launcher's terminal, and returns the relay, or nullptr if there is none. */
const shoal_terminal_input *shoal_launcher_relay_terminal(shoal_launch_context *launch);

/* Starts an agent with `slot_count` slots inside the launcher process. */
[[nodiscard]] shoal_code shoal_launcher_start_agent(shoal_launch_context *launch,
                                                    uint32_t slot_count, shoal_error *error);

#endif
