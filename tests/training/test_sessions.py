"""TF1 Sessions under `shoal run`, with TensorFlow's server as the master and a native ps."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from task_servers import QUIET_TENSORFLOW, START_TIMEOUT_SECONDS


@pytest.fixture(scope="module")
def results(bin_dir, tmp_path_factory):
    """Times out if a Session waits for the chief, which has no server."""
    directory = tmp_path_factory.mktemp("sessions")
    roles = ["--role", "chief=1", "--serve", "worker=1", "--serve", "ps=1"]
    program = [sys.executable, Path(__file__).with_name("session_checks.py")]
    start_seconds = time.time()
    subprocess.run(
        [bin_dir / "shoal", "run", *roles, "--", *program],
        cwd=directory,
        env=os.environ | QUIET_TENSORFLOW | {"PYTHONPATH": str(Path(__file__).parents[1])},
        check=True,
        timeout=START_TIMEOUT_SECONDS,
    )
    return json.loads((directory / "results.json").read_text()) | {"start_seconds": start_seconds}


def test_only_a_session_that_requests_the_chief_waits_for_it(results):
    served = ["ps", "worker"]
    assert results["devices"] == [served, ["chief", *served], ["chief", *served]]


def test_reset_destroys_the_tables_of_a_container(results):
    assert results["reset"] == [[1, 1], [1, 2], [2, 1]]


def test_sessions_share_only_named_tables_and_only_unless_isolated(results):
    assert results["sharing"] == {"private": [1, 1], "by node name": [1, 2], "isolated": [1, 1, 2]}


def test_seeded_node_has_one_sequence_for_each_session(results):
    expected, *actual = results["samples"]
    assert actual == [expected, expected]
    assert expected[:3] != expected[3:]


def test_timeline_includes_the_nodes_of_the_ps(results):
    trace = results["trace"]
    assert trace["ops"].items() >= {"difference": "Sub", "product": "Mul"}.items()
    assert trace["output_bytes"] == [8]
    assert results["start_seconds"] <= trace["start_seconds"] <= time.time()
