#include "launch/backends/slurm/variables.h"

#include <stdlib.h>

#include "base/macros.h"

/* A hidden variable is passed through srun with this prefix. */
#define SAVED_PREFIX "SHOAL_SAVED_"

static const struct {
    const char *name;
    const char *saved_name; /* nullptr for one that only directs srun, which tasks do not get. */
    bool is_gpu_request;
} VARIABLES[] = {
#define SAVED(variable) .name = (variable), .saved_name = SAVED_PREFIX variable
    {SAVED("SLURM_CPUS_PER_TASK")},
    {SAVED("SLURM_GPUS_PER_TASK")},
    {SAVED("SLURM_TRES_PER_TASK")},
    {SAVED("SLURM_NTASKS_PER_GPU")},
    {SAVED("SLURM_CPUS_PER_GPU"), .is_gpu_request = true},
    {SAVED("SLURM_GPUS"), .is_gpu_request = true},
    {SAVED("SLURM_GPUS_PER_NODE"), .is_gpu_request = true},
    {SAVED("SLURM_GPUS_PER_SOCKET"), .is_gpu_request = true},
#undef SAVED
    {.name = "SLURM_OVERLAP", .is_gpu_request = true},
    {.name = "SLURM_GRES", .is_gpu_request = true},
    {.name = "SRUN_CPUS_PER_TASK"},
    {.name = "SLURM_NTASKS_PER_CORE"},
    {.name = "SLURM_NTASKS_PER_NODE"},
    {.name = "SLURM_NTASKS_PER_SOCKET"},
    {.name = "SLURM_DISTRIBUTION"},
    {.name = "SLURM_GPU_BIND"},
    {.name = "SLURM_TRES_BIND"},
    {.name = "SLURM_EXACT"},
};

/* Unsets `name`. If it was set and `new_name` is not nullptr, sets `new_name` to its value. */
static void rename_variable(const char *name, const char *new_name)
{
    const char *value = getenv(name);
    if (value != nullptr && new_name != nullptr) {
        setenv(new_name, value, 1);
    }
    unsetenv(name);
}

void shoal_slurm_variables_hide(bool requests_gpus)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(VARIABLES); i++) {
        if (requests_gpus || !VARIABLES[i].is_gpu_request) {
            rename_variable(VARIABLES[i].name, VARIABLES[i].saved_name);
        }
    }
}

void shoal_slurm_variables_restore(void)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(VARIABLES); i++) {
        if (VARIABLES[i].saved_name != nullptr) {
            rename_variable(VARIABLES[i].saved_name, VARIABLES[i].name);
        }
    }
}
