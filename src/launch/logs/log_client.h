/* Blocking client of the log service (log_service.h). */
#ifndef SHOAL_LAUNCH_LOGS_LOG_CLIENT_H
#define SHOAL_LAUNCH_LOGS_LOG_CLIENT_H

#include <jansson.h>

#include "launch/job/job_record.h"
#include "launch/job/log_stream_id.h"

typedef struct shoal_log_client_options {
    bool follow; /* Continue reading until the job ends. */

    /* Unless nullptr, an object in which the client records how much of each log file it has
     * delivered. A later read with the same object skips that output. */
    json_t *read_offsets;

    /* Receives each chunk of output. If nullptr, only the final status is requested. */
    void (*on_output)(void *context, const shoal_log_stream_id *stream, const char *data,
                      size_t size_bytes);

    /* If set, called every SHOAL_PARTIAL_LINE_INTERVAL_MS with the monotonic time. */
    void (*on_tick)(void *context, uint64_t now_ms);

    /* If set, called for the first SIGINT, SIGTERM, SIGHUP or SIGQUIT, and reading continues. */
    void (*on_interrupt)(void *context, int signal);
    void *context;
} shoal_log_client_options;

/* Reads from `job->log_service_address` until the end of the stream. If the job has ended, also
 * writes its final status to `job->directory`. */
[[nodiscard]] shoal_code shoal_log_client_read(const shoal_job_record *job,
                                               const shoal_log_client_options *options,
                                               shoal_error *error);

/* Waits a few seconds for the final status of a job that is ending, and writes it to
 * `job->directory`. Ignores errors, and does nothing if the job has no log service. */
void shoal_log_client_fetch_final_status(const shoal_job_record *job);

#endif
