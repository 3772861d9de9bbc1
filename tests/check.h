/* cmocka with the headers that it needs, and assertions on Shoal's errors. */
#ifndef SHOAL_TESTS_CHECK_H
#define SHOAL_TESTS_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <shoal/error.h>

#define TEST(name) static void name([[maybe_unused]] void **state)

#define assert_ok(call, error)                                                    \
    do {                                                                          \
        shoal_code asserted_code = (call);                                        \
        if (asserted_code != SHOAL_OK) {                                          \
            fail_msg("%s: %s", shoal_code_name(asserted_code), (error)->message); \
        }                                                                         \
    } while (0)

/* cmocka's assertions return, as far as static analysis can tell. */
static inline FILE *assert_stream_opened(FILE *stream)
{
    assert_non_null(stream);
    if (stream == nullptr) {
        abort();
    }
    return stream;
}

#define assert_contains(text, part)                                 \
    do {                                                            \
        if (strstr(text, part) == nullptr) {                        \
            fail_msg("\"%s\" does not contain \"%s\"", text, part); \
        }                                                           \
    } while (0)

#endif
