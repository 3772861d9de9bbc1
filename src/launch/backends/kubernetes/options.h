/* The --submit-option values of the Kubernetes backend. Each may start with "--". */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_OPTIONS_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_OPTIONS_H

#include "launch/job/job_config.h"

/* Returns the last value of the option `name`, "" for a flag, or nullptr if it is not given. */
const char *shoal_kubernetes_get_option(const shoal_job_config *config, const char *name);

/* The backend's `check`. */
[[nodiscard]] shoal_code shoal_kubernetes_check_config(const shoal_job_config *config,
                                                       shoal_error *error);

#endif
