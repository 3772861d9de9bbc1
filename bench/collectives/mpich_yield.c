/* This MPICH has no setting to yield while it waits, so a call takes whole time slices when members
 * outnumber cores. This file interposes its UCX polling function, and yields when idle. */
#include <dlfcn.h>
#include <sched.h>
#include <stddef.h>

#include <shoal/error.h>

SHOAL_API unsigned ucp_worker_progress(void *worker);

unsigned ucp_worker_progress(void *worker)
{
    static unsigned (*progress)(void *worker);
    if (progress == nullptr) {
        *(void **)&progress = dlsym(RTLD_NEXT, "ucp_worker_progress");
    }
    unsigned events = progress(worker);
    if (events == 0) {
        sched_yield();
    }
    return events;
}
