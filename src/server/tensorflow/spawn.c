#include "server/tensorflow/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "server/tensorflow/child/protocol.h"

/* The host may be Python, a JVM or a statically linked program, so no other Shoal file is certain
 * to be installed. The child's executable is therefore embedded here and run from a memfd. */
static const unsigned char child_image[] = {
#embed SHOAL_CHILD_PATH
};

/* Greater than every `child_fd`, so that no redirection overwrites a memory file. */
constexpr int MEMORY_FILE_FD_MIN = SHOAL_CHILD_CHANNEL_FD + 1;

/* From Linux 6.3, which older headers lack. */
#ifndef MFD_EXEC
#define MFD_NOEXEC_SEAL 0x8U
#define MFD_EXEC 0x10U
#endif

/* `exec_flag` is MFD_EXEC or MFD_NOEXEC_SEAL. Without either, the sysctl vm.memfd_noexec decides
 * whether the file is executable. Kernels that lack the flags reject them with EINVAL. */
static shoal_code create_memory_file(const void *data, size_t size_bytes, unsigned exec_flag,
                                     int *out, shoal_error *error)
{
    int created = memfd_create(SHOAL_CHILD_NAME, MFD_CLOEXEC | exec_flag);
    if (created < 0 && errno == EINVAL) {
        created = memfd_create(SHOAL_CHILD_NAME, MFD_CLOEXEC);
    }
    if (created < 0 && errno == EACCES && exec_flag == MFD_EXEC) {
        return shoal_fail(error, SHOAL_PERMISSION_DENIED,
                          "cannot start " SHOAL_CHILD_NAME ": it runs from a memory file, which "
                          "the sysctl vm.memfd_noexec=2 forbids; set that to 1");
    }
    if (created < 0) {
        return shoal_fail_errno(error, errno, "cannot create a memory file");
    }
    errno = ENOMEM; /* A short write does not set errno. */
    int fd = write(created, data, size_bytes) == (ssize_t)size_bytes
                 ? fcntl(created, F_DUPFD_CLOEXEC, MEMORY_FILE_FD_MIN)
                 : -1;
    int error_number = errno;
    close(created);
    if (fd < 0) {
        return shoal_fail_errno(error, error_number, "cannot write a memory file");
    }
    *out = fd;
    return SHOAL_OK;
}

shoal_code shoal_create_memory_file(const void *data, size_t size_bytes, int *out,
                                    shoal_error *error)
{
    return create_memory_file(data, size_bytes, MFD_NOEXEC_SEAL, out, error);
}

/* Returns 0 or an errno value. */
static int spawn_process(const char *program, const char *const *arguments,
                         const shoal_redirection *redirections, size_t count, pid_t *out)
{
    posix_spawn_file_actions_t actions;
    int error_number = posix_spawn_file_actions_init(&actions);
    if (error_number != 0) {
        return error_number;
    }
    for (size_t i = 0; i < count && error_number == 0; i++) {
        error_number = posix_spawn_file_actions_adddup2(&actions, redirections[i].parent_fd,
                                                        redirections[i].child_fd);
    }
    if (error_number == 0) {
        error_number =
            posix_spawnp(out, program, &actions, nullptr, (char *const *)arguments, environ);
    }
    posix_spawn_file_actions_destroy(&actions);
    return error_number;
}

shoal_code shoal_spawn_program(const char *const *arguments, const shoal_redirection *redirections,
                               size_t count, pid_t *out, shoal_error *error)
{
    int error_number;
    if (strcmp(arguments[0], SHOAL_CHILD_NAME) == 0) {
        int image = -1;
        SHOAL_TRY(create_memory_file(child_image, sizeof child_image, MFD_EXEC, &image, error));
        char path[sizeof "/proc/self/fd/2147483647"];
        snprintf(path, sizeof path, "/proc/self/fd/%d", image);
        error_number = spawn_process(path, arguments, redirections, count, out);
        close(image);
    } else {
        error_number = spawn_process(arguments[0], arguments, redirections, count, out);
    }
    return error_number == 0
               ? SHOAL_OK
               : shoal_fail_errno(error, error_number, "cannot start %s", arguments[0]);
}

int shoal_reap_program(pid_t pid)
{
    int status = 0;
    (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    return status;
}
