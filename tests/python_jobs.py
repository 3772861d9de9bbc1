"""Runs Python programs against the package that is staged in the build directory."""

import contextlib
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIRECTORY = Path(os.environ.get("SHOAL_BUILD_DIR", ROOT / "build" / "dev")).resolve()
PACKAGE_DIRECTORY = BUILD_DIRECTORY / "python"
TIMEOUT_SECONDS = 240
MEMBER_PYTEST_OPTIONS = ["-qx", "--tb=short", "-p", "no:xdist"]

type Command = list[str | Path]


def use_staged_package() -> None:
    """Makes the staged package importable in this process and its children."""
    if str(PACKAGE_DIRECTORY) not in sys.path:
        sys.path.insert(0, str(PACKAGE_DIRECTORY))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(PACKAGE_DIRECTORY), str(ROOT / "tests")])


def make_python_command(source: str) -> Command:
    return [sys.executable, "-c", textwrap.dedent(source)]


def make_job_prefix(size: int | str, *options: str) -> Command:
    """Returns the `shoal run` arguments that precede a program."""
    return [BUILD_DIRECTORY / "bin" / "shoal", "run", "-n", str(size), *options, "--"]


def make_pytest_command(*paths: Path) -> Command:
    """Returns a command that runs the tests in `paths`, in the same order on every member."""
    return [sys.executable, "-m", "pytest", *MEMBER_PYTEST_OPTIONS, *paths]


@contextlib.contextmanager
def start_process(
    command: Command, env: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Starts `command` with `env` added to the environment, and terminates it after the block."""
    with subprocess.Popen(
        command,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_exit(process: subprocess.Popen[str], status: int = 0) -> str:
    """Asserts that `process` exits with `status`, and returns its stdout and stderr."""
    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    if process.returncode != status:
        pytest.fail(
            f"exit status {process.returncode}, expected {status}:\n{output}", pytrace=False
        )
    return output


def run_command(command: Command, status: int = 0, **options: Any) -> str:
    with start_process(command, **options) as process:
        return wait_for_exit(process, status)


@contextlib.contextmanager
def assert_fails(code_name: str, match: str) -> Iterator[pytest.ExceptionInfo[Any]]:
    """Asserts that the block raises a shoal.Error with this code and a message that matches."""
    import shoal

    with pytest.raises(shoal.Error, match=match) as caught:
        yield caught
    assert caught.value.code == shoal.Code[code_name]
