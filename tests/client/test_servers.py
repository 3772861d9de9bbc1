"""Runs the client's C tests against TensorFlow's own server and against `shoal serve`."""

import os
import subprocess

import pytest
from task_servers import TaskServer, make_cluster


@pytest.fixture(scope="module", params=["shoal", "stock"])
def server(request, bin_dir):
    with TaskServer(request.param, make_cluster(ps=2), "ps", 1, bin_dir=bin_dir) as started:
        yield started.wait_until_ready()


@pytest.mark.parametrize(
    "program", ["test_client", "test_client_optimizers", "test_client_recovery"]
)
def test_c_test_program_passes(server, bin_dir, program):
    environment = os.environ | {"SHOAL_TEST_TARGET": server.address}
    subprocess.run([bin_dir / program], env=environment, check=True)
