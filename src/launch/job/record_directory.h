/* The subdirectory of a job's directory from which `shoal resume` takes over: the job's
 * configuration, and the files of the driver's record (driver/record/directory_store.h). */
#ifndef SHOAL_LAUNCH_JOB_RECORD_DIRECTORY_H
#define SHOAL_LAUNCH_JOB_RECORD_DIRECTORY_H

#include "driver/record/directory_store.h"
#include "launch/job/job_config.h"
#include "launch/job/job_record.h"

/* Stores `config` durably, along with the job's secret and job.json. */
[[nodiscard]] shoal_code shoal_record_directory_create(const shoal_job_record *job,
                                                       const shoal_job_config *config,
                                                       shoal_error *error);

/* The caller frees `*out` with shoal_job_config_free. Fails with SHOAL_NOT_FOUND if the job cannot
 * outlive its driver, or has ended. */
[[nodiscard]] shoal_code shoal_record_directory_load_config(const shoal_job_record *job,
                                                            shoal_job_config **out,
                                                            shoal_error *error);

/* Fails unless the directory has a record from which a driver could take over. */
[[nodiscard]] shoal_code shoal_record_directory_check(const shoal_job_record *job,
                                                      shoal_error *error);

/* Claims the next term. See shoal_directory_store_open. */
[[nodiscard]] shoal_code shoal_record_directory_open_store(const shoal_job_record *job,
                                                           const shoal_job_config *config,
                                                           shoal_directory_store *store,
                                                           shoal_error *error);

/* Returns the wall time at which a driver last used the directory, or 0. */
uint64_t shoal_record_directory_get_used_ms(const shoal_job_record *job);

/* For a job that has ended: removes the configuration, which may hold credentials, and empties the
 * record. Its files remain to fence an earlier driver that is still frozen. */
void shoal_record_directory_retire(const shoal_job_record *job, shoal_record_store *store);

#endif
