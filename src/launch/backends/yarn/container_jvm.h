/* Starts a JVM in the ApplicationMaster's container, with the shipped jar and configuration. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_CONTAINER_JVM_H
#define SHOAL_LAUNCH_BACKENDS_YARN_CONTAINER_JVM_H

#include "launch/backends/yarn/jvm.h"
#include "launch/job/job_config.h"

/* Runs the jar's program `name`, as shoal_jvm_start does. Its stderr is this process's. */
[[nodiscard]] shoal_code shoal_container_jvm_start(shoal_jvm *jvm, uv_loop_t *loop,
                                                   const shoal_job_config *config, const char *name,
                                                   const shoal_string_list *arguments,
                                                   shoal_error *error);

#endif
