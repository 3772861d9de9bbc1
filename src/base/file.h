/* File system operations that take several system calls. */
#ifndef SHOAL_BASE_FILE_H
#define SHOAL_BASE_FILE_H

#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include <shoal/error.h>

/* Writes a file's contents to `stream`. The caller checks `stream` for errors. */
typedef void shoal_file_write_fn(FILE *stream, void *context);

/* Replaces `path` atomically: readers see either the old file or the complete new one. The
 * contents go to a temporary file beside it, which is renamed on success and removed on failure.
 * A relative `path` is resolved against `directory_fd`, which may be AT_FDCWD. The file gets
 * exactly `mode`, regardless of the umask. Does not call fsync(). */
[[nodiscard]] shoal_code shoal_file_replace(int directory_fd, const char *path, mode_t mode,
                                            shoal_file_write_fn *write_contents, void *context,
                                            shoal_error *error);

/* The same, with `data` as the contents. */
[[nodiscard]] shoal_code shoal_file_replace_with_bytes(int directory_fd, const char *path,
                                                       mode_t mode, const void *data,
                                                       size_t size_bytes, shoal_error *error);

/* Reads the start of a small file, such as one in /proc, into `text` and terminates it with a NUL.
 * `text` is empty if the file cannot be read. `capacity_bytes` is at least 1. */
void shoal_file_read_text(const char *path, char *text, size_t capacity_bytes);

/* Reads the regular file `path`, relative to `directory_fd`, into memory that the caller frees.
 * Fails if it is larger than `bytes_max`. */
[[nodiscard]] shoal_code shoal_file_read_all(int directory_fd, const char *path, size_t bytes_max,
                                             uint8_t **data, size_t *size_bytes,
                                             shoal_error *error);

/* Returns whether `name` is that of a temporary file of shoal_file_replace for `target_name`. Such
 * a file remains if its process is killed. */
bool shoal_file_is_temporary(const char *name, const char *target_name);

/* Creates the directory `path` and its missing parents with `mode`, like `mkdir -p`. */
[[nodiscard]] shoal_code shoal_make_directories(const char *path, mode_t mode, shoal_error *error);

/* Redirects stdin, stdout and stderr to /dev/null. They are unchanged if it cannot be opened. */
void shoal_redirect_stdio_to_null(void);

#endif
