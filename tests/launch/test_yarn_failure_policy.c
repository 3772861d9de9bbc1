#include <stdio.h>
#include <string.h>

#include "check.h"
#include "driver/job/restart.h"
#include "launch/backends/container_pool.h"
#include "launch/backends/yarn/failure_policy.h"

constexpr size_t CHANGES_BYTES = 64;

static void append_change(void *context, const char *node, bool is_blacklisted)
{
    char *changes = context;
    size_t length = strlen(changes);
    snprintf(changes + length, CHANGES_BYTES - length, "%c%s", is_blacklisted ? '+' : '-', node);
}

static void assert_changes(shoal_node_blacklist *blacklist, uint64_t now_ms, const char *expected)
{
    char changes[CHANGES_BYTES] = "";
    blacklist->on_change = append_change;
    blacklist->context = changes;
    shoal_node_blacklist_update(blacklist, now_ms);
    blacklist->context = nullptr;
    assert_string_equal(changes, expected);
}

TEST(failure_count_is_reset_by_an_interval_without_failures)
{
    shoal_failure_counter counter = {};
    assert_int_equal(shoal_failure_counter_add(&counter, 1), 1);
    assert_int_equal(shoal_failure_counter_add(&counter, SHOAL_RESTART_RESET_MS), 2);
    assert_int_equal(shoal_failure_counter_add(&counter, 2 * SHOAL_RESTART_RESET_MS), 1);
}

TEST(failing_node_counts_once_and_is_blacklisted_with_backoff)
{
    shoal_node_blacklist blacklist = {.cluster_node_count = 2};
    const uint64_t durations_seconds[] = {10, 20, 40, 80, 160, 320, 600, 600};
    uint64_t now_ms = 0;
    for (size_t i = 0; i < SHOAL_COUNT_OF(durations_seconds); i++) {
        assert_int_equal(shoal_node_blacklist_record_failure(&blacklist, "a", now_ms), i == 0);
        assert_false(shoal_node_blacklist_record_failure(&blacklist, "a", now_ms + 1));
        assert_changes(&blacklist, now_ms + 1, "+a");
        now_ms += durations_seconds[i] * 1000;
        assert_changes(&blacklist, now_ms - 1, "");
        assert_changes(&blacklist, now_ms, "-a");
    }
    assert_true(
        shoal_node_blacklist_record_failure(&blacklist, "a", now_ms + SHOAL_RESTART_RESET_MS));
    shoal_node_blacklist_free(&blacklist);
}

TEST(every_failure_counts_while_all_nodes_fail)
{
    shoal_node_blacklist blacklist = {.cluster_node_count = 2};
    assert_true(shoal_node_blacklist_record_failure(&blacklist, "a", 0));
    assert_changes(&blacklist, 0, "+a");
    assert_true(shoal_node_blacklist_record_failure(&blacklist, "b", 1));
    assert_changes(&blacklist, 1, "-a");
    assert_true(shoal_node_blacklist_record_failure(&blacklist, "a", 2));

    shoal_node_blacklist_record_success(&blacklist, "b");
    assert_changes(&blacklist, 3, "+a");
    shoal_node_blacklist_record_success(&blacklist, "a");
    assert_changes(&blacklist, 4, "-a");
    assert_null(blacklist.nodes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(failure_count_is_reset_by_an_interval_without_failures),
        cmocka_unit_test(failing_node_counts_once_and_is_blacklisted_with_backoff),
        cmocka_unit_test(every_failure_counts_while_all_nodes_fail),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
