/* Recovery rounds: the Decision for each combination of Reports. */
#include "driver/job_fixture.h"

#define RESULT(text) .result = {sizeof(text) - 1, (uint8_t *)(text)}
#define SUBGROUP(...)                                                               \
    .group = 77, .n_members = sizeof((uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t), \
    .members = (uint32_t[])                                                         \
    {                                                                               \
        __VA_ARGS__                                                                 \
    }

static fake_peer *members[4];

static void run_members(bool elastic, uint32_t count)
{
    shoal_job_spec spec = elastic ? make_elastic_spec(1, count, 0) : make_fixed_spec(count, 0);
    run_job(&spec, members);
}

TEST(departure_is_broadcast_once_without_freeze)
{
    run_members(true, 2);
    disconnect_peer(members[1]);
    const Shoal__ToMember *message = pop_message(members[0], SHOAL__TO_MEMBER__MESSAGE_DEPARTURE);
    assert_non_null(message);
    assert_int_equal(message->departure->member, 1);
    exit_task("worker", 1, -SIGKILL);
    assert_false(was_sent(members[0], DEPARTURE));
    assert_false(was_sent(members[0], FREEZE));
}

TEST(result_is_sent_only_to_lagging_members)
{
    run_members(true, 3);
    disconnect_peer(members[2]);
    send_report(members[0], REPORT(BLOCKED, .entered = 5, .finished = 4, RESULT("four")));
    assert_true(was_sent(members[1], FREEZE));
    assert_false(was_sent(members[0], DECISION));
    send_report(members[1], REPORT(FREEZE_REPLY, .entered = 6, .finished = 5, RESULT("five")));

    const Shoal__Decision *decision = pop_decision(members[0]);
    assert_int_equal(decision->epoch, 1);
    assert_int_equal(decision->finished, 5);
    assert_int_equal(decision->lost[0], 2);
    assert_memory_equal(decision->result.data, "five", 4);
    assert_int_equal(pop_decision(members[1])->result.len, 0);

    send_report(members[0], REPORT(BLOCKED, .entered = 6, .finished = 5));
    assert_false(was_sent(members[1], FREEZE));
}

TEST(call_commits_only_if_all_survivors_have_its_result)
{
    run_members(true, 4);
    disconnect_peer(members[3]);
    send_report(members[0], REPORT(BLOCKED, .entered = 5, .finished = 4, .has_result = true));
    send_report(members[1], REPORT(FREEZE_REPLY, .entered = 5, .finished = 4, .has_result = true));
    send_report(members[2], REPORT(FREEZE_REPLY, .entered = 5, .finished = 4));
    assert_int_equal(pop_decision(members[0])->finished, 4);

    send_report(members[2], REPORT(BLOCKED, .epoch = 1, .entered = 5, .finished = 4));
    send_report(members[1],
                REPORT(FREEZE_REPLY, .epoch = 1, .entered = 5, .finished = 4, .has_result = true));
    disconnect_peer(members[2]);
    send_report(members[0],
                REPORT(FREEZE_REPLY, .epoch = 1, .entered = 5, .finished = 4, .has_result = true));
    assert_int_equal(pop_decision(members[0])->finished, 5);
}

TEST(member_with_most_failed_links_is_evicted)
{
    run_members(true, 3);
    send_report(members[1], REPORT(LINK_FAILED, .entered = 1, .suspect = 0));
    send_report(members[2], REPORT(LINK_FAILED, .entered = 1, .suspect = 0));
    send_report(members[0], REPORT(FREEZE_REPLY, .entered = 1));
    assert_int_equal(members[0]->status.code, SHOAL_UNAVAILABLE);
    assert_int_equal(get_launch("worker", 0)->signal, SIGKILL);
    assert_true(pop_message(members[1], SHOAL__TO_MEMBER__MESSAGE_DEPARTURE)->departure->evicted);
    assert_int_equal(pop_decision(members[1])->n_lost, 1);
}

TEST(link_failure_with_a_departure_causes_no_eviction)
{
    run_members(true, 3);
    send_report(members[0], REPORT(LINK_FAILED, .entered = 1, .suspect = 1));
    send_report(members[1], REPORT(LINK_FAILED, .entered = 1, .suspect = 2));
    disconnect_peer(members[2]);
    assert_int_equal(pop_decision(members[1])->n_lost, 1);
}

TEST(timeout_fails_the_group_and_names_the_straggler)
{
    run_members(true, 3);
    send_report(members[0], REPORT(TIMED_OUT, .entered = 5, .finished = 4, .waited_ms = 600000));
    send_report(members[1], REPORT(FREEZE_REPLY, .entered = 5, .finished = 4));
    send_report(members[2], REPORT(FREEZE_REPLY, .entered = 4, .finished = 4));
    const Shoal__Decision *decision = pop_decision(members[2]);
    assert_int_equal(decision->code, SHOAL_DEADLINE_EXCEEDED);
    assert_string_equal(
        decision->message,
        "allreduce timed out after 600 s: it waited for member 2 (worker 2, pid 102 on a)");
    exit_task("worker", 0, -SIGABRT);
    advance_time(1500);
    assert_int_equal(get_launch("worker", 2)->signal, SIGTERM);
}

TEST(suspended_member_does_not_delay_a_timeout)
{
    run_members(false, 2);
    members[1]->heartbeats_paused = true;
    send_report(members[0], REPORT(TIMED_OUT, .entered = 5, .finished = 4));
    advance_time(3000);
    const Shoal__Decision *decision = pop_decision(members[0]);
    assert_int_equal(decision->code, SHOAL_DEADLINE_EXCEEDED);
    assert_contains(decision->message, "worker 1");
}

TEST(timed_out_call_can_still_commit)
{
    run_members(false, 2);
    send_report(members[0], REPORT(TIMED_OUT, .entered = 5, .finished = 4));
    send_report(members[1], REPORT(FREEZE_REPLY, .entered = 5, .finished = 5));
    assert_int_equal(pop_decision(members[0])->code, SHOAL_OK);

    send_report(members[0], REPORT(TIMED_OUT, .epoch = 1, .entered = 6, .finished = 5));
    send_report(members[1], REPORT(FREEZE_REPLY, .epoch = 1, .entered = 7, .finished = 6));
    assert_int_equal(pop_decision(members[0])->code, SHOAL_DEADLINE_EXCEEDED);
}

TEST(sync_sends_no_freeze_until_it_times_out)
{
    run_members(true, 2);
    send_report(members[0], REPORT(AT_SYNC, .entered = 4, .finished = 4));
    advance_time(SHOAL_TIMEOUT_MS - 1000);
    assert_false(was_sent(members[1], FREEZE));
    assert_contains(get_notices(), "sync has waited 30 s for member 1");
    advance_time(1500);
    assert_true(was_sent(members[1], FREEZE));
    send_report(members[1], REPORT(FREEZE_REPLY, .entered = 4, .finished = 4));
    assert_contains(pop_decision(members[0])->message, "it waited for member 1");
}

TEST(sync_round_with_a_blocked_member_admits_no_members)
{
    run_members(true, 3);
    send_report(members[0], REPORT(AT_SYNC, .entered = 4, .finished = 4));
    disconnect_peer(members[2]);
    send_report(members[1], REPORT(BLOCKED, .entered = 4, .finished = 3));
    assert_false(pop_decision(members[0])->at_sync);
}

TEST(subgroup_member_loss_aborts_it_without_a_view_change)
{
    run_members(true, 4);
    disconnect_peer(members[1]);
    send_report(members[3], REPORT(BLOCKED, SUBGROUP(3, 1, 0), .entered = 2, .finished = 1));
    assert_false(was_sent(members[2], FREEZE));
    assert_true(was_sent(members[0], FREEZE));
    send_report(members[0],
                REPORT(FREEZE_REPLY, .group = 77, .entered = 2, .finished = 2, RESULT("two")));
    const Shoal__Decision *decision = pop_decision(members[3]);
    assert_int_equal(decision->group, 77);
    assert_int_equal(decision->code, SHOAL_ABORTED);
    assert_int_equal(decision->finished, 2);
    assert_contains(decision->message, "worker 1");
    assert_string_equal(get_status_field("epoch"), "0");
}

TEST(closing_a_subgroup_counts_as_departure_from_it)
{
    run_members(false, 2);
    send_report(members[0], REPORT(CLOSED, SUBGROUP(0, 1), .entered = 1));
    send_report(members[1], REPORT(FREEZE_REPLY, .group = 77, .entered = 1));
    assert_false(was_sent(members[0], DECISION));
    assert_contains(pop_decision(members[1])->message, "has closed the subgroup");
}

TEST(sync_timeout_does_not_blame_the_peer_of_member_0)
{
    run_members(true, 3);
    Shoal__Progress receive = SHOAL__PROGRESS__INIT;
    receive.is_p2p = true;
    receive.members = (uint32_t[]){1};
    receive.n_members = 1;
    Shoal__Heartbeat heartbeat = SHOAL__HEARTBEAT__INIT;
    heartbeat.groups = (Shoal__Progress *[]){&receive};
    heartbeat.n_groups = 1;
    members[0]->heartbeat = &heartbeat;
    send_report(members[0], REPORT(AT_SYNC, .entered = 4, .finished = 4));
    send_report(members[1], REPORT(AT_SYNC, .entered = 4, .finished = 4));
    advance_time(SHOAL_TIMEOUT_MS + 500);
    disconnect_peer(members[2]);
    const Shoal__Decision *decision = pop_decision(members[0]);
    assert_contains(decision->message, "sync timed out");
    assert_null(strstr(decision->message, "member 1"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(departure_is_broadcast_once_without_freeze),
        JOB_TEST(result_is_sent_only_to_lagging_members),
        JOB_TEST(call_commits_only_if_all_survivors_have_its_result),
        JOB_TEST(member_with_most_failed_links_is_evicted),
        JOB_TEST(link_failure_with_a_departure_causes_no_eviction),
        JOB_TEST(timeout_fails_the_group_and_names_the_straggler),
        JOB_TEST(suspended_member_does_not_delay_a_timeout),
        JOB_TEST(timed_out_call_can_still_commit),
        JOB_TEST(sync_sends_no_freeze_until_it_times_out),
        JOB_TEST(sync_round_with_a_blocked_member_admits_no_members),
        JOB_TEST(subgroup_member_loss_aborts_it_without_a_view_change),
        JOB_TEST(closing_a_subgroup_counts_as_departure_from_it),
        JOB_TEST(sync_timeout_does_not_blame_the_peer_of_member_0),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
