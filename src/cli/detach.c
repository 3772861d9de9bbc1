#include "cli/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

shoal_code shoal_detach_launcher(int (*run)(void *context, int ready_fd), void *context,
                                 bool *is_ready, shoal_error *error)
{
    int ready[2];
    pid_t launcher = pipe2(ready, O_CLOEXEC) == 0 ? fork() : -1;
    if (launcher < 0) {
        return shoal_fail_errno(error, errno, "cannot detach the job");
    }
    if (launcher == 0) {
        setsid();
        close(ready[0]);
        exit(run(context, ready[1]));
    }

    close(ready[1]);
    char byte;
    *is_ready = read(ready[0], &byte, 1) == 1;
    close(ready[0]);
    if (!*is_ready) {
        waitpid(launcher, nullptr, 0);
    }
    return SHOAL_OK;
}
