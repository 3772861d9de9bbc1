/* The policy of an elastic job: individual restarts, the minimum size, data loss and scaling. */
#include "driver/job_fixture.h"

#include "driver/job/restart.h"

static void run_elastic(uint32_t min_count, uint32_t count, uint32_t restarts, fake_peer **members)
{
    shoal_job_spec spec = make_elastic_spec(min_count, count, restarts);
    run_job(&spec, members);
}

static void complete_worker(fake_peer *member, uint32_t worker, uint64_t epoch, uint64_t finished)
{
    send_leave(member, epoch, finished, SHOAL_OK);
    exit_task("worker", worker, 0);
}

static void reach_sync(fake_peer *member, uint64_t epoch, uint64_t finished)
{
    send_report(member, REPORT(AT_SYNC, .epoch = epoch, .entered = finished, .finished = finished,
                               .n_state_sizes = 2, .state_sizes = (uint64_t[]){8, 24}));
}

TEST(failed_task_restarts_individually_and_is_admitted_at_sync)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    kill_worker(members[0], 0);
    send_report(members[1], REPORT(BLOCKED, .entered = 1));
    assert_false(pop_decision(members[1])->at_sync);
    advance_time(100);
    assert_int_equal(get_worker_attempt(1), 0);

    fake_peer *joiner = join_worker(0);
    assert_true(was_sent(members[1], SYNC_REQUEST));
    advance_time(2 * SHOAL_TIMEOUT_MS);
    assert_false(joiner->ended);
    reach_sync(members[1], 1, 9);
    const Shoal__Decision *decision = pop_decision(members[1]);
    assert_true(decision->at_sync);
    assert_int_equal(decision->joined[0]->member, 2);
    const Shoal__Admit *admit = pop_admit(joiner);
    assert_int_equal(admit->epoch, 2);
    assert_int_equal(admit->finished, 9);
    assert_int_equal(admit->joined_count, 1);
    assert_int_equal(admit->state_sizes[1], 24);

    send_coverage(members[1], 1, 1);
    complete_worker(members[1], 1, 2, 12);
    complete_worker(joiner, 0, 2, 12);
    assert_int_equal(get_result()->exit_status, 0);
    assert_int_equal(get_result()->first_failure.exit_status, 128 + SIGKILL);
}

TEST(restart_backoff_is_at_most_5_s)
{
    run_elastic(1, 2, 12, nullptr);
    for (uint32_t attempt = 1; attempt <= 12; attempt++) {
        exit_task("worker", 1, 1);
        assert_int_equal(get_worker_attempt(1), attempt - 1);
        advance_time(5000);
        assert_int_equal(get_worker_attempt(1), attempt);
    }
    exit_task("worker", 1, 1);
    exit_task("worker", 0, 0);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(leave_is_accepted_after_exited)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    exit_task("worker", 0, 0);
    send_report(members[1], REPORT(BLOCKED, .entered = 3, .finished = 2));
    send_leave(members[0], 0, 3, SHOAL_OK);
    assert_memory_equal(pop_decision(members[1])->result.data, "left", 4);
}

TEST(member_stream_is_ended_after_its_task_exits)
{
    fake_peer *members[3];
    run_elastic(1, 3, 0, members);
    exit_task("worker", 0, -SIGKILL);
    assert_true(members[0]->ended);
    exit_task("worker", 1, 1);
    advance_time(1000);
    assert_true(members[1]->ended);
}

TEST(sync_below_min_size_waits_for_a_replacement)
{
    fake_peer *members[2];
    run_elastic(2, 2, 1, members);
    kill_worker(members[1], 1);
    reach_sync(members[0], 0, 3);
    advance_time(100);
    assert_false(was_sent(members[0], DECISION));
    join_worker(1);
    const Shoal__Decision *decision = pop_decision(members[0]);
    assert_int_equal(decision->n_lost, 1);
    assert_int_equal(decision->n_joined, 1);
}

TEST(sync_below_min_size_fails_if_no_replacement_is_possible)
{
    fake_peer *members[2];
    run_elastic(2, 2, 0, members);
    kill_worker(members[1], 1);
    assert_false(members[0]->ended);
    reach_sync(members[0], 0, 3);
    assert_int_equal(members[0]->status.code, SHOAL_UNAVAILABLE);
    exit_task("worker", 0, 1);
    assert_int_equal(get_result()->exit_status, 128 + SIGKILL);
}

