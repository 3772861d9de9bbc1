"""Job directories written by a release open in the current command.

jobs-VERSION holds directories that the release wrote, without their secret and report, and what
its own `status --json` and `logs` printed for them.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

JOBS = sorted(path.parent for path in Path(__file__).parent.glob("jobs-*/*/job.json"))


@pytest.fixture(params=JOBS, ids=lambda job: f"{job.parent.name}/{job.name}")
def job(request):
    return request.param


@pytest.fixture
def run_shoal(bin_dir, job, tmp_path):
    """Runs a subcommand on a copy of the job's directory, and returns its stdout."""
    directory = shutil.copytree(job, tmp_path / job.name)
    (directory / "secret").write_text("0" * 64 + "\n")
    return lambda *arguments: subprocess.check_output(
        [bin_dir / "shoal", *arguments, directory], text=True
    )


def test_status_json_keeps_every_field(run_shoal, job):
    expected = json.loads(job.with_suffix(".expected-status.json").read_text())
    actual = json.loads(run_shoal("status", "--json"))
    expected.pop("directory", None)
    assert {key: actual.get(key) for key in expected} == expected


def test_status_shows_the_state_and_the_tasks(run_shoal, job):
    expected = json.loads((job / "status.json").read_text())
    output = run_shoal("status")
    assert expected["state"] in output
    assert all(f"{task['role']} {task['index']}" in output for task in expected["tasks"])


def test_logs_are_unchanged(run_shoal, job):
    assert run_shoal("logs") == job.with_suffix(".expected-logs.txt").read_text()
