/* The paths that a server may access. Clients supply paths, so they are restricted to the working
 * directory and the directories and URI prefixes of --allow-dir. */
#ifndef SHOAL_SERVER_CORE_PATH_ALLOWLIST_H
#define SHOAL_SERVER_CORE_PATH_ALLOWLIST_H

#include <limits.h>
#include <stddef.h>

#include <shoal/error.h>

/* Immutable, and therefore thread-safe. */
typedef struct shoal_path_allowlist shoal_path_allowlist;

/* A path that has passed the allowlist. */
typedef struct shoal_allowed_path {
    bool is_uri;         /* The file system is accessible only through libtensorflow. */
    char text[PATH_MAX]; /* A URI, or an absolute path without links, "." or "..". */
} shoal_allowed_path;

/* Captures the current working directory. The `allowed` directories need not exist yet. */
[[nodiscard]] shoal_code shoal_path_allowlist_new(const char *const *allowed, size_t count,
                                                  shoal_path_allowlist **out, shoal_error *error);
void shoal_path_allowlist_free(shoal_path_allowlist *allowlist);

/* Resolves the file `name`, which need not exist or be NUL-terminated, into `out`. Returns
 * SHOAL_PERMISSION_DENIED if it is not allowed. */
[[nodiscard]] shoal_code shoal_path_allowlist_check_file(const shoal_path_allowlist *allowlist,
                                                         const char *name, size_t name_bytes,
                                                         shoal_allowed_path *out,
                                                         shoal_error *error);

/* Like shoal_path_allowlist_check_file, for a file name prefix. The last component is not resolved,
 * so a file name derived from `out` must be checked too before a link there is followed. */
[[nodiscard]] shoal_code shoal_path_allowlist_check_prefix(const shoal_path_allowlist *allowlist,
                                                           const char *name, size_t name_bytes,
                                                           shoal_allowed_path *out,
                                                           shoal_error *error);

#endif
