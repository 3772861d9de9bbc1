"""Membership: the first view, and members that leave, fail and join."""

import pytest
from group.scripted_job import (
    BLOCK_COLLECTIVES,
    MIB,
    ROOTED_COLLECTIVES,
    admit_joiners,
    assert_fails,
    build_call,
    build_command,
    collect_replies,
    exclude,
    get_ids,
    make_async,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)


def test_the_group_is_the_chief_and_the_workers_in_the_order_of_rank(start_job):
    job = start_job(2, "--role=chief=1", "--role=evaluator=1")
    chief, evaluator, *workers = job.accept_tasks(4)
    members = job.open([chief, *workers])
    assert [member.read_environment()["RANK"] for member in members] == ["0", "1", "2"]
    assert evaluator.request(build_command("open")).code != "OK"
    assert run_and_assert_ok(members, build_call("allreduce", 5)).members == [0, 1, 2]
    assert job.finish() == 0


@pytest.mark.parametrize("size, status", [("3", 0), ("2:3", 0), ("2:3", 1)])
def test_first_view_omits_exited_tasks(start_job, size, status):
    job = start_job(size, "--restarts=0")
    first, early, last = job.accept_tasks()
    early.send(build_command("exit", status=status))
    assert run_and_assert_ok(job.open([first, last]), build_call("allreduce", 5)).members == [0, 1]


def test_the_first_view_waits_for_every_task_that_was_started(start_job):
    *ready_members, straggler = start_job("1:3").accept_tasks()
    send_all(ready_members, build_command("open"))
    assert ready_members[0].is_busy(0.3)
    straggler.send(build_command("open"))
    assert collect_replies([*ready_members, straggler])[0].members == [0, 1, 2]


@pytest.mark.parametrize("size", ["4", "2:4"])
@pytest.mark.parametrize("kind, count", [("allreduce", 3), ("allreduce", MIB), ("broadcast", MIB)])
def test_exiting_right_after_the_last_call_affects_no_other_member(
    start_job, layout, size, kind, count
):
    job = start_job(size)
    *exiting, remaining = job.open()
    last = build_call(kind, count, in_place=True)
    send_all(exiting, last, build_command("exit"))
    reply = remaining.request(last)
    assert (reply.code, reply.members) == ("OK", [0, 1, 2, 3])
    assert job.finish() == 0


@pytest.mark.parametrize("exit_method", ["close", "exit"])
def test_a_fixed_job_does_not_continue_without_a_departed_member(start_job, layout, exit_method):
    first, departing, last = start_job(3).open()
    run_and_assert_ok([first, departing, last], build_call("barrier"))
    send_all([first, last], build_call("allreduce", 5))
    departing.send(build_command(exit_method))
    for reply in (first.read_reply(), last.read_reply(), first.request(build_call("barrier"))):
        assert reply.code == "UNAVAILABLE" and "member 1" in reply.message


@pytest.mark.parametrize("exit_method", ["close", "exit"])
def test_an_elastic_job_continues_without_a_departed_member(start_job, layout, exit_method):
    job = start_job("2:3")
    first, departing, last = job.open()
    departing.send(build_call("barrier"), build_command(exit_method))
    outcome = run_and_assert_ok(
        [first, last], build_call("barrier"), build_call("allreduce", 70_000, op="avg")
    )
    assert (outcome.members, outcome.lost) == ([0, 2], [1])
    assert job.finish() == 0


def test_a_fixed_job_that_restarts_assigns_new_ids(start_job):
    job = start_job(2, "--restarts=1")
    job.open()[1].kill()
    assert run_and_assert_ok(job.open(), build_call("allreduce", 5)).members == [2, 3]
    assert job.finish() == 0


def test_peer_failure_ends_the_wait_for_its_connection(start_job, layout):
    *survivors, victim = start_job("1:3", "--restarts=0").open()
    victim.freeze()
    send_all(survivors, build_call("allreduce", 5))
    assert survivors[0].is_busy()
    victim.kill()
    assert collect_replies(survivors)[0].lost == [2]


def test_rank_and_size_change_only_when_an_outcome_is_returned(start_job, layout):
    victim, *survivors = start_job("1:3", "--restarts=0").open()
    victim.kill()
    run_and_assert_ok(survivors, make_async(build_call("allreduce", 5, op="avg")))
    while not survivors[1].request(build_command("test")).done:
        pass
    before = survivors[1].request(build_command("view"))
    assert (before.rank, before.members, before.epoch) == (2, [0, 1, 2], 0)
    assert run_and_assert_ok(survivors, build_command("wait")).lost == [0]
    after = survivors[1].request(build_command("view"))
    assert (after.rank, after.members) == (1, [1, 2]) and after.epoch > 0


