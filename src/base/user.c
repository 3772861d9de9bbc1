#include "base/user.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* For the strings of one entry of the user database. */
constexpr size_t ENTRY_BYTES = 16 * SHOAL_KIB;

bool shoal_user_get_name(uid_t uid, char name[SHOAL_USER_NAME_BYTES])
{
    char strings[ENTRY_BYTES];
    struct passwd entry, *found;
    if (getpwuid_r(uid, &entry, strings, sizeof strings, &found) == 0 && found != nullptr &&
        snprintf(name, SHOAL_USER_NAME_BYTES, "%s", found->pw_name) < (int)SHOAL_USER_NAME_BYTES) {
        return true;
    }
    snprintf(name, SHOAL_USER_NAME_BYTES, "%u", uid);
    return false;
}

shoal_code shoal_user_parse(const char *user, uid_t *out, shoal_error *error)
{
    size_t length = strlen(user);
    if (length == 0 || length >= SHOAL_USER_NAME_BYTES) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a user name must have 1 to %zu bytes, not %zu",
                          SHOAL_USER_NAME_BYTES - 1, length);
    }
    char strings[ENTRY_BYTES];
    struct passwd entry, *found;
    if (getpwnam_r(user, &entry, strings, sizeof strings, &found) == 0 && found != nullptr) {
        *out = found->pw_uid;
        return SHOAL_OK;
    }
    unsigned long long id = strtoull(user, nullptr, 10);
    if (strspn(user, "0123456789") != length || id >= (uid_t)-1) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "this host has no user \"%s\"", user);
    }
    *out = (uid_t)id;
    return SHOAL_OK;
}
