#include "server/refusal_log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"

void shoal_refusal_log_write(shoal_refusal_log *log, const char *format, ...)
{
    char text[SHOAL_REFUSAL_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < SHOAL_RECENT_REFUSALS_MAX; i++) {
        if (strcmp(log->recent[i], text) == 0) {
            return;
        }
    }
    memcpy(log->recent[log->count++ % SHOAL_RECENT_REFUSALS_MAX], text, strlen(text) + 1);
    shoal_log(SHOAL_LOG_WARNING, "refused a connection from %s", text);
}
