/* Spares: their start, admission after a loss, replenishment, scaling and removal. */
#include "driver/job_fixture.h"

/* The job has `size` workers and one spare, whose index is `size`. */
static shoal_job_spec make_spec_with_spare(uint32_t min_size, uint32_t size, uint32_t restarts)
{
    shoal_job_spec spec = make_elastic_spec(min_size, size, restarts);
    spec.roles[0].spare_count = 1;
    return spec;
}

/* Joins the workers, and returns the spare, which has joined too. */
static fake_peer *run_with_spare(uint32_t min_size, uint32_t size, uint32_t restarts,
                                 fake_peer **members)
{
    shoal_job_spec spec = make_spec_with_spare(min_size, size, restarts);
    run_job(&spec, members);
    return join_worker(size);
}

static void reach_sync(fake_peer *member, uint64_t epoch, uint64_t finished)
{
    send_report(member, REPORT(AT_SYNC, .epoch = epoch, .entered = finished, .finished = finished));
}

TEST(first_view_does_not_wait_for_a_spare)
{
    fake_peer *members[2];
    shoal_job_spec spec = make_spec_with_spare(1, 2, 0);
    run_job(&spec, members);
    assert_int_equal(pop_admit(members[0])->n_peers, 2);
    assert_int_equal(get_launch("worker", 1)->start->world_size, 2);
    assert_int_equal(get_launch("worker", 1)->start->role_size, 2);
    assert_int_equal(get_launch("worker", 1)->start->local_world_size, 2);
    assert_int_equal(get_launch("worker", 2)->start->world_size, 3);
    assert_int_equal(get_launch("worker", 2)->start->local_rank, 2);
}

TEST(spare_that_opens_first_waits_without_a_timeout)
{
    shoal_job_spec spec = make_spec_with_spare(1, 2, 0);
    run_job(&spec, nullptr);
    fake_peer *spare = join_worker(2);
    advance_time(2 * SHOAL_TIMEOUT_MS);
    assert_string_equal(get_status_field("waiting_for"), "[]");
    fake_peer *member = join_worker(0);
    join_worker(1);
    assert_int_equal(pop_admit(member)->n_peers, 2);
    advance_time(2 * SHOAL_TIMEOUT_MS);
    assert_false(spare->ended);
    assert_false(was_sent(spare, ADMIT));
    assert_false(was_sent(member, SYNC_REQUEST));
    assert_string_equal(get_notices(), "");
}

TEST(spare_replaces_a_worker_that_fails_before_the_first_view)
{
    shoal_job_spec spec = make_spec_with_spare(2, 2, 0);
    run_job(&spec, nullptr);
    fake_peer *spare = join_worker(2);
    join_worker(1);
    exit_task("worker", 0, 1);
    assert_int_equal(pop_admit(spare)->n_peers, 2);
}

TEST(restarted_task_becomes_the_next_spare)
{
    fake_peer *members[2];
    fake_peer *spare = run_with_spare(1, 2, 1, members);
    kill_worker(members[0], 0);
    reach_sync(members[1], 0, 3);
    assert_int_equal(pop_admit(spare)->n_peers, 2);
    assert_true(was_sent(members[1], SYNC_REQUEST));

    advance_time(100);
    fake_peer *next_spare = join_worker(0);
    assert_false(was_sent(members[1], SYNC_REQUEST));
    assert_non_null(strstr(get_status_field("roles"), "\"spares_ready\":1"));
    kill_worker(spare, 2);
    reach_sync(members[1], 1, 6);
    assert_int_equal(pop_admit(next_spare)->n_peers, 2);
}

TEST(sync_request_precedes_the_decision_of_a_loss)
{
    fake_peer *members[2];
    run_with_spare(1, 2, 1, members);
    send_report(members[1], REPORT(BLOCKED, .entered = 1));
    disconnect_peer(members[0]);
    const ProtobufCMessage *last = members[1]->received[members[1]->received_count - 1];
    assert_int_equal(((const Shoal__ToMember *)last)->message_case,
                     SHOAL__TO_MEMBER__MESSAGE_DECISION);
    assert_true(was_sent(members[1], SYNC_REQUEST));
}

TEST(replacement_that_opens_before_the_spare_is_admitted)
{
    fake_peer *members[2];
    shoal_job_spec spec = make_spec_with_spare(2, 2, 1);
    run_job(&spec, members);
    kill_worker(members[1], 1);
    advance_time(100);
    reach_sync(members[0], 0, 3);
    assert_int_equal(pop_admit(join_worker(1))->n_peers, 2);
}

