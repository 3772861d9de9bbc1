/* Keeps the process below the memory limits at which it would be killed: those of its cgroups, and
 * the task limit that `--memory` sets.
 *
 * The kernel charges a page when it is first written, and cannot refuse at that point. So under a
 * limit, new memory is checked against the measured usage and then written at once, which makes it
 * part of the next measurement, by this process or by another in the cgroup. Headroom is left for
 * the memory that nobody checks, such as stacks and socket buffers. Without a limit, no page is
 * written. Every function is thread-safe. */
#ifndef SHOAL_BASE_MEMORY_LIMIT_H
#define SHOAL_BASE_MEMORY_LIMIT_H

#include <stddef.h>

#include <shoal/error.h>

/* The environment variable that holds the task limit in bytes. */
#define SHOAL_MEMORY_LIMIT_VARIABLE "SHOAL_MEMORY_LIMIT"

/* A request for at most this size may use half of the headroom, so that a full server still serves
 * the small requests that read or free its data. */
constexpr size_t SHOAL_MEMORY_SMALL_BYTES_MAX = 256 << 10;

/* Limits the resident memory of the process to SHOAL_MEMORY_LIMIT_VARIABLE, if that is set. Fails
 * with SHOAL_INVALID_ARGUMENT unless it is a positive integer. */
[[nodiscard]] shoal_code shoal_memory_apply_task_limit(shoal_error *error);

/* Sets a static `hint` that is appended to the messages about a limit, here and in pool.h. */
void shoal_memory_set_hint(const char *hint);
const char *shoal_memory_get_hint(void);

/* Returns the smallest limit in bytes as of the last check, or SIZE_MAX if there is none. */
[[nodiscard]] size_t shoal_memory_get_limit(void);

/* Fails with SHOAL_RESOURCE_EXHAUSTED unless the process may grow by `size_bytes`. */
[[nodiscard]] shoal_code shoal_memory_check_growth(size_t size_bytes, shoal_error *error);

/* Makes the newly allocated range at `memory` resident, if there is a limit, and overwrites some of
 * its bytes. Fails with SHOAL_RESOURCE_EXHAUSTED if it does not fit. */
[[nodiscard]] shoal_code shoal_memory_commit(void *memory, size_t size_bytes, shoal_error *error);

#endif
