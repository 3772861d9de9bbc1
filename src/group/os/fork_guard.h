/* Closes a group's descriptors in forked children. A child that kept the parent's sockets open
 * would prevent peers from detecting the parent's exit. All functions are thread-safe. */
#ifndef SHOAL_GROUP_OS_FORK_GUARD_H
#define SHOAL_GROUP_OS_FORK_GUARD_H

/* Incremented in each forked child, once shoal_fork_install_handler has been called. */
extern unsigned shoal_fork_depth;

/* Registers the pthread_atfork handler. Idempotent. */
void shoal_fork_install_handler(void);

/* Marks `fd` to be closed in forked children. This and the next two functions ignore -1. */
void shoal_fork_guard_fd(int fd);

/* Removes the mark, before `fd` is closed elsewhere. */
void shoal_fork_unguard_fd(int fd);

/* Removes the mark and closes `fd`. */
void shoal_fork_close_fd(int fd);

#endif