TEST(completed_member_disables_min_size_and_joins)
{
    fake_peer *members[4];
    run_elastic(3, 4, 3, members);
    kill_worker(members[2], 2);
    kill_worker(members[3], 3);
    advance_time(100);
    fake_peer *pending = join_worker(2);
    complete_worker(members[0], 0, 0, 3);
    assert_int_equal(pending->status.code, SHOAL_CANCELLED);
    exit_task("worker", 2, 1);
    assert_int_equal(join_worker(3)->status.code, SHOAL_CANCELLED);

    reach_sync(members[1], 0, 3);
    assert_int_equal(pop_decision(members[1])->n_lost, 3);
    send_coverage(members[1], 1, 1);
    complete_worker(members[1], 1, 1, 5);
    advance_time(6000);
    assert_int_equal(get_worker_attempt(2), 1);
    assert_int_equal(get_launch("worker", 3)->signal, SIGTERM);
    exit_task("worker", 3, -SIGTERM);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(task_that_fails_after_leave_is_restarted)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    send_leave(members[0], 0, 3, SHOAL_OK);
    exit_task("worker", 0, 1);
    advance_time(100);
    assert_int_equal(get_worker_attempt(0), 1);
}

TEST(losing_every_member_with_state_is_data_loss)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    kill_worker(members[0], 0);
    advance_time(100);
    fake_peer *pending = join_worker(0);
    kill_worker(members[1], 1);
    assert_int_equal(pending->status.code, SHOAL_DATA_LOSS);
    exit_task("worker", 0, 1);
    assert_int_equal(get_result()->error.code, SHOAL_DATA_LOSS);
    assert_int_equal(get_worker_attempt(1), 0);
}

TEST(resumable_job_forms_a_new_first_view_after_losing_every_member)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    send_resumable(members[1], true);
    kill_worker(members[0], 0);
    advance_time(100);
    fake_peer *pending = join_worker(0);
    kill_worker(members[1], 1);
    assert_false(pending->ended);
    advance_time(100);
    assert_int_equal(get_worker_attempt(1), 1);
    const Shoal__Admit *admit = pop_admit(pending);
    assert_true(admit->must_resume);
    assert_int_equal(admit->joined_count, 0);
}

TEST(resumable_job_without_restarts_left_is_data_loss)
{
    fake_peer *members[2];
    run_elastic(1, 2, 0, members);
    send_resumable(members[0], true);
    kill_worker(members[0], 0);
    kill_worker(members[1], 1);
    assert_int_equal(get_result()->error.code, SHOAL_DATA_LOSS);
}

TEST(leave_with_data_loss_fails_the_job)
{
    fake_peer *members[2];
    run_elastic(1, 2, 3, members);
    send_leave(members[0], 0, 3, SHOAL_DATA_LOSS);
    assert_int_equal(members[1]->status.code, SHOAL_DATA_LOSS);
    exit_task("worker", 0, 0);
    exit_task("worker", 1, 0);
    assert_int_equal(get_result()->error.code, SHOAL_DATA_LOSS);
    assert_int_equal(get_result()->exit_status, 1);
}

/* Worker 0 leaves after call 3 and then exits with status 4. Worker 1 needs a Decision to finish
 * call 3, so the last view does not contain worker 0. */
static void fail_after_closing(uint64_t any_failure_epoch, uint64_t kill_epoch)
{
    fake_peer *members[2];
    run_elastic(1, 2, 0, members);
    send_leave(members[0], 0, 3, SHOAL_OK);
    send_report(members[1], REPORT(BLOCKED, .entered = 3, .finished = 2));
    exit_task("worker", 0, 4);
    send_coverage(members[1], any_failure_epoch, kill_epoch);
    complete_worker(members[1], 1, 1, 4);
}

TEST(uncovered_failure_fails_the_job)
{
    fail_after_closing(0, 1);
    assert_int_equal(get_result()->exit_status, 4);
}

