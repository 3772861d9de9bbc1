/* The policy of a job without agents, whose tasks another program starts. */
#include "driver/job_fixture.h"

static void open_job_without_agents(shoal_job_spec spec)
{
    spec.slot_supply = SHOAL_SLOTS_NONE;
    open_job(&spec);
}

TEST(drained_job_ends_after_all_members_leave)
{
    open_job_without_agents(make_fixed_spec(2, 0));
    fake_peer *second = join_worker(1);
    assert_int_equal(join_worker(2)->status.code, SHOAL_NOT_FOUND);
    assert_int_equal(join_worker(1)->status.code, SHOAL_ALREADY_EXISTS);
    fake_peer *first = join_worker(0);
    assert_int_equal(pop_admit(second)->member, 1);
    shoal_job_drain(job, now_ms, true);
    send_leave(first, 0, 1, SHOAL_OK);
    assert_null(shoal_job_get_result(job));
    send_leave(second, 0, 1, SHOAL_OK);
    assert_int_equal(get_result()->error.code, SHOAL_OK);
}

TEST(early_drain_waits_for_the_first_member)
{
    open_job_without_agents(make_fixed_spec(1, 0));
    shoal_job_drain(job, now_ms, true);
    assert_null(shoal_job_get_result(job));
    send_leave(join_worker(0), 0, 1, SHOAL_OK);
    assert_int_equal(get_result()->error.code, SHOAL_OK);
}

TEST(drain_times_out_if_no_member_joins)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    open_job_without_agents(spec);
    shoal_job_drain(job, now_ms, true);
    advance_time(spec.start_timeout_ms);
    assert_int_equal(get_result()->error.code, SHOAL_DEADLINE_EXCEEDED);
    assert_contains(get_result()->error.message, "no member joined");
}

TEST(lost_member_fails_a_fixed_group)
{
    open_job_without_agents(make_fixed_spec(2, 0));
    fake_peer *survivor = join_worker(0);
    disconnect_peer(join_worker(1));
    send_leave(survivor, 0, 0, SHOAL_OK);
    shoal_job_drain(job, now_ms, true);
    assert_int_equal(get_result()->error.code, SHOAL_UNAVAILABLE);
    assert_contains(get_result()->error.message, "worker 1");
}

TEST(restarted_tasks_form_a_new_first_view)
{
    open_job_without_agents(make_fixed_spec(2, 0));
    fake_peer *stale = join_worker(0);
    disconnect_peer(join_worker(1));
    fake_peer *restarted = join_task("worker", 0, 1, "10.0.0.1:7", false);
    assert_int_equal(stale->status.code, SHOAL_UNAVAILABLE);
    join_worker(1);
    assert_int_equal(pop_admit(restarted)->member, 2);
}

TEST(elastic_group_forms_at_min_size_and_stays_within_max_size)
{
    open_job_without_agents(make_elastic_spec(1, 2, 0));
    fake_peer *first = join_worker(0);
    advance_time(SHOAL_GATHER_MS);
    assert_int_equal(pop_admit(first)->n_peers, 1);
    fake_peer *second = join_worker(50);
    fake_peer *third = join_worker(60);
    send_report(first, REPORT(AT_SYNC, .entered = 1, .finished = 1));
    assert_int_equal(pop_admit(second)->n_peers, 2);
    assert_false(was_sent(second, SYNC_REQUEST));
    send_leave(first, 1, 2, SHOAL_OK);
    assert_int_equal(third->status.code, SHOAL_CANCELLED);
}

TEST(join_after_state_loss_fails_with_data_loss)
{
    open_job_without_agents(make_elastic_spec(1, 1, 0));
    disconnect_peer(join_worker(0));
    assert_int_equal(join_worker(0)->status.code, SHOAL_DATA_LOSS);
}

TEST(open_below_min_size_times_out)
{
    open_job_without_agents(make_fixed_spec(2, 0));
    fake_peer *member = join_worker(0);
    advance_time(SHOAL_START_TIMEOUT_MS);
    assert_contains(member->status.message, "only 1 of 2 members joined");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(drained_job_ends_after_all_members_leave),
        JOB_TEST(early_drain_waits_for_the_first_member),
        JOB_TEST(drain_times_out_if_no_member_joins),
        JOB_TEST(lost_member_fails_a_fixed_group),
        JOB_TEST(restarted_tasks_form_a_new_first_view),
        JOB_TEST(elastic_group_forms_at_min_size_and_stays_within_max_size),
        JOB_TEST(join_after_state_loss_fails_with_data_loss),
        JOB_TEST(open_below_min_size_times_out),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
