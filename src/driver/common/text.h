/* String helpers for the driver's messages. */
#ifndef SHOAL_DRIVER_COMMON_TEXT_H
#define SHOAL_DRIVER_COMMON_TEXT_H

#include <stddef.h>
#include <stdint.h>

#include "base/macros.h"

/* Each copies as many whole characters as fit in `capacity`, and a terminating NUL. Invalid
 * UTF-8 and embedded NULs become '?', because text from peers is later written as JSON. */
void shoal_text_copy_bytes(char *out, size_t capacity, const void *bytes, size_t size_bytes);
void shoal_text_copy(char *out, size_t capacity, const char *text);

/* Like snprintf, with the sanitizing and truncation of shoal_text_copy. */
void shoal_text_format(char *out, size_t capacity, const char *format, ...) SHOAL_PRINTF(3, 4);

/* Converts `duration_ms` for printing with "%g s". From 10 s on, it rounds down to whole
 * seconds. */
static inline double shoal_to_display_seconds(uint64_t duration_ms)
{
    uint64_t shown_ms = duration_ms < 10000 ? duration_ms : duration_ms - duration_ms % 1000;
    return (double)shown_ms / 1000;
}

/* A comma-separated list that shows the first few names and counts the rest. Initialize with
 * `= {}`. */
typedef struct shoal_name_list {
    char text[1536];
    size_t length;
    uint32_t count;
} shoal_name_list;

void shoal_name_list_add(shoal_name_list *names, const char *name);

/* Returns text such as "a, b, c, d and 5 more", which `names` owns. */
const char *shoal_name_list_format(shoal_name_list *names);

#endif
