/* Anonymous shared memory that is passed between members as a descriptor. */
#ifndef SHOAL_GROUP_OS_SHARED_MEMORY_H
#define SHOAL_GROUP_OS_SHARED_MEMORY_H

#include <stddef.h>

#include <shoal/error.h>

/* Creates a zero-filled memfd of `size_bytes`. Close `*fd` with shoal_fork_close_fd. */
[[nodiscard]] shoal_code shoal_shared_memory_create(const char *name, size_t size_bytes, int *fd,
                                                    shoal_error *error);

/* Maps `fd`, which must have exactly `size_bytes`. Forked children do not inherit the mapping.
 * Release it with munmap. */
[[nodiscard]] shoal_code shoal_shared_memory_map(int fd, size_t size_bytes, void **out,
                                                 shoal_error *error);

#endif
