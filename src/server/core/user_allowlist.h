/* The Unix users who may connect to a server: its owner, who is the process's effective user, and
 * the --allow-user entries. Any thread may read the list while one thread adds to it. */
#ifndef SHOAL_SERVER_CORE_USER_ALLOWLIST_H
#define SHOAL_SERVER_CORE_USER_ALLOWLIST_H

#include "base/user.h"

/* A zeroed allowlist contains only the owner. */
typedef struct shoal_user_allowlist {
    struct shoal_allowed_user *_Atomic first;
} shoal_user_allowlist;

/* Adds `user`, a name or a decimal id. A name that this host does not have is
 * SHOAL_INVALID_ARGUMENT, unless `may_be_remote`: then it matches only on other hosts. */
[[nodiscard]] shoal_code shoal_user_allowlist_add(shoal_user_allowlist *allowlist, const char *user,
                                                  bool may_be_remote, shoal_error *error);

void shoal_user_allowlist_clear(shoal_user_allowlist *allowlist);

/* For a user of this host. */
bool shoal_user_allowlist_contains_id(const shoal_user_allowlist *allowlist, uid_t uid);

/* For a user of another host, where ids may differ. `name` is as shoal_user_get_name writes it
 * there. */
bool shoal_user_allowlist_contains_name(const shoal_user_allowlist *allowlist, const char *name);

#endif
