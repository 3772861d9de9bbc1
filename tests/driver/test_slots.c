/* Agents' offers, slot assignment and the loss of slots. */
#include "driver/job_fixture.h"

static void open_job_with_supply(shoal_job_spec spec, shoal_slot_supply slot_supply)
{
    spec.slot_supply = slot_supply;
    open_job(&spec);
}

TEST(tasks_start_together_with_rank_variables_and_cluster)
{
    shoal_job_spec spec = make_fixed_spec(3, 0);
    add_role(&spec, "ps", 1, true);
    add_role(&spec, "chief", 1, false);
    open_job(&spec);
    connect_agent("10.0.0.1", 2, "");
    assert_false(was_launched("chief", 0));
    fake_peer *second = connect_agent("fd00::2", 3, "");

    const Shoal__Start *start = get_launch("worker", 2)->start;
    assert_int_equal(start->rank, 3);
    assert_int_equal(start->world_size, 4);
    assert_int_equal(start->local_rank, 1);
    assert_int_equal(start->local_world_size, 2);
    assert_int_equal(start->group_rank, 1);
    assert_int_equal(start->group_world_size, 2);
    assert_int_equal(start->role_size, 3);
    assert_string_equal(start->master_address, "10.0.0.1");
    assert_int_equal(start->master_port, 1999);
    assert_int_equal(get_launch("ps", 0)->start->world_size, 0);
    assert_string_equal(get_last_cluster(second)->roles[1]->addresses[1], "[fd00::2]:2000");
    assert_contains(get_status_field("cluster"), "\"ps\":[\"[fd00::2]:2002\"]");
}

TEST(role_restricted_slot_accepts_no_other_role)
{
    shoal_job_spec spec = make_fixed_spec(1, 0);
    add_role(&spec, "ps", 1, true);
    open_job_with_supply(spec, SHOAL_SLOTS_MANAGED);
    fake_peer *first = connect_agent("10.0.0.1", 1, "ps");
    fake_peer *surplus = connect_agent("10.0.0.2", 1, "ps");
    assert_false(was_launched("worker", 0));
    connect_agent("10.0.0.3", 1, "worker");
    assert_ptr_equal(get_launch("ps", 0)->agent, first);
    assert_true(surplus->ended);
    assert_int_equal(surplus->status.code, SHOAL_OK);
}

TEST(invalid_offers_are_rejected)
{
    open_job_with_supply(make_fixed_spec(1, 0), SHOAL_SLOTS_DYNAMIC);
    assert_contains(connect_agent("127.0.0.1", 1, "")->status.message, "loopback");
    assert_contains(connect_agent("somewhere", 1, "")->status.message, "numeric");
    assert_contains(connect_agent("10.0.0.1", 1, "ps")->status.message, "no role ps");
    assert_contains(connect_agent("10.0.0.1", 0, "")->status.message, "not 0");
}

TEST(missing_slots_are_reported_and_fail_at_start_timeout)
{
    open_job_with_supply(make_fixed_spec(4, 0), SHOAL_SLOTS_DYNAMIC);
    fake_peer *agent = connect_agent("10.0.0.1", 1, "");
    advance_time(2000);
    assert_contains(get_notices(), "waiting for slots: worker has 1 of 4");
    advance_time(SHOAL_START_TIMEOUT_MS);
    assert_int_equal(get_result()->error.code, SHOAL_DEADLINE_EXCEEDED);
    assert_contains(get_result()->error.message, "worker has 1 of 4");
    assert_true(agent->ended);
}

TEST(elastic_job_starts_at_min_size_and_grows_with_agents)
{
    shoal_job_spec spec = make_elastic_spec(1, 3, 0);
    add_role(&spec, "ps", 1, true);
    open_job_with_supply(spec, SHOAL_SLOTS_DYNAMIC);
    connect_agent("10.0.0.1", 3, "");
    assert_false(was_launched("worker", 0));
    advance_time(SHOAL_GATHER_MS);
    assert_true(was_launched("ps", 0));
    assert_int_equal(get_launch("worker", 1)->start->world_size, 2);
    connect_agent("10.0.0.2", 3, "");
    assert_int_equal(get_launch("worker", 2)->start->world_size, 3);
}

TEST(lost_or_withdrawn_slot_does_not_count_as_restart)
{
    open_job_with_supply(make_elastic_spec(1, 2, 0), SHOAL_SLOTS_DYNAMIC);
    connect_agent("10.0.0.1", 1, "");
    fake_peer *agent = connect_agent("10.0.0.2", 1, "");
    join_worker(0);
    fake_peer *member = join_worker(1);
    agent->heartbeats_paused = true;
    advance_time(SHOAL_HEARTBEAT_TIMEOUT_MS + 1000);
    assert_int_equal(agent->status.code, SHOAL_UNAVAILABLE);
    assert_int_equal(member->status.code, SHOAL_UNAVAILABLE);

    agent = connect_agent("10.0.0.3", 1, "");
    assert_int_equal(get_worker_attempt(1), 1);
    send_withdraw(agent);
    assert_int_equal(get_launch("worker", 1)->signal, SIGTERM);
    exit_task("worker", 1, 0);
    assert_true(agent->ended);
    connect_agent("10.0.0.4", 1, "");
    assert_int_equal(get_worker_attempt(1), 2);
}

