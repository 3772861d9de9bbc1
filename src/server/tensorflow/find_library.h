/* Locates libtensorflow without loading it into this process. */
#ifndef SHOAL_SERVER_TENSORFLOW_FIND_LIBRARY_H
#define SHOAL_SERVER_TENSORFLOW_FIND_LIBRARY_H

#include <limits.h>

#include <shoal/error.h>

/* Writes the library's path to `path`. `setting`, or SHOAL_LIBTENSORFLOW if that is nullptr, names
 * the file or its directory. If neither is set, queries Python interpreters and then the dynamic
 * loader, which can take a second. Returns SHOAL_NOT_FOUND with installation advice. */
[[nodiscard]] shoal_code shoal_libtensorflow_find(const char *setting, char path[PATH_MAX],
                                                  shoal_error *error);

/* Like shoal_libtensorflow_find, but returns false on failure and searches once per process. */
bool shoal_libtensorflow_is_available(const char *setting, char path[PATH_MAX]);

#endif