@pytest.mark.parametrize("count", [3, 200_000])
def test_lost_root_or_stale_block_layout_aborts_only_that_call(start_job, layout, count):
    kinds = sorted({*ROOTED_COLLECTIVES, *BLOCK_COLLECTIVES})
    members = start_job(f"1:{len(kinds) + 2}", "--restarts=0").open()
    for kind in kinds:
        victim = members.pop(1)
        victim.kill()
        root = 0 if kind in BLOCK_COLLECTIVES else 1
        for reply in assert_fails(
            members, build_call(kind, count, root=root, in_place=True), "ABORTED"
        ):
            assert (reply.lost, reply.members) == ([victim.member], get_ids(members))
        run_and_assert_ok(members, build_call(kind, count, root=root, in_place=True))


def test_a_root_is_the_member_that_had_the_rank_when_the_call_was_issued(start_job, layout):
    victim, *survivors = start_job("1:4", "--restarts=0").open()
    run_and_assert_ok(
        survivors,
        make_async(build_call("barrier"), 0),
        make_async(build_call("broadcast", 99, root=2), 1),
    )
    victim.kill()
    assert run_and_assert_ok(survivors, build_command("wait", request=0)).lost == [0]
    run_and_assert_ok(survivors, build_command("wait", request=1))


def test_roots_from_different_epochs_abort_the_call(start_job, layout):
    victim, early, late = start_job("1:3", "--restarts=0").open()
    broadcast = build_call("broadcast", 99, root=1)
    early.request(make_async(build_call("barrier"), 0), make_async(broadcast, 1))
    victim.kill()
    late.send(build_call("barrier"), broadcast)
    assert (
        early.request(build_command("wait", request=0), build_command("wait", request=1)).code
        == "ABORTED"
    )
    assert late.read_reply().code == "ABORTED"
    run_and_assert_ok([early, late], broadcast)


def test_forked_child_cannot_use_the_group_or_delay_failure_detection(start_job, layout):
    job = start_job("1:3", "--restarts=0", "--heartbeat-timeout=10m")
    *survivors, task = job.accept_tasks()
    parent = job.clone_task(task)  # No supervisor kills the clone's child.
    members = job.open([*survivors, parent])
    run_and_assert_ok(members, build_call("allreduce", 100_000))
    for close in (True, False):
        reply = parent.request(build_command("fork", close=close))
        assert reply.code == "FAILED_PRECONDITION" and "fork" in reply.message
        assert run_and_assert_ok(members, build_call("allreduce", 100_000)).members == [0, 1, 2]
    parent.kill()
    assert run_and_assert_ok(survivors, build_call("allreduce", 5)).lost == [2]


def kill_rank_1(job, members, count=100):
    """Returns the survivors and the replacement, which has not yet opened the group."""
    run_first_sync(members, count)
    members[1].kill()
    survivors = exclude(members, members[1])
    assert run_and_assert_ok(survivors, build_call("barrier")).lost == [1]
    return survivors, job.accept_task()


@pytest.mark.parametrize("count", [0, 100, MIB + 1])
def test_a_replacement_enters_at_sync_with_a_new_id_and_the_state(start_job, layout, count):
    job = start_job("2:3")
    survivors, replacement = kill_rank_1(job, job.open(), count)
    assert (replacement.task, replacement.attempt) == (1, 1)
    members = admit_joiners(survivors, [replacement], count)
    assert run_and_assert_ok(members, build_call("allreduce", 100_000)).members == [0, 2, 3]
    assert job.finish() == 0


def test_several_members_join_after_rank_0_is_lost(start_job, layout):
    job = start_job("1:4")
    *victims, survivor = members = job.open()
    run_first_sync(members)
    for victim in victims:
        victim.kill()
    members = admit_joiners([survivor], job.accept_tasks(3))
    assert run_and_assert_ok(members, build_call("allgather", 1000)).members == [3, 4, 5, 6]


