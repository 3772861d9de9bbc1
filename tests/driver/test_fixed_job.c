/* The policy of a fixed-size job: failures, restarts, admission, servers and stopping. */
#include "driver/job_fixture.h"

#include "driver/job/restart.h"

static void run_fixed(uint32_t count, uint32_t restarts, fake_peer **members)
{
    shoal_job_spec spec = make_fixed_spec(count, restarts);
    run_job(&spec, members);
}

TEST(job_succeeds_when_all_tasks_exit_0)
{
    shoal_job_spec spec = make_fixed_spec(2, 0);
    fake_peer *agent = run_job(&spec, nullptr);
    exit_task("worker", 0, 0);
    assert_null(shoal_job_get_result(job));
    exit_task("worker", 1, 0);
    assert_int_equal(get_result()->error.code, SHOAL_OK);
    assert_int_equal(get_result()->exit_status, 0);
    assert_true(agent->ended);
    assert_int_equal(agent->status.code, SHOAL_OK);
}

TEST(first_failure_stops_other_tasks_and_sets_exit_status)
{
    run_fixed(3, 0, nullptr);
    exit_task("worker", 1, 7);
    exit_task("worker", 2, 9);
    advance_time(1500);
    assert_int_equal(get_launch("worker", 0)->signal, SIGTERM);
    exit_task("worker", 0, -SIGTERM);
    assert_int_equal(get_result()->exit_status, 7);
    assert_string_equal(get_result()->first_failure.summary,
                        "worker 1 (attempt 0, pid 101 on 10.0.0.1) exited with status 7");
    assert_string_equal(get_result()->first_failure.stderr_tail, "from worker 1?");
    assert_int_equal(get_result()->final_failure.exit_status, 0);
}

TEST(failure_report_grace_applies_only_to_members)
{
    run_fixed(2, 0, nullptr);
    exit_task("worker", 1, 7);
    advance_time(500);
    assert_int_equal(get_launch("worker", 0)->signal, SIGTERM);
}

TEST(root_cause_is_reported_even_if_it_exits_last)
{
    fake_peer *members[2];
    run_fixed(2, 0, members);
    send_leave(members[1], 0, 4, SHOAL_OK);
    send_report(members[0], REPORT(BLOCKED, .entered = 5, .finished = 4));
    const Shoal__Decision *decision = pop_decision(members[0]);
    assert_int_equal(decision->code, SHOAL_UNAVAILABLE);
    assert_string_equal(decision->message, "member 1 (worker 1, pid 101 on a) has left");
    disconnect_peer(members[0]);
    exit_task("worker", 0, 1);
    advance_time(1500);
    exit_task("worker", 1, 42);
    assert_int_equal(get_result()->exit_status, 42);
}

TEST(all_tasks_restart_until_the_restart_limit)
{
    fake_peer *members[2];
    run_fixed(2, 1, members);
    kill_worker(members[0], 0);
    send_leave(members[1], 0, 0, SHOAL_UNAVAILABLE);
    exit_task("worker", 1, 0);
    advance_time(5000);
    assert_int_equal(get_worker_attempt(0), 1);
    assert_int_equal(get_worker_attempt(1), 1);

    fake_peer *second = join_worker(1);
    join_worker(0);
    const Shoal__Admit *admit = pop_admit(second);
    assert_int_equal(admit->epoch, 0);
    assert_int_equal(admit->member, 3);

    exit_task("worker", 1, -SIGSEGV);
    exit_task("worker", 0, -SIGABRT);
    assert_int_equal(get_result()->exit_status, 128 + SIGKILL);
    assert_contains(get_result()->final_failure.summary, "was killed by SIGSEGV");
}

