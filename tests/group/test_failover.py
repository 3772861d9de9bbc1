"""Recoveries that span a change of driver."""

import signal

import pytest
from group.kills import check_survivors
from group.scripted_job import (
    assert_fails,
    build_call,
    build_command,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)


@pytest.fixture
def job(start_job):
    """An elastic job of four members, whose agent is not in the launcher."""
    job = start_job("1:4", "--listen=127.0.0.1", "--here=4", "--restarts=0")
    yield job
    job.run_command("stop")


def resume_job(job):
    job.launcher = job.spawn([job.bin_dir / "shoal", "resume", job.directory])


def kill_driver(job):
    job.launcher.send_signal(signal.SIGKILL)
    job.launcher.wait()


def test_subgroups_are_created_without_a_driver_and_recover_with_the_next(job):
    members = job.open()
    run_first_sync(members)
    kill_driver(job)
    *survivors, victim = members
    for group_index, ranks in [(1, [1, 2, 3]), (2, [0, 1])]:
        subgroup = [members[rank] for rank in ranks]
        run_and_assert_ok(subgroup, build_command("subgroup", group=group_index, ranks=ranks))
        run_and_assert_ok(subgroup, build_call("allreduce", 100_000, group=group_index))
    victim.kill()
    send_all(survivors[1:], build_call("allreduce", 100_000, group=1, in_place=True))
    resume_job(job)
    assert [member.read_reply().code for member in survivors[1:]] == ["ABORTED"] * 2

    kill_driver(job)
    assert_fails(survivors[1:], build_call("barrier", group=1), "ABORTED")
    run_and_assert_ok(survivors[:2], build_call("allreduce", 5, group=2))
    resume_job(job)
    check_survivors(members, survivors, build_call("allreduce", 100_000, in_place=True))
