/* String helpers. */
#ifndef SHOAL_BASE_TEXT_H
#define SHOAL_BASE_TEXT_H

#include <string.h>

/* For strspn, which unlike isalpha does not depend on the host's locale. */
#define SHOAL_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* Some editors put this at the start of a UTF-8 file. */
#define SHOAL_BYTE_ORDER_MARK "\xEF\xBB\xBF"

static inline bool shoal_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Returns `text` without `prefix`, or all of `text` if it does not start with `prefix`. */
static inline const char *shoal_skip_prefix(const char *text, const char *prefix)
{
    return shoal_starts_with(text, prefix) ? text + strlen(prefix) : text;
}

#endif