TEST(completed_task_is_not_restarted)
{
    run_fixed(2, 1, nullptr);
    exit_task("worker", 0, 0);
    exit_task("worker", 1, 3);
    advance_time(5000);
    assert_int_equal(get_worker_attempt(0), 0);
    assert_int_equal(get_worker_attempt(1), 1);
    exit_task("worker", 1, 0);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(no_restart_after_a_member_has_completed)
{
    fake_peer *members[2];
    run_fixed(2, 5, members);
    send_leave(members[0], 0, 1, SHOAL_OK);
    exit_task("worker", 0, 0);
    kill_worker(members[1], 1);
    assert_int_equal(get_result()->exit_status, 128 + SIGKILL);
}

TEST(failure_before_first_view_rejects_pending_members)
{
    run_fixed(3, 0, nullptr);
    fake_peer *pending = join_worker(0);
    exit_task("worker", 1, 3);
    assert_int_equal(pending->status.code, SHOAL_UNAVAILABLE);
    assert_contains(pending->status.message, "worker 1");
    assert_int_equal(join_worker(2)->status.code, SHOAL_UNAVAILABLE);
}

TEST(first_view_is_in_rank_order_and_omits_exited_tasks)
{
    shoal_job_spec spec = make_fixed_spec(3, 0);
    add_role(&spec, "chief", 1, false);
    run_job(&spec, nullptr);
    fake_peer *last = join_worker(2);
    join_worker(0);
    join_task("chief", 0, 0, "10.0.0.1:7", false);
    assert_false(was_sent(last, ADMIT));
    exit_task("worker", 1, 0);
    const Shoal__Admit *admit = pop_admit(last);
    assert_int_equal(admit->member, 2);
    assert_int_equal(admit->n_peers, 3);
    assert_string_equal(admit->peers[0]->task, "chief 0");
    assert_string_equal(admit->peers[1]->task, "worker 0");
}

TEST(group_can_be_closed_and_reopened)
{
    fake_peer *members[2];
    run_fixed(2, 0, members);
    send_leave(members[0], 0, 1, SHOAL_OK);
    fake_peer *rejoined = join_worker(0);
    send_leave(members[1], 0, 1, SHOAL_OK);
    assert_false(was_sent(rejoined, ADMIT));
    join_worker(1);
    assert_int_equal(pop_admit(rejoined)->member, 2);
}

TEST(only_running_group_tasks_can_join)
{
    shoal_job_spec spec = make_fixed_spec(2, 0);
    add_role(&spec, "ps", 1, false);
    run_job(&spec, nullptr);
    assert_int_equal(join_task("worker", 2, 0, "10.0.0.1:7", false)->status.code, SHOAL_NOT_FOUND);
    assert_int_equal(join_task("worker", 0, 1, "10.0.0.1:7", false)->status.code,
                     SHOAL_UNAVAILABLE);
    assert_int_equal(join_task("ps", 0, 0, "10.0.0.1:7", false)->status.code,
                     SHOAL_FAILED_PRECONDITION);
    assert_int_equal(join_task("worker", 0, 0, "nonsense", false)->status.code,
                     SHOAL_INVALID_ARGUMENT);
    fake_peer *member = join_worker(0);
    assert_int_equal(join_worker(0)->status.code, SHOAL_ALREADY_EXISTS);
    assert_false(member->ended);
}

TEST(loopback_address_is_rejected_with_remote_members)
{
    run_fixed(3, 0, nullptr);
    assert_contains(join_task("worker", 0, 0, "127.0.0.1:7", true)->status.message, "loopback");
    assert_false(join_task("worker", 0, 0, "[::1]:7", false)->ended);
    assert_contains(join_task("worker", 1, 0, "10.0.0.2:7", true)->status.message,
                    "worker 0 (pid 100 on a) has the loopback address [::1]:7");
}

TEST(server_restarts_in_its_slot_and_stops_after_the_program)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    add_role(&spec, "ps", 1, true);
    run_job(&spec, nullptr);
    uint32_t slot = get_launch("ps", 0)->start->slot;
    exit_task("ps", 0, -SIGKILL);
    advance_time(5000);
    assert_int_equal(get_launch("ps", 0)->start->attempt, 1);
    assert_int_equal(get_launch("ps", 0)->start->slot, slot);
    assert_int_equal(get_launch("worker", 0)->signal, 0);
    exit_task("worker", 0, 0);
    assert_int_equal(get_launch("ps", 0)->signal, SIGTERM);
    exit_task("ps", 0, -SIGTERM);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(server_over_its_restart_limit_fails_the_job)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    add_role(&spec, "ps", 1, true);
    run_job(&spec, nullptr);
    for (int i = 0; i < 4; i++) {
        assert_int_equal(get_launch("worker", 0)->signal, 0);
        exit_task("ps", 0, 5);
        advance_time(5000);
    }
    exit_task("worker", 0, -SIGTERM);
    assert_int_equal(get_result()->exit_status, 5);
}

