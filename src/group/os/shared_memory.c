#include "group/os/shared_memory.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "group/os/fork_guard.h"

shoal_code shoal_shared_memory_create(const char *name, size_t size_bytes, int *fd,
                                      shoal_error *error)
{
    int memory_fd = memfd_create(name, MFD_CLOEXEC);
    shoal_fork_guard_fd(memory_fd);
    if (memory_fd < 0 || ftruncate(memory_fd, (off_t)size_bytes) != 0) {
        shoal_code code =
            shoal_fail_errno(error, errno, "cannot create %zu bytes of shared memory", size_bytes);
        shoal_fork_close_fd(memory_fd);
        return code;
    }
    *fd = memory_fd;
    return SHOAL_OK;
}

shoal_code shoal_shared_memory_map(int fd, size_t size_bytes, void **out, shoal_error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || (size_t)status.st_size != size_bytes) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "a peer's shared memory is missing or does not have the expected %zu "
                          "bytes: this process may be out of descriptors, or the peer may run "
                          "another version of Shoal",
                          size_bytes);
    }
    void *mapping = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) {
        return shoal_fail_errno(error, errno, "cannot map %zu bytes of shared memory", size_bytes);
    }
    madvise(mapping, size_bytes, MADV_DONTFORK);
    *out = mapping;
    return SHOAL_OK;
}
