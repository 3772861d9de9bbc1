/* A record store in a directory of a POSIX file system.
 *
 * Each term has two files, TERM.0 and TERM.1, and creating the first claims the term. A record is
 * written in place to one file and synchronized, and is then copied to the other, where the next
 * record is written first. A crash therefore leaves one file intact, either file suffices after
 * damage to the other, and a disk that becomes full does not affect blocks that are allocated. The
 * directory's modification time shows when a driver was last alive. */
#ifndef SHOAL_DRIVER_RECORD_DIRECTORY_STORE_H
#define SHOAL_DRIVER_RECORD_DIRECTORY_STORE_H

#include <dirent.h>

#include "driver/record/store.h"

/* Only `base` is public. */
typedef struct shoal_directory_store {
    shoal_record_store base;
    DIR *listing;
    int file_fds[2];
    unsigned first_file; /* The index of the file that the next record is written to first. */
    bool has_older_terms;
} shoal_directory_store;

/* Claims the next term in `directory`, which is created if it is missing, and allocates
 * `reserved_bytes` for each file if possible. Unless the term is the first, then loads the newest
 * record. Fails with SHOAL_ABORTED if another driver claims the same term first. */
[[nodiscard]] shoal_code shoal_directory_store_open(shoal_directory_store *store,
                                                    const char *directory, size_t reserved_bytes,
                                                    shoal_error *error);

/* Closes a store that was opened. Its files remain. */
void shoal_directory_store_close(shoal_directory_store *store);

/* Reads the newest intact record in `directory` without claiming a term. The caller frees
 * `*record`. Fails as shoal_driver_record_verify does if there is none. */
[[nodiscard]] shoal_code shoal_directory_store_load(const char *directory, uint8_t **record,
                                                    size_t *size_bytes, shoal_error *error);

#endif