TEST(evaluator_is_stopped_after_the_timeout)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    add_role(&spec, "evaluator", 1, false);
    add_role(&spec, "ps", 1, true);
    spec.timeout_ms = 60000;
    run_job(&spec, nullptr);
    exit_task("worker", 0, 0);
    advance_time(59000);
    assert_int_equal(get_launch("evaluator", 0)->signal, 0);
    advance_time(1000);
    assert_int_equal(get_launch("evaluator", 0)->signal, SIGTERM);
    assert_int_equal(get_launch("ps", 0)->signal, 0);
    exit_task("evaluator", 0, -SIGTERM);
    exit_task("ps", 0, 0);
    assert_int_equal(get_result()->exit_status, 0);
}

TEST(job_warns_of_tasks_that_delay_its_end)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    add_role(&spec, "ps", 2, false);
    run_job(&spec, nullptr);
    advance_time(60000);
    exit_task("worker", 0, 0);
    assert_string_equal(get_notices(), "");
    advance_time(60000);
    assert_contains(get_notices(), "only ps tasks are still running");
    exit_task("ps", 0, 1);
    advance_time(5000);
    assert_contains(get_notices(), "status 1; the other tasks have 30 s to stop");
}

TEST(stop_keeps_the_group_and_second_stop_sends_sigkill)
{
    fake_peer *members[2];
    run_fixed(2, 3, members);
    shoal_job_stop(job, now_ms, SIGINT);
    assert_int_equal(get_launch("worker", 0)->signal, SIGINT);
    assert_false(members[0]->ended);
    shoal_job_stop(job, now_ms, SIGINT);
    assert_int_equal(get_launch("worker", 0)->signal, SIGKILL);
    exit_task("worker", 0, -SIGKILL);
    exit_task("worker", 1, -SIGKILL);
    assert_int_equal(get_result()->exit_status, 128 + SIGINT);
    assert_int_equal(get_result()->first_failure.exit_status, 0);
    assert_string_equal(get_status_field("state"), "\"stopped\"");
}

TEST(server_only_job_runs_until_stopped)
{
    shoal_job_spec spec = make_fixed_spec(1, 3);
    spec.roles[0].serve = true;
    run_job(&spec, nullptr);
    advance_time(2 * SHOAL_TIMEOUT_MS);
    assert_int_equal(get_launch("worker", 0)->signal, 0);
    shoal_job_stop(job, now_ms, SIGTERM);
    exit_task("worker", 0, 0);
    assert_int_equal(get_result()->exit_status, 0);
}

static void assert_spec_rejected(const shoal_job_spec *spec, const char *reason)
{
    shoal_error error;
    assert_int_equal(shoal_job_spec_check(spec, &error), SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, reason);
}

TEST(invalid_spec_is_rejected)
{
    shoal_job_spec spec = make_fixed_spec(0, 0);
    assert_spec_rejected(&spec, "at least one task");
    spec = make_fixed_spec(4097, 0);
    assert_spec_rejected(&spec, "limit of 4096");
    spec = make_elastic_spec(3, 2, 0);
    assert_spec_rejected(&spec, "above its maximum");
    spec = make_fixed_spec(1, 0);
    add_role(&spec, "worker", 1, true);
    assert_spec_rejected(&spec, "specified twice");
    spec = make_fixed_spec(1, 0);
    add_role(&spec, "../ps", 1, true);
    assert_spec_rejected(&spec, "letters, digits");
}

static void fail_both_workers_after(uint64_t duration_ms)
{
    advance_time(duration_ms);
    exit_task("worker", 0, 1);
    exit_task("worker", 1, 1);
}

