"""Signal forwarding, grace periods and cleanup of descendant processes."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest
from launch.jobs import IDLE_SCRIPT, User
from polling import wait_until

# A child, a grandchild in a session of its own, and a daemon that keeps changing its pid.
PROCESS_TREE_SCRIPT = """
    sleep 1000 &
    setsid sh -c 'trap "" TERM HUP; sleep 1000 & touch escaped$RANK; wait' &
    echo 'sleep 0.01; sh respawn &' > respawn; setsid sh respawn &
    until [ -e escaped$RANK ]; do sleep 0.01; done
"""

# On a signal, queries a child that has the default handlers, as a data loader's worker has.
SAVING_PROGRAM = """
import os, signal, subprocess, sys
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

def save(number, frame):
    child.stdin.write(b"batch\\n")
    os.write(1, b"saved " + child.stdout.readline())
    sys.exit(0)

signal.signal(signal.Signals[f"SIG{sys.argv[1]}"], save)
os.write(1, b"up\\n")
child.wait()
"""


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_process_survives_launcher_kill(shoal: User, kill: Callable[[int, int], None]) -> None:
    job = shoal.start_script("-n 2", PROCESS_TREE_SCRIPT + IDLE_SCRIPT)
    job.wait_for_output("up$", 2)
    kill(job.popen.pid, signal.SIGKILL)
    shoal.wait_for_no_processes()
    status = shoal.get_status()
    assert {status["state"], *(task["state"] for task in status["tasks"])} == {"lost"}


def test_no_process_survives_kill_by_command_line_match(shoal: User) -> None:
    job = shoal.start_script("-n 2 --name marked", PROCESS_TREE_SCRIPT + IDLE_SCRIPT)
    job.wait_for_output("up$", 2)
    for pid in sorted(shoal.list_processes(), reverse=True):
        with contextlib.suppress(OSError):
            if b"marked" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)
    shoal.wait_for_no_processes()


@pytest.mark.parametrize("status", [0, 3])
def test_no_process_survives_job_end(shoal: User, status: int) -> None:
    shoal.start_script("", PROCESS_TREE_SCRIPT + f"exit {status}").assert_exit(status)
    assert not shoal.list_processes()


def test_no_process_survives_supervisor_kill(shoal: User) -> None:
    shoal.start_script("", PROCESS_TREE_SCRIPT + "kill -KILL $PPID; sleep 1000").assert_exit(137)
    assert not shoal.list_processes()


def test_orphans_of_failed_attempt_are_killed(shoal: User) -> None:
    script = """
        [ $SHOAL_ATTEMPT = 0 ] && { setsid sleep 1000 & echo $! > orphan; exit 1; }
        while kill -0 $(cat orphan); do sleep 0.01; done"""
    shoal.start_script("--restarts 1", script).assert_exit(0)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_stop_signal_is_forwarded_to_tasks(shoal: User, name: str) -> None:
    job = shoal.start_script(
        "-n 2", f"trap 'echo got it; exit' {name}; (echo up; exec sleep 1000) & wait"
    )
    job.wait_for_output("up$", 2)
    job.send_signal(number := signal.Signals[f"SIG{name}"])
    assert len(job.assert_exit(128 + number).wait_for_output("got it")) == 2
    assert shoal.get_status()["state"] == "stopped"


def test_grace_period_covers_child_of_wrapper_script(shoal: User) -> None:
    (shoal.home / "inner").write_text(
        "trap 'sleep 0.6; echo saved; exit' TERM; (echo up; exec sleep 1000) & wait"
    )
    job = shoal.start_script("--grace 5m", "sh inner; echo wrapper went on")
    job.wait_for_output("up$")
    job.send_signal(signal.SIGTERM)
    assert job.assert_exit(143).lines == ["[worker 0] saved", "[worker 0] up"]


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        *((name, "exec {}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1")),
        *((name, "{}; true") for name in ("TERM", "INT", "USR1")),
        ("TERM", "sh -c '{}; true'; true"),
        ("TERM", "{} & wait"),
        ("TERM", "{} | tee log"),
        ("TERM", "{} | grep --line-buffered . | cat"),
        ("TERM", "exec > >(cat); {}; true"),
        ("INT", "echo 'all: ; @${}' > Makefile; exec make"),
        ("TERM", "trap 'echo trapped' TERM; {}; true"),
        ("TERM", "trap 'echo trapped' EXIT; {}; true"),
        ("TERM", "trap 'kill $!; wait' TERM; {} & wait"),
        ("TERM", "exec $PYTHON -c 'import subprocess, sys; subprocess.run(sys.argv[1:])' {}"),
        ("INT", "exec $PYTHON -c 'import os; os.system(\"{}\")'"),
    ],
)
def test_signal_reaches_the_program_and_spares_its_children(
    shoal: User, name: str, wrapper: str
) -> None:
    (shoal.home / "save.py").write_text(SAVING_PROGRAM)
    script = wrapper.format(f"$PYTHON save.py {name}")
    job = shoal.start("run", "--grace=1h", "bash", "-c", script, env={"PYTHON": sys.executable})
    job.wait_for_output("up$")
    job.send_signal(number := signal.Signals[f"SIG{name}"])
    assert "[worker 0] saved batch" in job.assert_exit(0 if name == "USR1" else 128 + number).lines


@pytest.mark.parametrize("name", ["TERM", "INT"])
def test_spared_child_gets_sigterm_after_the_task_has_exited(shoal: User, name: str) -> None:
    (shoal.home / "child").write_text("trap 'cat saved; exit' TERM; echo up; sleep 1000 & wait")
    job = shoal.start_script(
        "--grace 1h", f"trap 'echo done > saved; exit' {name}; sh child & wait"
    )
    job.wait_for_output("up$")
    job.send_signal(number := signal.Signals[f"SIG{name}"])
    assert job.assert_exit(128 + number).lines == ["[worker 0] done", "[worker 0] up"]


def test_task_that_ignores_sigterm_is_killed_after_grace_period(shoal: User) -> None:
    job = shoal.start_script("--grace 300ms", f"trap '' TERM; {IDLE_SCRIPT}")
    job.wait_for_output("up$")
    start = time.monotonic()
    job.send_signal(signal.SIGTERM)
    job.assert_exit(143)
    assert time.monotonic() - start > 0.29
    assert not shoal.list_processes()


def test_second_signal_skips_grace_period(shoal: User) -> None:
    job = shoal.start_script("--grace 1h", f"trap '' TERM; {IDLE_SCRIPT}")
    job.wait_for_output("up$")
    wait_until(
        lambda: job.send_signal(signal.SIGTERM) or job.popen.poll() is not None,
        "the launcher to exit",
    )
    assert shoal.get_status()["state"] == "stopped"


def test_suspended_task_is_resumed_to_handle_sigterm(shoal: User) -> None:
    job = shoal.start_script(
        "--grace 1h", "trap 'exit' TERM; echo up; kill -STOP $$; sleep 1000 & wait"
    )
    job.wait_for_output("up$")
    job.send_signal(signal.SIGTERM)
    job.assert_exit(143)


def test_user_signals_are_forwarded_without_stopping_the_job(shoal: User) -> None:
    script = (
        "trap 'echo one' USR1; trap 'exit 0' USR2; echo up; while :; do sleep 1000 & wait; done"
    )
    job = shoal.start_script("-n 2", script)
    job.wait_for_output("up$", 2)
    job.send_signal(signal.SIGUSR1)
    job.wait_for_output("one$", 2)
    job.send_signal(signal.SIGUSR2)
    job.assert_exit(0)


def test_nohup_is_respected(shoal: User) -> None:
    script = "echo up; until [ -e end ]; do sleep 0.01; done"
    job = shoal.spawn("nohup", "shoal", "run", "sh", "-c", script)
    job.wait_for_output("up$")
    job.send_signal(signal.SIGHUP)
    assert shoal.get_status()["state"] == "running"
    (shoal.home / "end").touch()
    job.assert_exit(0)