def test_a_joiner_waits_for_sync_past_the_timeout_and_is_cancelled_at_the_end(start_job):
    job = start_job("2:3", "--timeout=2s")
    survivors, replacement = kill_rank_1(job, job.open())
    replacement.send(build_command("open"))
    for _ in range(25):
        assert run_and_assert_ok(survivors, build_call("allreduce", 5)).members == [0, 2]
        assert replacement.is_busy(0.1)
    for survivor in survivors:
        survivor.close_input()
    assert replacement.read_reply().code == "CANCELLED"
    replacement.send(build_command("exit", status=9))
    assert job.finish() == 0


def test_sync_does_not_block_without_joiners(start_job, layout):
    members = start_job("2:3").open()
    run_first_sync(members)
    run_and_assert_ok(members, build_call("barrier"))
    for member in members:
        assert member.request(build_call("sync", 100)).code == "OK"


@pytest.mark.parametrize(
    "invalid_call", [build_call("allreduce", 5), build_call("sync", 101, lacks_state=True)]
)
def test_mismatched_first_call_fails_only_the_joiner(start_job, layout, invalid_call):
    job = start_job("2:3")
    survivors, joiner = kill_rank_1(job, job.open())
    joiner.send(build_command("open"), invalid_call)
    while joiner.is_busy(0.01):
        run_and_assert_ok(survivors, build_call("sync", 100), build_call("allreduce", 5))
    reply = joiner.read_reply()
    assert reply.code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION") and "sync" in reply.message
    assert run_and_assert_ok(survivors, build_call("allreduce", 5)).members == [0, 2]


def test_below_the_minimum_sync_waits_for_a_replacement(start_job, layout):
    job = start_job("3:3")
    survivors, replacement = kill_rank_1(job, job.open())
    sync = build_call("sync", 100)
    send_all(survivors, sync)
    assert survivors[0].is_busy(0.3)
    replacement.send(build_command("open"), sync | {"lacks_state": True})
    assert replacement.read_reply().code == "OK"
    assert collect_replies(survivors)[0].members == [0, 2, 3]


def test_job_below_min_size_fails_without_restarts(start_job):
    job = start_job("2:3", "--restarts=0")
    survivor, *victims = members = job.open()
    run_first_sync(members)
    for victim in victims:
        victim.kill()
    survivor.send(build_call("barrier"), build_call("sync", 100))
    assert job.launcher.wait(60) == 128 + 9
    survivor.wait_for_exit()


def test_a_completed_member_disables_the_minimum_size_and_restarts(start_job):
    job = start_job("3:3")
    completed, victim, survivor = members = job.open()
    run_first_sync(members)
    completed.close_input()
    job.wait_for_state(completed, "completed")
    victim.kill()
    assert run_and_assert_ok(
        [survivor], build_call("barrier"), build_call("sync", 100)
    ).members == [2]
    assert job.finish() == 0


def test_task_that_fails_after_closing_the_group_is_restarted(start_job):
    job = start_job("1:2")
    survivor, departing = members = job.open()
    run_first_sync(members)
    departing.send(build_command("close"), build_command("exit", status=3))
    assert get_ids(admit_joiners([survivor], [job.accept_task()])) == [0, 2]


def test_the_job_fails_when_all_members_with_the_state_are_lost(start_job):
    job = start_job("1:2")
    members = job.open()
    run_first_sync(members)
    for member in members:
        member.kill()
    assert job.launcher.wait(60) != 0
    assert "state" in job.read_output()


def test_a_joiner_does_not_continue_when_its_only_state_source_dies(start_job, layout):
    job = start_job("2:2")
    (source,), joiner = kill_rank_1(job, job.open())
    source.send(build_call("sync", 100))
    assert joiner.request(build_command("open")).code == "OK"
    source.kill()
    joiner.send(build_call("sync", 100, lacks_state=True))
    assert job.launcher.wait(60) != 0
    assert "state" in job.read_output()


def test_a_member_that_is_removed_by_scaling_is_cancelled_at_sync(start_job, layout):
    job = start_job("1:3")
    *survivors, removed_member = members = job.open()
    run_first_sync(members)
    job.run_command("scale", 2)
    while True:
        send_all(members, build_call("barrier"), build_call("sync", 100))
        outcome, last_reply = collect_replies(survivors)[1], removed_member.read_reply()
        if last_reply.code != "OK":
            break
    assert (last_reply.code, outcome.code, outcome.members) == ("CANCELLED", "OK", [0, 1])
    removed_member.send(build_command("exit", status=1))
    job.run_command("scale", 3)
    assert get_ids(admit_joiners(survivors, [job.accept_task()])) == [0, 1, 3]
    assert job.finish() == 0
