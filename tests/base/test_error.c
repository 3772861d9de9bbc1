#include "check.h"

#include <errno.h>

#include "base/error.h"

TEST(context_goes_before_the_cause)
{
    shoal_error error;
    assert_int_equal(shoal_fail_errno(&error, ENOENT, "cannot open %s", "a"), SHOAL_NOT_FOUND);
    shoal_error_prefix(&error, "step %d", 3);
    assert_int_equal(error.code, SHOAL_NOT_FOUND);
    assert_string_equal(error.message, "step 3: cannot open a: No such file or directory");
}

TEST(a_message_at_the_limit_is_not_truncated)
{
    shoal_error error;
    shoal_error_set(&error, SHOAL_INTERNAL, "%*s", SHOAL_ERROR_BYTES_MAX, "end");
    assert_string_equal(error.message + SHOAL_ERROR_BYTES_MAX - 3, "end");
}

TEST(a_long_message_is_truncated_between_characters)
{
    static const char euro[] = "\xE2\x82\xAC";
    char text[3 * 1030 + 1] = "";
    for (size_t i = 0; i < 1030; i++) {
        memcpy(text + 3 * i, euro, sizeof euro);
    }

    for (int shift = 1; shift <= 3; shift++) {
        shoal_error error;
        shoal_error_set(&error, SHOAL_INTERNAL, "%*s%s", shift, "", text);
        const char *mark = strstr(error.message, "... [truncated]");
        assert_non_null(mark);
        assert_int_equal((mark - error.message - shift) % 3, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(context_goes_before_the_cause),
        cmocka_unit_test(a_message_at_the_limit_is_not_truncated),
        cmocka_unit_test(a_long_message_is_truncated_between_characters),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
