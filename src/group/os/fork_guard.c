#include "group/os/fork_guard.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#include "base/macros.h"

/* Linux's default for fs.nr_open. Unused pages of the bitmap are never written. */
constexpr int DESCRIPTORS_MAX = 1 << 20;

unsigned shoal_fork_depth;

static _Atomic uint64_t guarded_fds[DESCRIPTORS_MAX / 64];

static void on_fork_child(void)
{
    shoal_fork_depth++;
    for (size_t word = 0; word < SHOAL_COUNT_OF(guarded_fds); word++) {
        for (uint64_t bits = guarded_fds[word]; bits != 0; bits &= bits - 1) {
            shoal_fork_close_fd((int)(word * 64) + __builtin_ctzll(bits));
        }
    }
}

static void register_handler(void)
{
    pthread_atfork(nullptr, nullptr, on_fork_child);
}

void shoal_fork_install_handler(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handler);
}

void shoal_fork_guard_fd(int fd)
{
    if (fd >= 0 && fd < DESCRIPTORS_MAX) {
        guarded_fds[fd / 64] |= UINT64_C(1) << fd % 64;
    }
}

void shoal_fork_unguard_fd(int fd)
{
    if (fd >= 0 && fd < DESCRIPTORS_MAX) {
        guarded_fds[fd / 64] &= ~(UINT64_C(1) << fd % 64);
    }
}

void shoal_fork_close_fd(int fd)
{
    if (fd >= 0) {
        shoal_fork_unguard_fd(fd);
        close(fd);
    }
}
