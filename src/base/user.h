/* Unix users. Both functions may block on the system's user database. */
#ifndef SHOAL_BASE_USER_H
#define SHOAL_BASE_USER_H

#include <stddef.h>
#include <sys/types.h>

#include <shoal/error.h>

/* Including the terminating NUL. */
constexpr size_t SHOAL_USER_NAME_BYTES = 256;

/* Writes the name of `uid` to `name`. If it has none, writes `uid` in decimal and returns false. */
bool shoal_user_get_name(uid_t uid, char name[SHOAL_USER_NAME_BYTES]);

/* Sets `*out` to the id of `user`, which is a name or a decimal id. Fails with SHOAL_NOT_FOUND if
 * this host has no such name, and with SHOAL_INVALID_ARGUMENT if `user` is empty or too long. */
[[nodiscard]] shoal_code shoal_user_parse(const char *user, uid_t *out, shoal_error *error);

#endif
