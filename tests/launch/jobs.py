"""Runs the `shoal` command in an isolated environment, and finds the processes that it starts."""

import contextlib
import json
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from polling import TIMEOUT_SECONDS, wait_until

Argument = str | bytes | Path

# A task that prints "up" and then sleeps until it is stopped.
IDLE_SCRIPT = "echo up; exec sleep 1000"


class Process:
    """A background command whose stdout and stderr are redirected to files."""

    def __init__(self, command: Sequence[Argument], output_stem: Path, **popen: Any) -> None:
        self._out, self._err = output_stem.with_suffix(".out"), output_stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.popen = subprocess.Popen(command, start_new_session=True, **streams | popen)

    @property
    def out(self) -> str:
        return self._out.read_text(errors="surrogateescape")

    @property
    def err(self) -> str:
        return self._err.read_text(errors="surrogateescape")

    @property
    def lines(self) -> list[str]:
        """The lines of stdout, sorted."""
        return sorted(self.out.splitlines())

    def send_signal(self, signal_number: int) -> None:
        self.popen.send_signal(signal_number)

    def wait_for_output(self, pattern: str, count: int = 1) -> list[Any]:
        """Waits for `count` matches of `pattern` in stdout and stderr, and returns all matches."""

        def find_matches() -> list[Any]:
            has_exited = self.popen.poll() is not None
            matches = re.findall(pattern, self.out + self.err, re.MULTILINE)
            assert len(matches) >= count or not has_exited, self.out + self.err
            return matches if len(matches) >= count else []

        return wait_until(find_matches, pattern)

    def assert_exit(self, status: int = 0) -> Self:
        """Waits for the command to exit, and asserts that its exit status is `status`."""
        assert self.popen.wait(TIMEOUT_SECONDS) == status, self.err
        return self


class User:
    """Runs commands with a working directory and a job state directory of its own."""

    def __init__(self, bin_dir: Path, home: Path) -> None:
        self.bin_dir, self.home = bin_dir, home
        self.env = os.environ | {
            "XDG_STATE_HOME": str(home / "state"),
            "PATH": f"{bin_dir}:{os.environ['PATH']}",
        }
        self.command = ["shoal"]
        self._started: list[Process] = []

    def spawn(self, *command: Argument, env: dict[str, str] | None = None, **popen: Any) -> Process:
        """Starts any command in the background."""
        output_stem = self.home / f"process-{len(self._started)}"
        popen = {"cwd": self.home, "env": self.env | (env or {})} | popen
        self._started.append(Process(command, output_stem, **popen))
        return self._started[-1]

    def start(self, *arguments: Argument, **options: Any) -> Process:
        """Starts `shoal` in the background."""
        return self.spawn(*self.command, *arguments, **options)

    def __call__(self, *arguments: Argument, status: int = 0, **options: Any) -> Process:
        """Runs `shoal`, and asserts that it exits with `status`."""
        return self.start(*arguments, **options).assert_exit(status)

    def start_script(self, run_options: str, script: str, **options: Any) -> Process:
        """Starts a job whose program is the shell script `script`."""
        return self.start("run", *run_options.split(), "--", "sh", "-c", script, **options)

    def get_status(self, *job: Argument) -> dict[str, Any]:
        return json.loads(self("status", "--json", *job).out)

    def get_directory(self, *job: Argument) -> Path:
        return Path(self.get_status(*job)["directory"])

    def list_processes(self) -> list[int]:
        """Returns the pids of this user's commands and of all their descendants."""
        marker = f"XDG_STATE_HOME={self.env['XDG_STATE_HOME']}\0".encode()
        pids = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if marker in Path(f"/proc/{pid}/environ").read_bytes():
                    pids.append(int(pid))
        return pids

    def wait_for_no_processes(self) -> None:
        wait_until(lambda: not self.list_processes(), "all processes to exit")

    def close(self) -> None:
        for pid in self.list_processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.popen.wait()
            assert "Sanitizer" not in process.err, process.err
            assert "runtime error:" not in process.err, process.err


def assert_counter_totals(job: Process, member_count: int) -> None:
    """Asserts that `member_count` launch_counter tasks print the same, correct total."""
    results = job.wait_for_output(r"steps (\d+) total (\d+)", member_count)
    assert len(results) == member_count
    assert len(set(results)) == 1
    step_count, total = map(int, results[0])
    assert total == step_count * 5050


def wait_for_spare(shoal: User) -> dict[str, Any]:
    """Waits until the latest job's only spare is waiting in `open`, and returns its status."""

    def find_spare() -> dict[str, Any]:
        status = shoal.get_status()
        if not any(role.get("spares_ready") for role in status["roles"]):
            return {}
        return next(
            task for task in status["tasks"] if task.get("spare") and task["state"] == "running"
        )

    return wait_until(find_spare, "a spare to be ready")
