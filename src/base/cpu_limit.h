/* The CPU time that this process may use. Every function is thread-safe. */
#ifndef SHOAL_BASE_CPU_LIMIT_H
#define SHOAL_BASE_CPU_LIMIT_H

#include <stddef.h>

/* Returns the smallest CPU quota of the process's cgroup and its ancestors as a number of CPUs,
 * such as 0.25, or INFINITY if there is none. Only the first call reads it. */
[[nodiscard]] double shoal_get_cpu_quota(void);

/* Returns how many threads can run in parallel: the CPUs in the calling thread's affinity mask, or
 * the quota rounded up if that is less. The result is at least 1. */
[[nodiscard]] size_t shoal_get_cpu_count(void);

#endif
