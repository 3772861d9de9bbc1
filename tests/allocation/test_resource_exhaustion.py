"""`shoal run`, and its group with a full disk or a low file descriptor limit."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from launch.jobs import TIMEOUT_SECONDS, Process, User, assert_counter_totals

FILL_DISK = "cat /dev/zero >disk/filler 2>/dev/null"
RUN_COMMAND = "shoal run -n 2 --dir disk/job --"


@pytest.fixture
def shoal(bin_dir: Path, tmp_path: Path) -> Iterator[User]:
    user = User(bin_dir, tmp_path)
    (tmp_path / "disk").mkdir()
    (tmp_path / "end").touch()  # launch_counter then runs a single step.
    yield user
    user.close()


def spawn_with_small_disk(shoal: User, script: str) -> Process:
    """Runs `script` in a mount namespace with a 1 MiB tmpfs at ./disk."""
    script = f"mount -t tmpfs -o size=1m none disk && {{ {script}; }}"
    return shoal.spawn("unshare", "--map-root-user", "--mount", "sh", "-c", script)


@pytest.mark.parametrize(
    "environment", ["", "XDG_STATE_HOME=$PWD/disk/state TMPDIR=$PWD/disk"], ids=["job", "all"]
)
def test_full_disk_at_start_fails_the_job(shoal: User, environment: str) -> None:
    job = spawn_with_small_disk(
        shoal, f"{FILL_DISK}; {environment} {RUN_COMMAND} launch_counter end"
    )
    job.assert_exit(1)
    assert "No space left on device" in job.err
    shoal.wait_for_no_processes()


def test_disk_filling_during_the_job_affects_only_its_files(shoal: User) -> None:
    task = "until [ -e disk/job/status.json ]; do sleep 0.01; done; "
    task += f"{FILL_DISK}; seq 20000; exec launch_counter end"
    job = spawn_with_small_disk(
        shoal, f"{RUN_COMMAND} sh -c '{task}' && cp disk/job/status.json ."
    ).assert_exit()
    assert_counter_totals(job, 2)
    assert len(job.wait_for_output(r" \d+$", 40_000)) >= 40_000
    assert 1 <= job.err.count("No space left on device") <= 6, job.err
    json.loads((shoal.home / "status.json").read_text())


def test_group_needs_no_space_in_dev_shm_or_tmpdir(shoal: User) -> None:
    task = "env TMPDIR=/dev/shm launch_counter end"
    job = spawn_with_small_disk(
        shoal, f"{FILL_DISK}; mount --bind disk /dev/shm && shoal run -n 3 -- {task}"
    )
    assert_counter_totals(job.assert_exit(), 3)


def sweep_fd_limits(shoal: User, command_template: str, limits: range) -> None:
    """Checks that each limit gives success or a descriptor error, and that both occur."""
    jobs = {limit: shoal.spawn("sh", "-c", command_template.format(limit)) for limit in limits}
    succeeded = []
    for limit, job in jobs.items():
        status = job.popen.wait(TIMEOUT_SECONDS)
        if status == 0:
            succeeded.append(limit)
        else:
            assert re.search("Too many open files|no descriptors", job.err), (limit, job.err)
            assert status < 128, (limit, job.err)
    assert limits[0] not in succeeded
    assert limits[-1] in succeeded
    shoal.wait_for_no_processes()


def test_launcher_with_low_fd_limit(shoal: User) -> None:
    sweep_fd_limits(shoal, "ulimit -n {}; exec shoal run -n 2 -- launch_counter end", range(4, 64))


def test_members_with_low_fd_limit(shoal: User) -> None:
    command_template = "exec shoal run -n 3 -- sh -c 'ulimit -n {}; exec launch_counter end'"
    sweep_fd_limits(shoal, command_template, range(4, 32))
