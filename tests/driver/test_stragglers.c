/* Heartbeat timeouts, straggler detection and throughput rates. */
#include "driver/job_fixture.h"

static fake_peer *members[3];

static struct heartbeat_storage {
    Shoal__Heartbeat heartbeat;
    Shoal__Progress progress;
    Shoal__Progress *groups[1];
} heartbeats[3];

static void run_three_members(void)
{
    shoal_job_spec spec = make_elastic_spec(1, 3, 1);
    run_job(&spec, members);
    for (int i = 0; i < 3; i++) {
        heartbeats[i] = (struct heartbeat_storage){
            SHOAL__HEARTBEAT__INIT, SHOAL__PROGRESS__INIT, {&heartbeats[i].progress}};
        heartbeats[i].heartbeat.groups = heartbeats[i].groups;
        heartbeats[i].heartbeat.n_groups = 1;
        heartbeats[i].progress.entered = 4;
        members[i]->heartbeat = &heartbeats[i].heartbeat;
    }
}

static void set_progress(int member, const char *call, uint64_t entered, uint64_t waiting_ms)
{
    heartbeats[member].progress.call = (char *)call;
    heartbeats[member].progress.entered = entered;
    heartbeats[member].progress.waiting_ms = waiting_ms;
}

TEST(heartbeat_timeout_evicts_kills_and_restarts_member)
{
    run_three_members();
    members[1]->heartbeats_paused = true;
    advance_time(SHOAL_HEARTBEAT_TIMEOUT_MS - 500);
    assert_false(members[1]->ended);
    advance_time(1000);
    assert_string_equal(members[1]->status.message,
                        "member 1 (worker 1, pid 101 on a) was evicted: no heartbeat for 30 s");
    assert_int_equal(get_launch("worker", 1)->signal, SIGKILL);
    assert_int_equal(join_worker(1)->status.code, SHOAL_UNAVAILABLE);
    exit_task("worker", 1, 0);
    advance_time(100);
    assert_int_equal(get_worker_attempt(1), 1);
}

TEST(driver_suspension_does_not_count_toward_timeouts)
{
    run_three_members();
    now_ms += 100 * SHOAL_HEARTBEAT_TIMEOUT_MS;
    shoal_job_tick(job, now_ms);
    advance_time(2000);
    assert_string_equal(get_notices(), "");
}

TEST(straggler_appears_in_status_and_causes_one_warning)
{
    run_three_members();
    set_progress(0, "allreduce", 5, 2000);
    set_progress(2, "allreduce", 5, 2000);
    advance_time(1000);
    assert_string_equal(get_status_field("waiting_for"), "[\"worker 1\"]");
    assert_string_equal(get_notices(), "");

    set_progress(2, "allreduce", 5, 30000);
    advance_time(5000);
    assert_string_equal(get_notices(),
                        "allreduce has waited 30 s for member 1 (worker 1, pid 101 on a)\n");
    for (int i = 0; i < 3; i++) {
        set_progress(i, "", 5, 0);
    }
    advance_time(1000);
    assert_string_equal(get_status_field("waiting_for"), "[]");
}

TEST(status_names_the_end_of_a_wait_chain)
{
    run_three_members();
    set_progress(0, "allreduce", 5, 2000);
    set_progress(1, "receive", 4, 2000);
    heartbeats[1].progress.is_p2p = true;
    heartbeats[1].progress.members = (uint32_t[]){2};
    heartbeats[1].progress.n_members = 1;
    advance_time(1000);
    assert_string_equal(get_status_field("waiting_for"), "[\"worker 2\"]");
}

TEST(status_names_a_consistently_slow_member)
{
    run_three_members();
    for (int step = 0; step < 6; step++) {
        for (int i = 0; i < 3; i++) {
            heartbeats[i].heartbeat.calls += 10;
            heartbeats[i].heartbeat.bytes += 1000;
            heartbeats[i].heartbeat.waited_ms += i == 2 ? 10 : 300;
        }
        advance_time(500);
    }
    assert_string_equal(get_status_field("waiting_for"), "[\"worker 2\"]");
    assert_string_equal(get_status_field("calls_per_s"), "20.0");
    assert_string_equal(get_status_field("bytes_per_s"), "6000.0");
    members[0]->heartbeats_paused = true;
    advance_time(2000);
    assert_string_equal(get_status_field("calls_per_s"), "0.0");
    for (uint32_t i = 0; i < 3; i++) {
        send_leave(members[i], 0, 4, SHOAL_OK);
        exit_task("worker", i, 0);
    }
    assert_string_equal(get_status_field("slowest"), "[\"worker 2\"]");
}

TEST(call_rate_is_steady_over_long_steps_and_zero_after_stall)
{
    run_three_members();
    for (int step = 0; step < 3; step++) {
        for (int i = 0; i < 3; i++) {
            heartbeats[i].heartbeat.calls++;
        }
        advance_time(4000);
    }
    assert_string_equal(get_status_field("calls_per_s"), "0.25");
    advance_time(6000);
    assert_string_equal(get_status_field("calls_per_s"), "0.0");
}

TEST(status_names_a_task_that_never_joins)
{
    shoal_job_spec spec = make_fixed_spec(2, 0);
    run_job(&spec, nullptr);
    fake_peer *member = join_worker(0);
    advance_time(30000);
    assert_contains(get_notices(), "open has waited 30 s for worker 1 (pid 101 on 10.0.0.1)");
    assert_string_equal(get_status_field("waiting_for"), "[\"worker 1\"]");
    advance_time(SHOAL_TIMEOUT_MS);
    assert_int_equal(member->status.code, SHOAL_DEADLINE_EXCEEDED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(heartbeat_timeout_evicts_kills_and_restarts_member),
        JOB_TEST(driver_suspension_does_not_count_toward_timeouts),
        JOB_TEST(straggler_appears_in_status_and_causes_one_warning),
        JOB_TEST(status_names_the_end_of_a_wait_chain),
        JOB_TEST(status_names_a_consistently_slow_member),
        JOB_TEST(call_rate_is_steady_over_long_steps_and_zero_after_stall),
        JOB_TEST(status_names_a_task_that_never_joins),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