TEST(member_that_left_is_replaced_only_after_it_fails)
{
    fake_peer *members[2];
    fake_peer *spare = run_with_spare(2, 2, 0, members);
    send_leave(members[0], 0, 3, SHOAL_OK);
    reach_sync(members[1], 0, 3);
    assert_false(was_sent(spare, ADMIT));
    exit_task("worker", 0, 1);
    assert_int_equal(pop_admit(spare)->n_peers, 2);
}

TEST(failure_of_a_spare_does_not_affect_the_group)
{
    fake_peer *members[1];
    kill_worker(run_with_spare(1, 1, 1, members), 1);
    advance_time(100);
    kill_worker(join_worker(1), 1);
    assert_false(was_sent(members[0], DEPARTURE));
    send_leave(members[0], 0, 3, SHOAL_OK);
    exit_task("worker", 0, 0);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(waiting_spare_is_cancelled_when_the_work_ends)
{
    fake_peer *members[1];
    fake_peer *spare = run_with_spare(1, 1, 3, members);
    send_leave(members[0], 0, 3, SHOAL_OK);
    exit_task("worker", 0, 0);
    assert_int_equal(spare->status.code, SHOAL_CANCELLED);
    assert_non_null(strstr(spare->status.message, "this spare was not used"));
    exit_task("worker", 1, 1);
    assert_int_equal(get_result()->exit_status, 0);
    assert_string_equal(get_notices(), "");
}

TEST(starting_spare_is_stopped_without_delay)
{
    fake_peer *members[1];
    shoal_job_spec spec = make_spec_with_spare(1, 1, 3);
    run_job(&spec, members);
    send_leave(members[0], 0, 3, SHOAL_OK);
    exit_task("worker", 0, 0);
    assert_int_equal(get_launch("worker", 1)->signal, SIGTERM);
    exit_task("worker", 1, -SIGTERM);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(scaling_keeps_the_spare_and_uses_it_to_grow)
{
    fake_peer *members[2];
    shoal_error error;
    fake_peer *spare = run_with_spare(1, 2, 0, members);
    assert_int_equal(shoal_job_scale(job, now_ms, 3, &error), SHOAL_OUT_OF_RANGE);
    assert_ok(shoal_job_scale(job, now_ms, 1, &error), &error);
    reach_sync(members[0], 0, 3);
    reach_sync(members[1], 0, 3);
    assert_int_equal(members[1]->status.code, SHOAL_CANCELLED);
    exit_task("worker", 1, 1);
    assert_false(spare->ended);
    assert_false(was_sent(spare, ADMIT));

    assert_ok(shoal_job_scale(job, now_ms, 2, &error), &error);
    reach_sync(members[0], 1, 6);
    assert_int_equal(pop_admit(spare)->n_peers, 2);
    join_worker(1);
    assert_non_null(strstr(get_status_field("roles"), "\"spares_ready\":1"));
}

TEST(job_starts_without_a_slot_for_its_spare)
{
    shoal_job_spec spec = make_spec_with_spare(2, 2, 0);
    spec.slot_supply = SHOAL_SLOTS_DYNAMIC;
    open_job(&spec);
    connect_agent("10.0.0.1", 2, "");
    assert_true(was_launched("worker", 1));
    advance_time(2000);
    assert_non_null(strstr(get_notices(), "waiting for slots: 1 for spares"));
    connect_agent("10.0.0.2", 1, "");
    assert_true(was_launched("worker", 2));
}

TEST(fixed_job_cannot_have_spares)
{
    shoal_job_spec spec = make_fixed_spec(2, 0);
    spec.roles[0].spare_count = 1;
    assert_int_equal(shoal_job_spec_check(&spec, nullptr), SHOAL_INVALID_ARGUMENT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(first_view_does_not_wait_for_a_spare),
        JOB_TEST(spare_that_opens_first_waits_without_a_timeout),
        JOB_TEST(spare_replaces_a_worker_that_fails_before_the_first_view),
        JOB_TEST(restarted_task_becomes_the_next_spare),
        JOB_TEST(sync_request_precedes_the_decision_of_a_loss),
        JOB_TEST(replacement_that_opens_before_the_spare_is_admitted),
        JOB_TEST(member_that_left_is_replaced_only_after_it_fails),
        JOB_TEST(failure_of_a_spare_does_not_affect_the_group),
        JOB_TEST(waiting_spare_is_cancelled_when_the_work_ends),
        JOB_TEST(starting_spare_is_stopped_without_delay),
        JOB_TEST(scaling_keeps_the_spare_and_uses_it_to_grow),
        JOB_TEST(job_starts_without_a_slot_for_its_spare),
        JOB_TEST(fixed_job_cannot_have_spares),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
