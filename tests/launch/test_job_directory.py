"""The job directory when its files cannot be written, and its cleanup."""

import os
import resource
import signal
from pathlib import Path

import pytest
from launch.jobs import IDLE_SCRIPT, User

FILL_DISK_SCRIPT = "while cat /dev/zero >> $DISK/filler; [ $((i += 1)) -lt 3 ]; do :; done 2>&-"
WAIT_SCRIPT = "echo up; until [ -e end ]; do sleep 0.01; done"


@pytest.mark.parametrize(("exit_status", "state"), [(0, "succeeded"), (3, "failed")])
def test_final_status_is_saved_on_a_full_disk(
    shoal: User, disk: Path, exit_status: int, state: str
) -> None:
    script = f"{FILL_DISK_SCRIPT}; exit {exit_status}"
    job = shoal.start_script(f"--dir {disk}/job", script).assert_exit(exit_status)
    assert "No space left on device" in job.err
    status = shoal.get_status()
    assert (status["state"], status["exit_status"]) == (state, exit_status)
    assert [task["exit_status"] for task in status["tasks"]] == [exit_status]


def test_log_resumes_when_the_disk_has_space_again(shoal: User, disk: Path) -> None:
    script = f"{FILL_DISK_SCRIPT}; head -c 1M /dev/zero; rm $DISK/filler; echo resumed"
    shoal.start_script(f"--dir {disk}/job", script).assert_exit(0)
    assert shoal("logs", "--no-prefix").out.endswith("resumed\n")


@pytest.mark.parametrize(("exit_status", "state"), [(0, "succeeded"), (3, "failed")])
def test_final_state_is_saved_when_no_file_can_be_written(
    shoal: User, exit_status: int, state: str
) -> None:
    job = shoal.start_script("--dir job", f"{WAIT_SCRIPT}; exit {exit_status}")
    job.wait_for_output("up$")
    resource.prlimit(job.popen.pid, resource.RLIMIT_FSIZE, (0, 0))
    (shoal.home / "end").touch()
    job.assert_exit(exit_status)
    assert shoal.get_status()["state"] == state
    shoal("prune", "--older-than=0")
    assert not (shoal.home / "job").exists()


@pytest.mark.parametrize("size_limit_bytes", [0, 100])
def test_directory_is_reusable_after_the_job_could_not_be_created(
    shoal: User, size_limit_bytes: int
) -> None:
    command = ["shoal", "run", "--dir=job", "true"]
    shoal.spawn("prlimit", f"--fsize={size_limit_bytes}", *command).assert_exit(1)
    shoal.spawn(*command).assert_exit(0)


def test_job_fails_if_its_log_directory_cannot_be_created(shoal: User) -> None:
    (shoal.home / "job").mkdir()
    (shoal.home / "job/logs").touch()
    shoal("run", "--dir=job", "true", status=1)
    status = shoal.get_status()
    assert status["state"] == "failed"
    assert "cannot create directory" in status["message"]


def test_job_fails_if_the_staging_stamp_cannot_be_created(shoal: User) -> None:
    (shoal.home / "input").touch()
    job = shoal("run", "--dir=job", "--file=input#.staged", "true", status=1)
    assert ".staged: File exists" in job.err
    assert not list(shoal.home.glob("job/work-*"))


def test_prune_removes_temporary_files_of_a_killed_launcher(shoal: User) -> None:
    job = shoal.start_script("--dir job", IDLE_SCRIPT)
    job.wait_for_output("up$")
    job.send_signal(signal.SIGKILL)
    shoal.wait_for_no_processes()
    user_files = ["notes.json.0123abcd", "status.json.0123abcd.bak", "status.json.previous"]
    for name in ["status.json.0123abcd", "report.html.ffffffff", "job.json.0000000a", *user_files]:
        (shoal.home / "job" / name).touch()
    shoal("prune", "--older-than=0")
    assert sorted(os.listdir(shoal.home / "job")) == user_files
