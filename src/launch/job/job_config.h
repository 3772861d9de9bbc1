/* A job's configuration, as requested by the user. proto/job_config.proto defines the fields. */
#ifndef SHOAL_LAUNCH_JOB_JOB_CONFIG_H
#define SHOAL_LAUNCH_JOB_JOB_CONFIG_H

#include "driver/common/spec.h"
#include "launch/util/gpu_pool.h"
#include "proto/job_config.pb-c.h"

typedef Shoal__JobConfig shoal_job_config;
typedef Shoal__JobConfig__Role shoal_role_config;

/* Returns the role called `name`, or nullptr if there is none. */
shoal_role_config *shoal_job_config_find_role(const shoal_job_config *config, const char *name);

/* Returns the maximum task count of `role`, including its spares. */
uint32_t shoal_role_config_count_tasks(const shoal_role_config *role);

/* Returns the sum of the maximum task counts of all roles. */
uint32_t shoal_job_config_count_tasks(const shoal_job_config *config);

/* Returns the number of GPUs that the maximum task counts of all roles need. */
uint64_t shoal_job_config_count_gpus(const shoal_job_config *config);

/* If --env sets CUDA_VISIBLE_DEVICES, which overrides each agent's own devices, initializes `pool`
 * from it and returns true. Otherwise leaves `pool` unchanged. */
bool shoal_job_config_get_gpu_pool(const shoal_job_config *config, shoal_gpu_pool *pool);

/* Returns whether `config` requests a queue or submit options. */
bool shoal_job_config_needs_scheduler(const shoal_job_config *config);

/* Returns the driver's subset of `config`. The result borrows strings from `config`. */
shoal_job_spec shoal_job_config_to_spec(const shoal_job_config *config,
                                        shoal_slot_supply slot_supply);

/* Serializes `config`. The caller frees `out->data`. */
[[nodiscard]] shoal_code shoal_job_config_pack(const shoal_job_config *config,
                                               ProtobufCBinaryData *out, shoal_error *error);

/* Parses `packed`. The caller frees `*out` with shoal_job_config_free. */
[[nodiscard]] shoal_code shoal_job_config_unpack(ProtobufCBinaryData packed, shoal_job_config **out,
                                                 shoal_error *error);

/* Frees a result of shoal_job_config_unpack. `config` may be nullptr. */
void shoal_job_config_free(shoal_job_config *config);

#endif
