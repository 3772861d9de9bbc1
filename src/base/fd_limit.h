/* Checking the file descriptor limit. */
#ifndef SHOAL_BASE_FD_LIMIT_H
#define SHOAL_BASE_FD_LIMIT_H

#define SHOAL_FD_PROBE_COUNT_MAX 8

/* Returns 0 if `count` more descriptors can be opened at this moment, or else the errno value.
 * `count` is at most SHOAL_FD_PROBE_COUNT_MAX. */
int shoal_fd_probe(int count);

#endif
