"""Unmodified TensorFlow programs give the same results on Shoal's servers as on TensorFlow's."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from task_servers import QUIET_TENSORFLOW, TaskServer, make_cluster
from training.scenario_names import SCENARIOS

# oneDNN is on by default on most x86 servers, and renames some ops.
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}


def start_training(cluster, directory, *extra_arguments):
    script = Path(__file__).with_name("scenarios.py")
    with (directory / "log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, script, json.dumps(cluster), directory, *extra_arguments],
            env=os.environ | QUIET_TENSORFLOW | ONEDNN,
            stdout=log,
            stderr=log,
        )


@pytest.fixture(scope="module")
def trained(bin_dir, tmp_path_factory):
    """Runs all scenarios on both kinds of server: (stock directory, Shoal directory, logs)."""
    stock_directory, shoal_directory = (
        tmp_path_factory.mktemp("stock"),
        tmp_path_factory.mktemp("shoal"),
    )
    cluster = make_cluster(ps=2, worker=1)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                TaskServer(
                    "shoal",
                    cluster,
                    job,
                    index,
                    bin_dir=bin_dir,
                    cwd=shoal_directory,
                    env=os.environ | ONEDNN,
                )
            )
            for job, index in [("ps", 0), ("ps", 1), ("worker", 0)]
        ]
        clients = [
            start_training(make_cluster(ps=2, worker=1), stock_directory, "stock"),
            start_training(cluster, shoal_directory),
        ]
        for client in clients:
            stack.callback(client.kill)
        for client in clients:
            client.wait()
        return stock_directory, shoal_directory, [server.read_log() for server in servers]


def load_results(directory, scenario):
    path = directory / f"{scenario}.npz"
    assert path.exists(), (directory / "log").read_text()[-4000:]
    return list(np.load(path).values())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_results_match_stock_tensorflow(trained, scenario):
    stock_directory, shoal_directory, _ = trained
    expected = load_results(stock_directory, scenario)
    assert expected
    for actual, expected_array in zip(
        load_results(shoal_directory, scenario), expected, strict=True
    ):
        assert np.isfinite(expected_array).all()
        np.testing.assert_allclose(actual, expected_array, rtol=1e-4, atol=1e-6)


def test_only_linear_algebra_and_tables_need_libtensorflow_on_a_ps(trained):
    *ps_logs, worker_log = trained[2]
    assert "with the tensorflow engine" in worker_log
    assert all("with the native engine" in log for log in ps_logs)
    causes = {line.split()[-1] for log in ps_logs for line in log.splitlines() if "loading" in line}
    assert "Qr" in causes
    assert all(re.fullmatch("Qr|.*HashTable.*|.*MatMul|.*Softmax", op) for op in causes), causes
