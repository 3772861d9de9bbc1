"""The result of an elastic job in which a member fails, and what the console shows."""

import os

import pytest
from python_jobs import make_job_prefix, make_python_command, run_command

PRELUDE = """
import array, os, signal, shoal

group = shoal.Group()
gradient = array.array("d", [1, 2, 3])
metric = array.array("d", [1])

def fail():
    if group.member == 0:
        {failure}

def train(failing_step=None):
    for step in range(3):
        group.sync()
        if step == failing_step:
            fail()
        group.allreduce(gradient)
"""
RAISE = 'raise OSError("the disk is full")'
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def run_program(program: str, failure: str, status: int) -> str:
    command = make_python_command(PRELUDE.format(failure=failure) + program)
    return run_command([*make_job_prefix("1:3", "--restarts=0"), *command], status)


@pytest.mark.parametrize(("failure", "status"), [(RAISE, 1), (KILL, 137)], ids=["raise", "kill"])
@pytest.mark.parametrize(
    "program",
    [
        "train(); fail(); group.barrier()",
        "train(); fail(); group.allreduce(gradient)",
        "train(); fail(); group.barrier(); group.allreduce(metric)",
        "train(); fail(); group.allreduce(metric); group.allreduce(metric, op='max')",
        "train(); fail(); group.allreduce(metric); group.allreduce(array.array('q', [1]))",
        "train(); group.sync(); fail(); group.allreduce(metric)",
        "for step in range(3): group.sync(); step == 2 and fail(); group.barrier()",
        "group.barrier(); fail(); group.barrier()",
    ],
)
def test_failure_in_work_that_nobody_repeats_fails_the_job(program, failure, status):
    output = run_program(program, failure, status)
    headline = next(line for line in output.splitlines() if " failed: " in line)
    assert "worker 0" in headline
    assert "no other member repeated its work" in headline


@pytest.mark.parametrize("failure", [RAISE, KILL], ids=["raise", "kill"])
@pytest.mark.parametrize(
    "program",
    [
        "group.barrier(); fail(); group.allreduce(gradient)",
        "train(failing_step=0)",
        "train(failing_step=2)",
        "train(failing_step=2); group.barrier()",
        "train(); fail()\nwhile group.barrier().lost: pass",
    ],
)
def test_failure_in_work_that_survivors_take_over_does_not_fail_the_job(program, failure):
    assert "warning: worker 0 (attempt 0" in run_program(program, failure, 0)


@pytest.mark.parametrize(("failure", "status"), [(RAISE, 1), (KILL, 0)], ids=["raise", "kill"])
def test_without_steps_only_a_kill_before_the_last_allreduce_is_tolerated(failure, status):
    run_program("group.allreduce(gradient); fail(); group.allreduce(gradient)", failure, status)


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("train(); group.barrier(); fail()", 1),
        ("train(); fail(); group.barrier()", 1),
        ("train(failing_step=1)", 0),
    ],
)
def test_abort_is_a_failure_despite_exit_status_0(program, status):
    output = run_program(program, "group.abort(); raise SystemExit", status)
    assert "aborted its group before it exited with status 0" in output


def test_close_with_an_unmatched_receive_is_not_a_failure():
    receive = "request = group.start.receive(metric, 1); group.close()"
    run_program("train(); fail()", receive, 0)


def test_exception_on_all_workers_is_not_reported_as_data_loss():
    output = run_program("train(); 1 / 0", "pass", 1)
    assert "data loss" not in output
    headline = next(line for line in output.splitlines() if " failed: " in line)
    assert "exited with status 1" in headline


def test_cancelled_replacement_prints_no_traceback(tmp_path):
    os.mkfifo(tmp_path / "restarted")
    program = make_python_command("""
        import os, signal, shoal
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            open("restarted", "w").close()
        with shoal.Group() as group:
            group.sync()
            if group.member == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            while group.barrier().lost:
                pass
            open("restarted").close()
    """)
    output = run_command([*make_job_prefix("1:2"), *program], cwd=tmp_path)
    assert "this task is no longer needed" in output
    assert "Traceback" not in output
