/* The registry of backends. To add one, list it in registry.c and in SHOAL_BACKEND_CHOICES. */
#ifndef SHOAL_LAUNCH_BACKENDS_REGISTRY_H
#define SHOAL_LAUNCH_BACKENDS_REGISTRY_H

#include "launch/backend.h"

/* The values of --on, for help and shell completion. */
#define SHOAL_BACKEND_CHOICES "local|yarn|slurm|kubernetes"

/* All backends, terminated by nullptr. */
extern const shoal_backend *const shoal_backends[];

/* Returns the backend called `name`, ignoring case, or nullptr if there is none. */
const shoal_backend *shoal_backend_find(const char *name);

#endif
