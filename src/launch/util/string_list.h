/* A growable list of strings, such as an argv or an environment. */
#ifndef SHOAL_LAUNCH_UTIL_STRING_LIST_H
#define SHOAL_LAUNCH_UTIL_STRING_LIST_H

#include <stddef.h>

#include "base/error.h"

/* A zeroed struct is an empty list. The list owns copies of its strings. Allocation failure is
 * sticky, so callers build a list unchecked and then call shoal_string_list_check once. */
typedef struct shoal_string_list {
    char **items; /* Null-terminated. nullptr until the first string is added. */
    size_t count;
    size_t capacity;
    bool allocation_failed;
} shoal_string_list;

void shoal_string_list_add(shoal_string_list *list, const char *string);
void shoal_string_list_add_all(shoal_string_list *list, char *const *items, size_t count);
void shoal_string_list_add_format(shoal_string_list *list, const char *format, ...)
    SHOAL_PRINTF(2, 3);

/* Appends this process's environment. */
void shoal_string_list_inherit_env(shoal_string_list *list);

/* Appends the formatted "NAME=VALUE" entry, and removes any previous entry for NAME. */
void shoal_string_list_set_env(shoal_string_list *list, const char *format, ...) SHOAL_PRINTF(2, 3);

/* Returns the value of the variable `name`, which `list` owns, or nullptr if it is unset. */
const char *shoal_string_list_get_env(const shoal_string_list *list, const char *name);

/* Removes the variable `name`, if it is set. */
void shoal_string_list_unset_env(shoal_string_list *list, const char *name);

/* Returns SHOAL_RESOURCE_EXHAUSTED if any allocation for `list` has failed. */
[[nodiscard]] shoal_code shoal_string_list_check(const shoal_string_list *list, shoal_error *error);

/* Frees the strings and resets `list` to empty. */
void shoal_string_list_free(shoal_string_list *list);

#endif
