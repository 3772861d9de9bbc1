#include "check.h"

#include <stdlib.h>

#include "base/array.h"

TEST(growth_keeps_old_elements_and_zeroes_new_ones)
{
    size_t *items = nullptr;
    size_t capacity = 0;
    for (size_t count = 1; count < 1000; count++) {
        assert_true(SHOAL_ARRAY_RESERVE(items, capacity, count));
        assert_in_range(capacity, count, 2 * count + 8);
        assert_int_equal(items[count - 1], 0);
        items[count - 1] = count;
        assert_int_equal(items[count / 2], count / 2 + 1);
    }
    free(items);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(growth_keeps_old_elements_and_zeroes_new_ones),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
