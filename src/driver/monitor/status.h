/* The job's status and events as JSON; docs/monitoring.md describes the fields. Each function
 * returns a new reference, or null if allocation fails. */
#ifndef SHOAL_DRIVER_MONITOR_STATUS_H
#define SHOAL_DRIVER_MONITOR_STATUS_H

#include <jansson.h>

#include "driver/job/job.h"

/* The "version" of the status and of each event. Increment it when a field is removed or changes
 * meaning. */
constexpr int SHOAL_FORMAT_VERSION = 1;

json_t *shoal_status_build_document(const shoal_job *job, uint64_t wall_ms);

/* Returns the tasks' addresses by role, as in TF_CONFIG. */
json_t *shoal_status_build_cluster(const shoal_job *job);

/* Each builds one line of the event log. */
json_t *shoal_status_build_event(const shoal_job *job, const shoal_event *event, uint64_t wall_ms);
json_t *shoal_status_build_start_event(const shoal_job *job, uint64_t wall_ms);
json_t *shoal_status_build_end_event(const shoal_job *job, uint64_t wall_ms);

/* Builds a throughput sample. Also returns null while no member is active. */
json_t *shoal_status_build_sample_event(const shoal_job *job, uint64_t wall_ms);

#endif