TEST(long_attempt_resets_the_restart_count_of_all_tasks)
{
    shoal_job_spec spec = make_fixed_spec(2, 1);
    run_job(&spec, nullptr);
    fail_both_workers_after(0);
    fail_both_workers_after(SHOAL_RESTART_RESET_MS + 1000);
    fail_both_workers_after(10000);
    assert_int_equal(get_worker_attempt(0), 2);
    assert_int_equal(get_result()->exit_status, 1);
    assert_contains(get_notices(), "worker 0 has no restarts left (--restarts 1)");
}

/* Uses the only restart, lets a call of `group` time out after `wait_ms`, and asserts that the job
 * fails instead of restarting again. */
static void assert_timeout_ends_job(uint64_t group, uint64_t wait_ms)
{
    shoal_job_spec spec = make_fixed_spec(2, 1);
    run_job(&spec, nullptr);
    fail_both_workers_after(0);
    advance_time(1000);
    fake_peer *members[] = {join_worker(0), join_worker(1)};
    advance_time(wait_ms + 1000);
    uint32_t ids[] = {0, 1};
    size_t id_count = group == SHOAL_JOB_GROUP ? 0 : SHOAL_COUNT_OF(ids);
    send_report(members[0], REPORT(TIMED_OUT, .group = group, .members = ids, .n_members = id_count,
                                   .entered = 1, .waited_ms = wait_ms));
    send_report(members[1], REPORT(FREEZE_REPLY, .group = group));
    assert_contains(get_notices(), "allreduce timed out");
    disconnect_peer(members[0]);
    disconnect_peer(members[1]);
    fail_both_workers_after(0);
    assert_int_equal(get_result()->exit_status, 1);
}

TEST(wait_that_times_out_does_not_reset_the_restart_count)
{
    assert_timeout_ends_job(SHOAL_JOB_GROUP, SHOAL_TIMEOUT_MS);
}

TEST(timeout_longer_than_the_jobs_does_not_reset_the_restart_count)
{
    assert_timeout_ends_job(SHOAL_JOB_GROUP, 3 * SHOAL_TIMEOUT_MS);
}

TEST(timeout_in_a_subgroup_does_not_reset_the_restart_count)
{
    assert_timeout_ends_job(SHOAL_JOB_GROUP + 1, SHOAL_TIMEOUT_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(job_succeeds_when_all_tasks_exit_0),
        JOB_TEST(first_failure_stops_other_tasks_and_sets_exit_status),
        JOB_TEST(failure_report_grace_applies_only_to_members),
        JOB_TEST(root_cause_is_reported_even_if_it_exits_last),
        JOB_TEST(all_tasks_restart_until_the_restart_limit),
        JOB_TEST(completed_task_is_not_restarted),
        JOB_TEST(no_restart_after_a_member_has_completed),
        JOB_TEST(failure_before_first_view_rejects_pending_members),
        JOB_TEST(first_view_is_in_rank_order_and_omits_exited_tasks),
        JOB_TEST(group_can_be_closed_and_reopened),
        JOB_TEST(only_running_group_tasks_can_join),
        JOB_TEST(loopback_address_is_rejected_with_remote_members),
        JOB_TEST(server_restarts_in_its_slot_and_stops_after_the_program),
        JOB_TEST(server_over_its_restart_limit_fails_the_job),
        JOB_TEST(evaluator_is_stopped_after_the_timeout),
        JOB_TEST(job_warns_of_tasks_that_delay_its_end),
        JOB_TEST(stop_keeps_the_group_and_second_stop_sends_sigkill),
        JOB_TEST(server_only_job_runs_until_stopped),
        JOB_TEST(invalid_spec_is_rejected),
        JOB_TEST(long_attempt_resets_the_restart_count_of_all_tasks),
        JOB_TEST(wait_that_times_out_does_not_reset_the_restart_count),
        JOB_TEST(timeout_longer_than_the_jobs_does_not_reset_the_restart_count),
        JOB_TEST(timeout_in_a_subgroup_does_not_reset_the_restart_count),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
