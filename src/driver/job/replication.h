/* Connects the shard table (driver/shards/shard_table.h) to the job's ps tasks: it derives each
 * server's status from its task, and sends the servers what has changed. */
#ifndef SHOAL_DRIVER_JOB_REPLICATION_H
#define SHOAL_DRIVER_JOB_REPLICATION_H

#include "driver/job/job_state.h"

/* Sets up `job->shards`, which has no servers unless a role is replicated. */
[[nodiscard]] shoal_code shoal_replication_init(shoal_job *job, shoal_error *error);
void shoal_replication_clear(shoal_job *job);

bool shoal_task_is_replicated(const shoal_task *task);

/* Runs in each reconciliation pass, after exits are handled and before tasks start. */
void shoal_replication_advance(shoal_job *job);

/* Makes `stream` that of the server that sent `report`, sends it all shards, and sets `*out`. */
[[nodiscard]] shoal_code shoal_replication_attach_server(shoal_job *job,
                                                         const Shoal__ServerReport *report,
                                                         void *stream, shoal_task **out,
                                                         shoal_error *error);

void shoal_replication_handle_report(shoal_job *job, shoal_task *task,
                                     const Shoal__ServerReport *report);

#endif
