/* The allocation's environment variables that srun would read as options for the agents' step. */
#ifndef SHOAL_LAUNCH_BACKENDS_SLURM_VARIABLES_H
#define SHOAL_LAUNCH_BACKENDS_SLURM_VARIABLES_H

/* Hides the per-task variables from srun, since each agent needs all of the job's resources on its
 * node. With `requests_gpus`, also hides those that would conflict with srun's --gpus. */
void shoal_slurm_variables_hide(bool requests_gpus);

/* In an agent, restores the hidden variables that describe resources, for its tasks to inherit. */
void shoal_slurm_variables_restore(void);

#endif
