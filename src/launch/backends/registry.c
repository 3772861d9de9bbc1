#include "launch/backends/registry.h"

#include <strings.h>

extern const shoal_backend shoal_local_backend;
extern const shoal_backend shoal_hosts_backend;
extern const shoal_backend shoal_kubernetes_backend;
extern const shoal_backend shoal_slurm_backend;
extern const shoal_backend shoal_yarn_backend;

const shoal_backend *const shoal_backends[] = {
    &shoal_local_backend, &shoal_hosts_backend,      &shoal_yarn_backend,
    &shoal_slurm_backend, &shoal_kubernetes_backend, nullptr,
};

const shoal_backend *shoal_backend_find(const char *name)
{
    for (const shoal_backend *const *backend = shoal_backends; *backend != nullptr; backend++) {
        if (strcasecmp(name, (*backend)->name) == 0) {
            return *backend;
        }
    }
    return nullptr;
}
