#include "base/error.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

static const char truncation_mark[] = "... [truncated]";

const char *shoal_code_name(shoal_code code)
{
    static const char *const names[] = {
        [SHOAL_OK] = "OK",
        [SHOAL_CANCELLED] = "CANCELLED",
        [SHOAL_UNKNOWN] = "UNKNOWN",
        [SHOAL_INVALID_ARGUMENT] = "INVALID_ARGUMENT",
        [SHOAL_DEADLINE_EXCEEDED] = "DEADLINE_EXCEEDED",
        [SHOAL_NOT_FOUND] = "NOT_FOUND",
        [SHOAL_ALREADY_EXISTS] = "ALREADY_EXISTS",
        [SHOAL_PERMISSION_DENIED] = "PERMISSION_DENIED",
        [SHOAL_RESOURCE_EXHAUSTED] = "RESOURCE_EXHAUSTED",
        [SHOAL_FAILED_PRECONDITION] = "FAILED_PRECONDITION",
        [SHOAL_ABORTED] = "ABORTED",
        [SHOAL_OUT_OF_RANGE] = "OUT_OF_RANGE",
        [SHOAL_UNIMPLEMENTED] = "UNIMPLEMENTED",
        [SHOAL_INTERNAL] = "INTERNAL",
        [SHOAL_UNAVAILABLE] = "UNAVAILABLE",
        [SHOAL_DATA_LOSS] = "DATA_LOSS",
        [SHOAL_UNAUTHENTICATED] = "UNAUTHENTICATED",
    };
    return (size_t)code < SHOAL_COUNT_OF(names) ? names[code] : names[SHOAL_UNKNOWN];
}

const char *shoal_version(void)
{
    return SHOAL_VERSION;
}

static void mark_truncated(char *message)
{
    size_t end = SHOAL_ERROR_BYTES_MAX - strlen(truncation_mark);
    /* Back up over UTF-8 continuation bytes, of which a character has at most three. */
    for (int i = 0; i < 3 && ((unsigned char)message[end] & 0xC0) == 0x80; i++) {
        end--;
    }
    memcpy(message + end, truncation_mark, sizeof truncation_mark);
}

void shoal_error_vset(shoal_error *error, shoal_code code, const char *format, va_list arguments)
{
    if (error == nullptr) {
        return;
    }

    char message[sizeof error->message];
    va_list arguments_copy;
    va_copy(arguments_copy, arguments);
    if (vsnprintf(message, sizeof message, format, arguments) > SHOAL_ERROR_BYTES_MAX) {
        shoal_vlog(SHOAL_LOG_WARNING, format, arguments_copy);
        mark_truncated(message);
    }
    va_end(arguments_copy);

    error->code = code;
    memcpy(error->message, message, strlen(message) + 1);
}

void shoal_error_set(shoal_error *error, shoal_code code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    shoal_error_vset(error, code, format, arguments);
    va_end(arguments);
}

static shoal_code map_errno(int errno_value)
{
    switch (errno_value) {
    case ENOENT:
        return SHOAL_NOT_FOUND;
    case EEXIST:
        return SHOAL_ALREADY_EXISTS;
    case EACCES:
    case EPERM:
    case EROFS:
        return SHOAL_PERMISSION_DENIED;
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOBUFS:
        return SHOAL_RESOURCE_EXHAUSTED;
    case EINVAL:
    case ENAMETOOLONG:
    case E2BIG:
        return SHOAL_INVALID_ARGUMENT;
    case EISDIR:
    case ENOTDIR:
    case ENOTEMPTY:
    case ELOOP:
        return SHOAL_FAILED_PRECONDITION;
    default:
        return SHOAL_UNAVAILABLE;
    }
}

shoal_code shoal_fail_errno(shoal_error *error, int errno_value, const char *format, ...)
{
    shoal_code code = map_errno(errno_value);
    if (error != nullptr) {
        va_list arguments;
        va_start(arguments, format);
        shoal_error_vset(error, code, format, arguments);
        va_end(arguments);

        char text[128];
        shoal_error_set(error, code, "%s: %s", error->message,
                        strerror_r(errno_value, text, sizeof text));
    }
    return code;
}

void shoal_error_prefix(shoal_error *error, const char *format, ...)
{
    if (error == nullptr) {
        return;
    }

    shoal_error context;
    va_list arguments;
    va_start(arguments, format);
    shoal_error_vset(&context, error->code, format, arguments);
    va_end(arguments);
    shoal_error_set(error, error->code, "%s: %s", context.message, error->message);
}

shoal_code shoal_error_copy(shoal_error *error, const shoal_error *source)
{
    return shoal_fail(error, source->code, "%s", source->message);
}
