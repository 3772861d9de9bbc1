"""Unresponsive, straggling and idle members. Elapsed times are asserted only as lower bounds."""

import signal
import socket
import time

import pytest
from group.scripted_job import (
    admit_joiners,
    build_call,
    build_command,
    collect_replies,
    get_ids,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)
from polling import wait_until


def test_the_status_names_a_straggler(start_job):
    """tests/driver/test_stragglers.c checks the warning after 30 s, on a simulated clock."""
    job = start_job(3)
    *ready_members, straggler = job.open()
    send_all(ready_members, build_call("allreduce", 5, seed=1))
    wait_until(
        lambda: job.read_status().get("waiting_for") == ["worker 2"], "the status names worker 2"
    )
    straggler.send(build_call("allreduce", 5, seed=1))
    assert collect_replies([*ready_members, straggler])[0].code == "OK"
    wait_until(lambda: job.read_status()["waiting_for"] == [], "the status names no straggler")


@pytest.mark.parametrize("size", ["3", "1:3"])
def test_timeout_fails_the_call_on_all_members_and_ends_the_group(start_job, layout, size):
    *ready_members, straggler = members = start_job(size, "--timeout=1s").open()
    start_seconds = time.monotonic()
    send_all(ready_members, build_call("allreduce", 5))
    for reply in (member.read_reply() for member in ready_members):
        assert reply.code == "DEADLINE_EXCEEDED"
        parts = ("member 2", f"pid {straggler.pid}", socket.gethostname(), "allreduce")
        assert all(part in reply.message for part in parts), reply
    assert time.monotonic() - start_seconds >= 1
    for member in members:
        assert member.request(build_call("allreduce", 5)).code == "DEADLINE_EXCEEDED"


def test_a_receive_paired_with_an_allreduce_times_out(start_job, layout):
    first, second = start_job(2).open(timeout_ms=500)
    first.send(build_call("receive", 5, root=1))
    second.send(build_call("allreduce", 5))
    assert (first.read_reply().code, second.read_reply().code) == ("DEADLINE_EXCEEDED",) * 2


def test_a_busy_member_keeps_sending_heartbeats(start_job):
    members = start_job("1:2", "--heartbeat-timeout=2s").open()
    members[0].send(build_call("barrier"))
    assert members[0].is_busy(4)
    members[1].send(build_call("barrier"))
    assert collect_replies(members)[0].members == [0, 1]


def test_an_unresponsive_member_is_evicted_killed_and_replaced(start_job, layout):
    job = start_job("2:3", "--heartbeat-timeout=2s")
    unresponsive, *survivors = members = job.open()
    run_first_sync(members)
    unresponsive.freeze()
    assert run_and_assert_ok(survivors, build_call("allreduce", 100_000, in_place=True)).lost == [0]
    unresponsive.wait_for_exit()
    assert get_ids(admit_joiners(survivors, [job.accept_task()])) == [1, 2, 3]
    assert job.finish() == 0


def test_an_unresponsive_member_fails_a_fixed_job(start_job):
    job = start_job(2, "--heartbeat-timeout=2s")
    job.open()[1].freeze()
    assert job.launcher.wait(60) != 0
    assert "worker 1" in job.read_output()


def test_a_job_that_is_suspended_entirely_continues(start_job):
    job = start_job("1:3", "--heartbeat-timeout=2s")
    members = job.open()
    run_and_assert_ok(members, build_call("barrier"))
    job.launcher.send_signal(signal.SIGSTOP)
    for member in members:
        member.freeze()
    time.sleep(3)
    job.launcher.send_signal(signal.SIGCONT)
    for member in members:
        member.send_signal(signal.SIGCONT)
    assert run_and_assert_ok(members, build_call("allreduce", 5)).members == [0, 1, 2]


def test_a_suspension_does_not_count_toward_the_timeout_of_a_waiting_call(start_job, layout):
    job = start_job(2, "--timeout=2s")
    members = job.open()
    call = build_call("allreduce", 5)
    members[0].send(call)
    wait_until(lambda: is_blocked(members[0]), "member 0 is waiting")
    job.launcher.send_signal(signal.SIGSTOP)
    for member in members:
        member.freeze()
    time.sleep(2.1)
    job.launcher.send_signal(signal.SIGCONT)
    members[0].send_signal(signal.SIGCONT)
    assert members[0].is_busy()
    members[1].send_signal(signal.SIGCONT)
    members[1].send(call)
    assert [member.read_reply().code for member in members] == ["OK", "OK"]
    assert run_and_assert_ok(members, build_call("barrier")).members == [0, 1]


def is_blocked(process):
    """Whether every thread sleeps in the kernel, in each of 20 consecutive samples."""
    threads = list(process.get_proc_path("task").iterdir()) * 20
    return all((thread / "stat").read_text().rpartition(") ")[2][0] == "S" for thread in threads)


def test_waiting_and_idle_members_block_in_the_kernel(start_job, layout):
    """A thread that spins or yields is runnable in every sample, whatever the machine's load."""
    members = start_job(4).open()
    run_and_assert_ok(members, build_call("allreduce", 100_000, queued=True))
    members[0].send(build_call("allreduce", 5))
    members[1].send(build_call("allreduce", 5, queued=True))
    members[2].send(build_call("receive", 5, root=3))
    assert members[3].request(build_command("view")).code == "OK"
    for member in members:
        wait_until(lambda m=member: is_blocked(m), f"all threads of {member} are blocked")
    assert all(member.is_busy(0) for member in members)
