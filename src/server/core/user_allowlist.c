#include "server/core/user_allowlist.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

constexpr uid_t NO_UID = (uid_t)-1;

typedef struct shoal_allowed_user {
    struct shoal_allowed_user *next;
    uid_t uid;                              /* NO_UID if this host does not have the user. */
    char given_name[SHOAL_USER_NAME_BYTES]; /* It may be an id or an alias. */
    char local_name[SHOAL_USER_NAME_BYTES]; /* The name of `uid` on this host. */
} allowed_user;

shoal_code shoal_user_allowlist_add(shoal_user_allowlist *allowlist, const char *user,
                                    bool may_be_remote, shoal_error *error)
{
    uid_t uid = NO_UID;
    shoal_error cause;
    shoal_code code = shoal_user_parse(user, &uid, &cause);
    if (code != SHOAL_OK && !(code == SHOAL_NOT_FOUND && may_be_remote)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s", cause.message);
    }
    allowed_user *entry = malloc(sizeof *entry);
    if (entry == nullptr) {
        return shoal_fail_memory(error, "the user allowlist");
    }
    *entry = (allowed_user){.next = allowlist->first, .uid = uid};
    snprintf(entry->given_name, sizeof entry->given_name, "%s", user);
    if (uid != NO_UID) {
        shoal_user_get_name(uid, entry->local_name);
    }
    allowlist->first = entry;
    return SHOAL_OK;
}

void shoal_user_allowlist_clear(shoal_user_allowlist *allowlist)
{
    for (allowed_user *entry = allowlist->first, *next; entry != nullptr; entry = next) {
        next = entry->next;
        free(entry);
    }
    allowlist->first = nullptr;
}

bool shoal_user_allowlist_contains_id(const shoal_user_allowlist *allowlist, uid_t uid)
{
    for (const allowed_user *entry = allowlist->first; entry != nullptr; entry = entry->next) {
        if (entry->uid == uid) {
            return true;
        }
    }
    return uid == geteuid();
}

bool shoal_user_allowlist_contains_name(const shoal_user_allowlist *allowlist, const char *name)
{
    for (const allowed_user *entry = allowlist->first; entry != nullptr; entry = entry->next) {
        if (strcmp(entry->given_name, name) == 0 ||
            (entry->uid != NO_UID && strcmp(entry->local_name, name) == 0)) {
            return true;
        }
    }
    char owner_name[SHOAL_USER_NAME_BYTES];
    return shoal_user_get_name(geteuid(), owner_name) && strcmp(owner_name, name) == 0;
}
