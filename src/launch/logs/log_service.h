/* A gRPC service that streams a job's logs and final status to an owner who cannot access the
 * driver's job directory. It runs on the driver's loop. log_client.h is the client. */
#ifndef SHOAL_LAUNCH_LOGS_LOG_SERVICE_H
#define SHOAL_LAUNCH_LOGS_LOG_SERVICE_H

#include <uv.h>

#include "launch/job/job_record.h"
#include "launch/job/log_stream_id.h"

typedef struct shoal_log_service shoal_log_service;

typedef struct shoal_log_service_options {
    uint16_t port; /* 0 for an ephemeral one. */

    /* Unless 0, how long the service stays open after the job has ended, whoever has read it. */
    uint64_t retention_ms;
} shoal_log_service_options;

/* Listens on the host of the numeric `driver_address`, and sets
 * `job->log_service_address`. `job` must outlive the service. */
[[nodiscard]] shoal_code shoal_log_service_open(uv_loop_t *loop, const char *driver_address,
                                                shoal_log_service_options options,
                                                shoal_job_record *job, shoal_log_service **out,
                                                shoal_error *error);

/* Marks the job's files as final. The service frees itself when its clients have received them, or
 * after a timeout. If no client has followed the logs yet, it waits for one until that timeout. */
void shoal_log_service_finish(shoal_log_service *log_service);

#endif
