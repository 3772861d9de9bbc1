/* When a wait spins, yields or sleeps, and which members share a host. */
#include "check.h"

#include "base/macros.h"
#include "group/connect/peer_address.h"
#include "group/control/waiter.h"

constexpr uint64_t MS = 1'000'000;

/* Records a yield of `yield_ns` at the end of the last period. Returns the new period's length. */
static uint64_t record_yield(shoal_contention *contention, uint64_t yield_ns)
{
    uint64_t end_ns = contention->end_ns + yield_ns;
    shoal_contention_record_yield(contention, contention->end_ns, end_ns);
    return shoal_contention_is_active(contention, end_ns) ? contention->end_ns - end_ns : 0;
}

TEST(recurring_slow_yields_back_off_up_to_a_limit)
{
    shoal_contention contention = {};
    assert_int_equal(record_yield(&contention, MS / 10), 0);
    assert_int_equal(record_yield(&contention, 4 * MS), 4 * MS);
    assert_int_equal(record_yield(&contention, 4 * MS), 32 * MS);
    assert_int_equal(record_yield(&contention, 4 * MS), 256 * MS);
    assert_int_equal(record_yield(&contention, 4 * MS), 256 * MS);
    assert_int_equal(record_yield(&contention, 60'000 * MS), 2000 * MS);
}

TEST(fast_yields_reset_the_backoff)
{
    shoal_contention contention = {};
    for (int event = 0; event < 3; event++) {
        assert_int_equal(record_yield(&contention, 4 * MS), 4 * MS);
        for (int i = 0; i < 100; i++) {
            assert_int_equal(record_yield(&contention, MS / 100), 0);
        }
    }
}

TEST(a_waiter_sleeps_instead_of_yielding_under_contention_or_a_quota)
{
    assert_true(shoal_waiter_spin(&(shoal_waiter){}, &(shoal_wait_timer){}, true));

    shoal_waiter waiters[] = {{.is_throttled = true}, {.contention.end_ns = UINT64_MAX}};
    for (size_t i = 0; i < SHOAL_COUNT_OF(waiters); i++) {
        assert_false(shoal_waiter_spin(&waiters[i], &(shoal_wait_timer){}, true));
        shoal_wait_timer timer = {};
        while (shoal_waiter_spin(&waiters[i], &timer, false)) {
        }
        assert_int_equal(waiters[i].contention.fast_yield_count, 0);
        assert_int_equal(waiters[i].contention.backoff_factor, 0);
    }
}

static uint64_t get_host_id(const char *route_text)
{
    shoal_error error;
    shoal_address route;
    shoal_peer_address local;
    assert_ok(shoal_address_parse(route_text, &route, &error), &error);
    assert_ok(shoal_peer_address_init_local(&route, nullptr, true, &local, &error), &error);
    return local.host_id;
}

/* One process has one boot id, network namespace and user, as clones of a virtual machine do. */
TEST(cloned_machines_are_different_hosts)
{
    assert_int_equal(get_host_id("127.0.0.2:1"), get_host_id("127.0.0.2:2"));
    assert_int_not_equal(get_host_id("127.0.0.2:1"), get_host_id("127.0.0.3:1"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recurring_slow_yields_back_off_up_to_a_limit),
        cmocka_unit_test(fast_yields_reset_the_backoff),
        cmocka_unit_test(a_waiter_sleeps_instead_of_yielding_under_contention_or_a_quota),
        cmocka_unit_test(cloned_machines_are_different_hosts),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