static void simulate_host_loss(shoal_slot_supply slot_supply)
{
    open_job_with_supply(make_fixed_spec(2, 0), slot_supply);
    connect_agent("10.0.0.1", 1, "");
    fake_peer *agent = connect_agent("10.0.0.2", 1, "");
    fake_peer *survivor = join_worker(0);
    disconnect_peer(join_worker(1));
    disconnect_peer(survivor);
    exit_task("worker", 0, 1);
    disconnect_peer(agent);
}

TEST(host_loss_fails_a_fixed_job)
{
    simulate_host_loss(SHOAL_SLOTS_DYNAMIC);
    assert_contains(get_result()->first_failure.summary, "on 10.0.0.2) lost its slot");
}

TEST(host_loss_restarts_a_fixed_job_with_managed_slots)
{
    simulate_host_loss(SHOAL_SLOTS_MANAGED);
    connect_agent("10.0.0.3", 1, "");
    assert_int_equal(get_worker_attempt(0), 1);
    assert_int_equal(get_worker_attempt(1), 1);
}

TEST(loss_of_a_server_slot_fails_the_job)
{
    shoal_job_spec spec = make_elastic_spec(1, 1, 3);
    add_role(&spec, "ps", 1, true);
    open_job_with_supply(spec, SHOAL_SLOTS_DYNAMIC);
    connect_agent("10.0.0.1", 2, "worker");
    fake_peer *agent = connect_agent("10.0.0.2", 1, "ps");
    connect_agent("10.0.0.3", 1, "ps");
    disconnect_peer(agent);
    exit_task("worker", 0, -SIGTERM);
    assert_contains(get_result()->error.message, "ps 0");
    assert_int_equal(get_launch("ps", 0)->start->attempt, 0);
}

TEST(offered_ports_must_fit_in_16_bits)
{
    open_job_with_supply(make_fixed_spec(1, 0), SHOAL_SLOTS_DYNAMIC);
    uint32_t cases[][2] = {{67536, 1999}, {2000, 67536}};
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        Shoal__Offer offer = SHOAL__OFFER__INIT;
        offer.address = "10.0.0.1";
        offer.ports = cases[i];
        offer.n_ports = 1;
        offer.master_port = cases[i][1];
        Shoal__Accept accept = SHOAL__ACCEPT__INIT;
        shoal_agent_record *agent;
        shoal_error error;
        assert_int_equal(
            shoal_job_on_agent_offer(job, now_ms, &offer, &accept, nullptr, true, &agent, &error),
            SHOAL_INVALID_ARGUMENT);
        assert_contains(error.message, "not 67536");
    }
}

TEST(task_that_moves_gets_ranks_that_no_running_task_has)
{
    open_job_with_supply(make_elastic_spec(1, 4, 0), SHOAL_SLOTS_DYNAMIC);
    fake_peer *first = connect_agent("10.0.0.1", 2, "");
    connect_agent("10.0.0.2", 3, "");
    disconnect_peer(first);
    const Shoal__Start *start = get_launch("worker", 0)->start;
    assert_int_equal(start->local_rank, 2);
    assert_int_equal(start->local_world_size, 3);
    assert_int_equal(start->group_rank, 1);
    assert_int_equal(start->group_world_size, 2);

    connect_agent("10.0.0.3", 1, "");
    start = get_launch("worker", 1)->start;
    assert_int_equal(start->local_rank, 0);
    assert_int_equal(start->group_rank, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(tasks_start_together_with_rank_variables_and_cluster),
        JOB_TEST(role_restricted_slot_accepts_no_other_role),
        JOB_TEST(invalid_offers_are_rejected),
        JOB_TEST(missing_slots_are_reported_and_fail_at_start_timeout),
        JOB_TEST(elastic_job_starts_at_min_size_and_grows_with_agents),
        JOB_TEST(lost_or_withdrawn_slot_does_not_count_as_restart),
        JOB_TEST(host_loss_fails_a_fixed_job),
        JOB_TEST(host_loss_restarts_a_fixed_job_with_managed_slots),
        JOB_TEST(loss_of_a_server_slot_fails_the_job),
        JOB_TEST(offered_ports_must_fit_in_16_bits),
        JOB_TEST(task_that_moves_gets_ranks_that_no_running_task_has),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
