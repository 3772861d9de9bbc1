/* Reads and writes a job's secret. It is passed in a file or in the environment, never on a command
 * line, which other users can read. */
#ifndef SHOAL_LAUNCH_JOB_SECRET_FILE_H
#define SHOAL_LAUNCH_JOB_SECRET_FILE_H

#include "base/error.h"

constexpr int SHOAL_SECRET_BYTES_MAX = 1023;

/* Copies the value of SHOAL_SECRET to `text`. Fails if it is unset, blank or too long. */
[[nodiscard]] shoal_code shoal_secret_read_environment(char text[SHOAL_SECRET_BYTES_MAX + 1],
                                                       shoal_error *error);

/* Copies the first non-blank line of `path` to `text`. A `path` of "-" means stdin. */
[[nodiscard]] shoal_code
shoal_secret_read_file(const char *path, char text[SHOAL_SECRET_BYTES_MAX + 1], shoal_error *error);

/* Creates `path` with mode 0600. Returns SHOAL_ALREADY_EXISTS if the file exists. */
[[nodiscard]] shoal_code shoal_secret_write_file(const char *path, const char *text,
                                                 shoal_error *error);

#endif
