/* Formats a job's resource requests and submit options for the classes in java/yarn. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_RESOURCE_REQUEST_H
#define SHOAL_LAUNCH_BACKENDS_YARN_RESOURCE_REQUEST_H

#include "launch/job/job_config.h"
#include "launch/util/string_list.h"

constexpr size_t SHOAL_YARN_REQUEST_BYTES = SHOAL_ROLE_BYTES_MAX + 64;

/* Returns the memory of each of the role's containers, in MiB. */
size_t shoal_yarn_get_memory_mib(const shoal_role_config *role);

/* Formats a request for `count` containers as "ROLE,COUNT,MIB,CPUS,GPUS". Returns `text`. */
const char *shoal_yarn_format_request(const shoal_role_config *role, uint32_t count,
                                      char text[SHOAL_YARN_REQUEST_BYTES]);

/* Fails if a --submit-option is unknown or malformed. */
[[nodiscard]] shoal_code shoal_yarn_check_options(const shoal_job_config *config,
                                                  shoal_error *error);

/* Returns the value of the last --submit-option called `name`, or nullptr if there is none. */
const char *shoal_yarn_get_option(const shoal_job_config *config, const char *name);

/* Appends the arguments of `Client submit` that derive from `config`. */
void shoal_yarn_add_submit_arguments(const shoal_job_config *config, shoal_string_list *arguments);

#endif
