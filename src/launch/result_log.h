/* The launcher's last messages. */
#ifndef SHOAL_LAUNCH_RESULT_LOG_H
#define SHOAL_LAUNCH_RESULT_LOG_H

#include "launch/backend.h"

/* Logs why the job was stopped or has failed, with the stderr of the tasks at fault. */
void shoal_launcher_log_result(shoal_launch_context *launch, const shoal_job_result *result);

#endif
