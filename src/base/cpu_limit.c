#include "base/cpu_limit.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "base/cgroup.h"

static double cpu_quota;

static void read_cpu_quota(void)
{
    shoal_cgroup cgroup;
    shoal_cgroup_find("", "cpu", &cgroup);
    cpu_quota = shoal_cgroup_read_cpu_quota(&cgroup);
}

double shoal_get_cpu_quota(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cpu_quota);
    return cpu_quota;
}

/* uv_available_parallelism() is not used, because only some of its releases apply the quota, and
 * those round it down. */
static size_t count_allowed_cpus(void)
{
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (size_t)count : 1;
}

size_t shoal_get_cpu_count(void)
{
    size_t allowed_count = count_allowed_cpus();
    double quota = shoal_get_cpu_quota();
    if (quota >= (double)allowed_count) {
        return allowed_count;
    }
    size_t whole_count = (size_t)quota;
    return whole_count + ((double)whole_count < quota);
}
