#include "base/fd_limit.h"

#include <assert.h>
#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

int shoal_fd_probe(int count)
{
    assert(count <= SHOAL_FD_PROBE_COUNT_MAX);
    int fds[SHOAL_FD_PROBE_COUNT_MAX];
    int open_count = 0;
    while (open_count < count && (fds[open_count] = eventfd(0, EFD_CLOEXEC)) >= 0) {
        open_count++;
    }
    int errno_value = open_count == count ? 0 : errno;
    while (open_count > 0) {
        close(fds[--open_count]);
    }
    return errno_value;
}
