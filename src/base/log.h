/* Logging to stderr. SHOAL_LOG=debug|info|warning|error sets the minimum level; the default is
 * info. */
#ifndef SHOAL_BASE_LOG_H
#define SHOAL_BASE_LOG_H

#include <stdarg.h>

#include "base/macros.h"

typedef enum shoal_log_level {
    SHOAL_LOG_DEBUG,
    SHOAL_LOG_INFO,
    SHOAL_LOG_WARNING,
    SHOAL_LOG_ERROR,
} shoal_log_level;

/* Writes "shoal: ", the message and a newline in a single write. */
void shoal_log(shoal_log_level level, const char *format, ...) SHOAL_PRINTF(2, 3);
void shoal_vlog(shoal_log_level level, const char *format, va_list arguments) SHOAL_PRINTF(2, 0);

/* Returns the line that shoal_log would write, for the caller to free(). Returns nullptr if `level`
 * is below the minimum or the allocation fails. */
char *shoal_log_format_line(shoal_log_level level, const char *format, va_list arguments)
    SHOAL_PRINTF(2, 0);

#endif
