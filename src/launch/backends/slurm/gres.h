/* The generic resources (GRES) of an allocation. No environment variable has them per node, so
 * they are read from scontrol. */
#ifndef SHOAL_LAUNCH_BACKENDS_SLURM_GRES_H
#define SHOAL_LAUNCH_BACKENDS_SLURM_GRES_H

#include <stdio.h>

#include "launch/backends/slurm/distribution.h"

typedef struct shoal_slurm_gres {
    shoal_slurm_list gpus;
    bool has_other_gres; /* Such as a network interface. */
} shoal_slurm_gres;

/* Parses the record of `job_id` in `details`, the output of `scontrol --details show job`. */
[[nodiscard]] shoal_code shoal_slurm_gres_parse(FILE *details, const char *job_id,
                                                shoal_slurm_gres *out, shoal_error *error);

/* Queries the allocation that SLURM_JOB_ID names. Fails unless it has `node_count` nodes. */
[[nodiscard]] shoal_code shoal_slurm_gres_query(size_t node_count, shoal_slurm_gres *out,
                                                shoal_error *error);

#endif
