#include "launch/util/string_list.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"

/* Takes ownership of `string`, which is nullptr if its allocation failed. */
static void append_owned(shoal_string_list *list, char *string)
{
    if (string == nullptr || !SHOAL_ARRAY_RESERVE(list->items, list->capacity, list->count + 2)) {
        free(string);
        list->allocation_failed = true;
        return;
    }
    list->items[list->count++] = string;
    list->items[list->count] = nullptr;
}

SHOAL_PRINTF(1, 0) static char *format_string(const char *format, va_list arguments)
{
    char *string;
    return vasprintf(&string, format, arguments) < 0 ? nullptr : string;
}

/* Returns the index of the entry for `name`, which ends at '=' or NUL, or `list->count` if there is
 * none. */
static size_t find_entry(const shoal_string_list *list, const char *name)
{
    size_t length = strcspn(name, "=");
    size_t i = 0;
    while (i < list->count &&
           (strncmp(list->items[i], name, length) != 0 || list->items[i][length] != '=')) {
        i++;
    }
    return i;
}

void shoal_string_list_add(shoal_string_list *list, const char *string)
{
    append_owned(list, strdup(string));
}

void shoal_string_list_add_all(shoal_string_list *list, char *const *items, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        shoal_string_list_add(list, items[i]);
    }
}

void shoal_string_list_add_format(shoal_string_list *list, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    append_owned(list, format_string(format, arguments));
    va_end(arguments);
}

void shoal_string_list_inherit_env(shoal_string_list *list)
{
    for (char **entry = environ; *entry != nullptr; entry++) {
        shoal_string_list_add(list, *entry);
    }
}

void shoal_string_list_set_env(shoal_string_list *list, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *entry = format_string(format, arguments);
    va_end(arguments);
    if (entry != nullptr) {
        shoal_string_list_unset_env(list, entry);
    }
    append_owned(list, entry);
}

const char *shoal_string_list_get_env(const shoal_string_list *list, const char *name)
{
    size_t i = find_entry(list, name);
    return i < list->count ? list->items[i] + strlen(name) + 1 : nullptr;
}

void shoal_string_list_unset_env(shoal_string_list *list, const char *name)
{
    size_t i = find_entry(list, name);
    if (i < list->count) {
        free(list->items[i]);
        memmove(&list->items[i], &list->items[i + 1], (list->count - i) * sizeof(char *));
        list->count--;
    }
}

shoal_code shoal_string_list_check(const shoal_string_list *list, shoal_error *error)
{
    return list->allocation_failed ? shoal_fail_memory(error, "a command line or environment")
                                   : SHOAL_OK;
}

void shoal_string_list_free(shoal_string_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i]);
    }
    free(list->items);
    *list = (shoal_string_list){};
}
