/* The part of the YARN backend that runs with the driver, in the ApplicationMaster's container. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_APPLICATION_MASTER_H
#define SHOAL_LAUNCH_BACKENDS_YARN_APPLICATION_MASTER_H

#include "launch/backend.h"

/* The application's final diagnostics are this prefix, the exit status and, unless the job
 * succeeded, ": " and the cause. */
#define SHOAL_YARN_EXIT_PREFIX "exit status "

/* The caller copies this and sets `default_listen_address`. */
extern const shoal_backend shoal_yarn_master_backend;

#endif
