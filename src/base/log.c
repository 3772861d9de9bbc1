#include "base/log.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const struct {
    const char *name;
    const char *label;
} levels[] = {
    [SHOAL_LOG_DEBUG] = {"debug", "debug: "},
    [SHOAL_LOG_INFO] = {"info", ""},
    [SHOAL_LOG_WARNING] = {"warning", "warning: "},
    [SHOAL_LOG_ERROR] = {"error", "error: "},
};

static shoal_log_level min_level = SHOAL_LOG_INFO;

static void read_min_level(void)
{
    const char *name = getenv("SHOAL_LOG");
    for (size_t i = 0; name != nullptr && i < SHOAL_COUNT_OF(levels); i++) {
        if (strcasecmp(name, levels[i].name) == 0) {
            min_level = (shoal_log_level)i;
        }
    }
}

char *shoal_log_format_line(shoal_log_level level, const char *format, va_list arguments)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_min_level);

    char *message;
    if (level < min_level || vasprintf(&message, format, arguments) < 0) {
        return nullptr;
    }
    char *line;
    int size = asprintf(&line, "shoal: %s%s\n", levels[level].label, message);
    free(message);
    return size < 0 ? nullptr : line;
}

void shoal_vlog(shoal_log_level level, const char *format, va_list arguments)
{
    char *line = shoal_log_format_line(level, format, arguments);
    if (line != nullptr) {
        fputs(line, stderr);
        free(line);
    }
}

void shoal_log(shoal_log_level level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    shoal_vlog(level, format, arguments);
    va_end(arguments);
}
