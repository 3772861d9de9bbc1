/* Error formatting. The function that detects a failure formats the message, and its callers add
 * context. Every `error` parameter may be nullptr. */
#ifndef SHOAL_BASE_ERROR_H
#define SHOAL_BASE_ERROR_H

#include <stdarg.h>

#include <shoal/error.h>

#include "base/macros.h"

/* Sets `error` to `code` and the formatted message. A message over SHOAL_ERROR_BYTES_MAX is
 * truncated at a character boundary and logged in full. The arguments may point into `error`. */
void shoal_error_set(shoal_error *error, shoal_code code, const char *format, ...)
    SHOAL_PRINTF(3, 4) __attribute__((cold));
void shoal_error_vset(shoal_error *error, shoal_code code, const char *format, va_list arguments)
    SHOAL_PRINTF(3, 0);

/* Sets `error` and evaluates to `code`. A macro, so that compilers and analyzers see the result. */
#define shoal_fail(error, code, ...) (shoal_error_set(error, code, __VA_ARGS__), (shoal_code)(code))

/* Fails with SHOAL_RESOURCE_EXHAUSTED and "no memory for OBJECT". */
#define shoal_fail_memory(error, object_name) \
    shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED, "no memory for %s", object_name)

/* Sets `error` to the message, ": " and strerror(`errno_value`). Returns the corresponding code.
 * For a libuv status, pass its negation. */
shoal_code shoal_fail_errno(shoal_error *error, int errno_value, const char *format, ...)
    SHOAL_PRINTF(3, 4) __attribute__((cold));

/* Prepends the formatted context and ": " to the message. */
void shoal_error_prefix(shoal_error *error, const char *format, ...) SHOAL_PRINTF(2, 3);

/* Copies `source` to `error`, and returns its code. */
shoal_code shoal_error_copy(shoal_error *error, const shoal_error *source);

/* Returns from the calling function if `call` fails. */
#define SHOAL_TRY(call)                               \
    do {                                              \
        shoal_code tried_code = (call);               \
        if (SHOAL_UNLIKELY(tried_code != SHOAL_OK)) { \
            return tried_code;                        \
        }                                             \
    } while (0)

#endif
