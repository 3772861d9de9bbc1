/* A directory that holds the current checkpoint of a cluster.
 *
 * Each save has a number N, and writes files whose names start with "shoal-N.". It first creates
 * "shoal-N.pending", which reserves the number. Its commit point is renaming that file to
 * "checkpoint", TensorFlow's record of the latest prefix. Before that it deletes the pending files
 * of lower numbers, so a save that was overtaken, or whose server was frozen, can never commit
 * after it. No lock is held, and any step may be repeated. */
#ifndef SHOAL_SERVER_CHECKPOINT_DIRECTORY_H
#define SHOAL_SERVER_CHECKPOINT_DIRECTORY_H

#include "server/checkpoint/files.h"

typedef struct shoal_checkpoint_directory {
    const shoal_path_allowlist *allowlist;
    char path[PATH_MAX]; /* Resolved. */
} shoal_checkpoint_directory;

/* Checks `name` against `allowlist`. The directory need not exist. */
[[nodiscard]] shoal_code shoal_checkpoint_directory_resolve(const shoal_path_allowlist *allowlist,
                                                            const char *name, size_t name_bytes,
                                                            shoal_checkpoint_directory *out,
                                                            shoal_error *error);

/* Returns the path of the file `name`. */
shoal_file_name shoal_checkpoint_directory_join(const shoal_checkpoint_directory *directory,
                                                const char *name);

shoal_file_name shoal_checkpoint_directory_get_prefix(const shoal_checkpoint_directory *directory,
                                                      int64_t number);

/* Returns the prefix of the current checkpoint, which TensorFlow may have saved. Fails with
 * SHOAL_NOT_FOUND if there is none. */
[[nodiscard]] shoal_code
shoal_checkpoint_directory_find_current(const shoal_checkpoint_directory *directory,
                                        shoal_file_name *prefix, shoal_error *error);

/* Returns the number of the current checkpoint, or 0 if it has none. */
int64_t shoal_checkpoint_directory_get_current(const shoal_checkpoint_directory *directory);

/* Creates the directory if necessary, and reserves a number above all others. */
[[nodiscard]] shoal_code
shoal_checkpoint_directory_reserve(const shoal_checkpoint_directory *directory, int64_t *number,
                                   shoal_error *error);

/* Whether the save `number` has neither committed, nor been aborted or overtaken. */
bool shoal_checkpoint_directory_is_pending(const shoal_checkpoint_directory *directory,
                                           int64_t number);

/* Makes `number`, whose files are complete, the current checkpoint, durably. */
[[nodiscard]] shoal_code
shoal_checkpoint_directory_commit(const shoal_checkpoint_directory *directory, int64_t number,
                                  shoal_error *error);

/* Deletes the files of all saves before the current checkpoint. */
void shoal_checkpoint_directory_clean(const shoal_checkpoint_directory *directory);

/* Deletes the files of `number`, unless it is the current checkpoint. */
void shoal_checkpoint_directory_abort(const shoal_checkpoint_directory *directory, int64_t number);

#endif
