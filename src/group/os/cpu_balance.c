#include "group/os/cpu_balance.h"

void shoal_cpu_migrate_thread(const shoal_cpu_load *load, uint32_t cpu)
{
    cpu_set_t allowed;
    if (cpu >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return;
    }

    /* Collect all eligible CPUs, and let the kernel choose among them. */
    cpu_set_t targets;
    CPU_ZERO(&targets);
    int remaining = CPU_COUNT(&allowed);
    for (unsigned candidate = 0; remaining > 0; candidate++) {
        if (CPU_ISSET(candidate, &allowed)) {
            remaining--;
            if (load->member_counts[candidate] + 2 <= load->member_counts[cpu]) {
                CPU_SET(candidate, &targets);
            }
        }
    }
    if (CPU_COUNT(&targets) > 0 && sched_setaffinity(0, sizeof targets, &targets) == 0) {
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
}
