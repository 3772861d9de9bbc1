/* The file names and file I/O of checkpoints. */
#ifndef SHOAL_SERVER_CHECKPOINT_FILES_H
#define SHOAL_SERVER_CHECKPOINT_FILES_H

#include <stdint.h>
#include <stdio.h>

#include "base/macros.h"
#include "server/core/path_allowlist.h"

/* File names have five-digit shard counts, and an interim checkpoint needs one extra shard. */
constexpr int32_t SHOAL_SHARDS_MAX = 99998;

/* Large enough for any prefix and suffix. System calls reject a name that exceeds PATH_MAX. */
typedef struct shoal_file_name {
    char text[PATH_MAX + 64];
} shoal_file_name;

shoal_file_name shoal_format_index_name(const char *prefix);
shoal_file_name shoal_format_data_name(const char *prefix, int32_t shard, int32_t shard_count);

/* A regular file, open for reading. */
typedef struct shoal_input_file {
    int fd;
    size_t size_bytes;
} shoal_input_file;

/* Opens the file `name`. A symbolic link is followed only if `allowlist` permits its target. The
 * caller closes `out->fd`. */
[[nodiscard]] shoal_code shoal_input_open(const shoal_path_allowlist *allowlist, const char *name,
                                          shoal_input_file *out, shoal_error *error);

/* Reads `size_bytes` at `offset` into `data`, and sets `*crc` to their checksum. A large read uses
 * several threads. Fails with SHOAL_DATA_LOSS if the file ends early. */
[[nodiscard]] shoal_code shoal_input_read(const shoal_input_file *file, size_t offset, void *data,
                                          size_t size_bytes, uint32_t *crc, shoal_error *error);

/* A new file that is written under a temporary name. */
typedef struct shoal_output_file {
    FILE *stream;
    shoal_file_name name;
    char buffer[32 * SHOAL_KIB];
} shoal_output_file;

/* Creates a temporary file in the directory of `prefix`, and creates that directory if needed.
 * `size_bytes` is a preallocation hint. On success the caller must close the file, and then rename
 * or unlink it. */
[[nodiscard]] shoal_code shoal_output_create(const char *prefix, size_t size_bytes,
                                             shoal_output_file *out, shoal_error *error);

/* Appends `data` to `file`. Also extends `*crc`, unless `crc` is nullptr. */
[[nodiscard]] shoal_code shoal_output_write(shoal_output_file *file, const void *data,
                                            size_t size_bytes, uint32_t *crc, shoal_error *error);

/* Closes `file`. `code` is the result of the preceding writes. Returns `code` if it is an error,
 * and otherwise the result of closing. */
[[nodiscard]] shoal_code shoal_output_close(shoal_output_file *file, shoal_code code,
                                            shoal_error *error);

/* As shoal_output_close, and first waits until the contents are on the disk. */
[[nodiscard]] shoal_code shoal_output_close_durably(shoal_output_file *file, shoal_code code,
                                                    shoal_error *error);

#endif
