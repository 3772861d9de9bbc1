/* Balances members across the CPUs in their affinity masks. Members that yield to each other on one
 * CPU appear cache-hot to the kernel, which leaves them there for seconds while another CPU has
 * less load. */
#ifndef SHOAL_GROUP_OS_CPU_BALANCE_H
#define SHOAL_GROUP_OS_CPU_BALANCE_H

#include <sched.h>
#include <stdint.h>

/* Long enough that balancing is cheap even if the kernel reverts every migration. */
constexpr uint64_t SHOAL_CPU_BALANCE_INTERVAL_NS = 2'000'000;

/* Limits the rate of balancing. Zero-initialize before use. */
typedef struct shoal_cpu_balancer {
    uint64_t due_ns;
} shoal_cpu_balancer;

/* The member count of each CPU. Zero-initialize before use. */
typedef struct shoal_cpu_load {
    uint16_t member_counts[CPU_SETSIZE];
} shoal_cpu_load;

/* Returns true at most once per SHOAL_CPU_BALANCE_INTERVAL_NS. */
static inline bool shoal_cpu_balancer_is_due(shoal_cpu_balancer *balancer, uint64_t now_ns)
{
    if (now_ns < balancer->due_ns) {
        return false;
    }
    balancer->due_ns = now_ns + SHOAL_CPU_BALANCE_INTERVAL_NS;
    return true;
}

static inline void shoal_cpu_load_add(shoal_cpu_load *load, uint32_t cpu)
{
    load->member_counts[cpu % CPU_SETSIZE]++;
}

/* Migrates the calling thread from `cpu` to an allowed CPU with at least two fewer members, if
 * there is one. The thread's affinity mask is restored afterwards. */
void shoal_cpu_migrate_thread(const shoal_cpu_load *load, uint32_t cpu);

#endif
