/* Starts child processes from library code, independently of the host program. */
#ifndef SHOAL_SERVER_TENSORFLOW_SPAWN_H
#define SHOAL_SERVER_TENSORFLOW_SPAWN_H

#include <stddef.h>
#include <sys/types.h>

#include <shoal/error.h>

/* The child inherits `parent_fd` as `child_fd`. */
typedef struct shoal_redirection {
    int parent_fd;
    int child_fd;
} shoal_redirection;

/* Creates a memfd that contains `data`. The caller closes `*out`. */
[[nodiscard]] shoal_code shoal_create_memory_file(const void *data, size_t size_bytes, int *out,
                                                  shoal_error *error);

/* Starts `arguments[0]`, which is searched for on PATH, or the embedded child program if it is
 * SHOAL_CHILD_NAME. The process inherits the calling thread's signal mask. */
[[nodiscard]] shoal_code shoal_spawn_program(const char *const *arguments,
                                             const shoal_redirection *redirections, size_t count,
                                             pid_t *out, shoal_error *error);

/* Waits for `pid` to exit. Returns its wait status, or 0 if the host program reaped it first. */
int shoal_reap_program(pid_t pid);

#endif