TEST(covered_failure_does_not_fail_the_job)
{
    fail_after_closing(1, 1);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(job_without_members_needs_min_size_completed_tasks)
{
    run_elastic(2, 3, 0, nullptr);
    exit_task("worker", 0, 0);
    exit_task("worker", 1, 6);
    assert_null(shoal_job_get_result(job));
    exit_task("worker", 2, 7);
    assert_int_equal(get_result()->exit_status, 6);
}

TEST(scaling_takes_effect_at_sync)
{
    fake_peer *members[3];
    shoal_error error;
    run_elastic(1, 3, 0, members);
    assert_int_equal(shoal_job_scale(job, now_ms, 4, &error), SHOAL_OUT_OF_RANGE);
    assert_ok(shoal_job_scale(job, now_ms, 2, &error), &error);
    assert_true(was_sent(members[0], SYNC_REQUEST));
    for (int i = 0; i < 3; i++) {
        assert_false(members[2]->ended);
        reach_sync(members[i], 0, 3);
    }
    assert_int_equal(members[2]->status.code, SHOAL_CANCELLED);
    assert_int_equal(pop_decision(members[0])->lost[0], 2);

    assert_ok(shoal_job_scale(job, now_ms, 3, &error), &error);
    exit_task("worker", 2, 1);
    assert_int_equal(get_worker_attempt(2), 1);
    assert_false(join_worker(2)->ended);
    assert_null(strstr(get_notices(), "exited"));
}

TEST(scale_down_keeps_last_member_with_state_until_transfer)
{
    fake_peer *members[2];
    shoal_error error;
    run_elastic(1, 2, 1, members);
    kill_worker(members[0], 0);
    advance_time(100);
    assert_ok(shoal_job_scale(job, now_ms, 1, &error), &error);
    fake_peer *joiner = join_worker(0);
    reach_sync(members[1], 0, 3);
    assert_int_equal(pop_admit(joiner)->n_peers, 2);
    assert_true(was_sent(joiner, SYNC_REQUEST));
    reach_sync(members[1], 1, 6);
    reach_sync(joiner, 1, 6);
    assert_int_equal(members[1]->status.code, SHOAL_CANCELLED);
}

TEST(fixed_job_cannot_be_scaled)
{
    shoal_job_spec spec = make_fixed_spec(2, 0);
    run_job(&spec, nullptr);
    assert_int_equal(shoal_job_scale(job, now_ms, 2, nullptr), SHOAL_FAILED_PRECONDITION);
}

TEST(long_attempt_resets_the_restart_count)
{
    run_elastic(1, 2, 1, nullptr);
    for (uint32_t attempt = 1; attempt <= 3; attempt++) {
        exit_task("worker", 1, 1);
        advance_time(SHOAL_RESTART_RESET_MS + 1000);
        assert_int_equal(get_worker_attempt(1), attempt);
    }
    exit_task("worker", 1, 1);
    advance_time(SHOAL_RESTART_RESET_MS - 1000);
    assert_null(strstr(get_notices(), "no restarts left"));
    exit_task("worker", 1, 1);
    advance_time(10000);
    assert_int_equal(get_worker_attempt(1), 4);
    assert_contains(get_notices(), "worker 1 has no restarts left (--restarts 1)");
}

/* Returns the agent of a job whose agent and members have all been silent for an hour. */
static fake_peer *run_suspended_job(fake_peer **members)
{
    shoal_job_spec spec = make_elastic_spec(1, 2, 0);
    fake_peer *agent = run_job(&spec, members);
    reach_sync(members[0], 0, 3);
    agent->heartbeats_paused = members[0]->heartbeats_paused = members[1]->heartbeats_paused = true;
    advance_time(3600 * 1000);
    return agent;
}

TEST(timeouts_exclude_a_suspension_of_all_agents_and_members)
{
    fake_peer *members[2];
    fake_peer *agent = run_suspended_job(members);
    assert_contains(get_notices(), "appears to be suspended");
    assert_false(agent->ended || members[0]->ended || members[1]->ended);
    assert_false(was_sent(members[1], FREEZE));

    agent->heartbeats_paused = members[0]->heartbeats_paused = false;
    advance_time(SHOAL_HEARTBEAT_TIMEOUT_MS - 2000);
    assert_contains(get_notices(), "has resumed");
    assert_false(members[1]->ended);
    advance_time(4000);
    assert_int_equal(members[1]->status.code, SHOAL_UNAVAILABLE);
}

TEST(suspended_job_can_be_stopped)
{
    fake_peer *members[2];
    run_suspended_job(members);
    shoal_job_stop(job, now_ms, SIGTERM);
    advance_time(SHOAL_HEARTBEAT_TIMEOUT_MS + 1000);
    assert_int_equal(get_result()->error.code, SHOAL_CANCELLED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(failed_task_restarts_individually_and_is_admitted_at_sync),
        JOB_TEST(restart_backoff_is_at_most_5_s),
        JOB_TEST(leave_is_accepted_after_exited),
        JOB_TEST(member_stream_is_ended_after_its_task_exits),
        JOB_TEST(sync_below_min_size_waits_for_a_replacement),
        JOB_TEST(sync_below_min_size_fails_if_no_replacement_is_possible),
        JOB_TEST(completed_member_disables_min_size_and_joins),
        JOB_TEST(task_that_fails_after_leave_is_restarted),
        JOB_TEST(losing_every_member_with_state_is_data_loss),
        JOB_TEST(resumable_job_forms_a_new_first_view_after_losing_every_member),
        JOB_TEST(resumable_job_without_restarts_left_is_data_loss),
        JOB_TEST(leave_with_data_loss_fails_the_job),
        JOB_TEST(uncovered_failure_fails_the_job),
        JOB_TEST(covered_failure_does_not_fail_the_job),
        JOB_TEST(job_without_members_needs_min_size_completed_tasks),
        JOB_TEST(scaling_takes_effect_at_sync),
        JOB_TEST(scale_down_keeps_last_member_with_state_until_transfer),
        JOB_TEST(fixed_job_cannot_be_scaled),
        JOB_TEST(long_attempt_resets_the_restart_count),
        JOB_TEST(timeouts_exclude_a_suspension_of_all_agents_and_members),
        JOB_TEST(suspended_job_can_be_stopped),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
