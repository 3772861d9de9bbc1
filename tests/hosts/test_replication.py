"""Replicated ps tasks on test hosts, one of which is cut off for good."""

import secrets
import sys

import pytest
from hosts.network import Network
from launch.jobs import User
from polling import wait_until
from python_jobs import PACKAGE_DIRECTORY

ADDRESS = "10.0.0.254:7000"

# Counts until the file "stop" exists. A second client then finds the shards without their tasks.
CLIENT = """
import os, sys, numpy as np, shoal
def open_counters(client):
    return client.variable("counters", np.zeros((1 << 19, 2), np.int64))
with shoal.Client(sys.argv[1:]) as client:
    counters, count = open_counters(client), 0
    ids = np.arange(0, 1 << 19, 1 << 12)
    while not os.path.exists("stop"):
        counters.scatter_add(ids, np.ones((len(ids), 2), np.int64))
        count += 1
        assert (counters.gather(ids) == count).all()
        if count == 1:
            print("counting", flush=True)
with shoal.Client(sys.argv[1:]) as client:
    assert (open_counters(client).gather(ids) == count).all()
"""


@pytest.fixture
def network():
    with Network(2) as hosts:
        yield hosts


@pytest.fixture
def user(bin_dir, tmp_path, network):
    command_runner = User(bin_dir, tmp_path)
    command_runner.env["SHOAL_SECRET"] = secrets.token_hex(32)
    command_runner.env["PYTHONPATH"] = str(PACKAGE_DIRECTORY)
    command_runner.command = [*network.switch.command, "shoal"]
    yield command_runner
    command_runner.close()


def test_a_lost_host_costs_no_update(network, user, tmp_path):
    launch = user.start("up", "--serve=ps=4", "--listen", ADDRESS, "--heartbeat-timeout=3s")
    for host in network.hosts:
        user.spawn(*host.command, "shoal", "agent", ADDRESS, "-n", "2")
    launch.assert_exit()
    addresses = user.get_status()["cluster"]["ps"]
    client = user.spawn(*network.switch.command, sys.executable, "-c", CLIENT, *addresses)
    client.wait_for_output("counting")

    def list_hosts_by_shard():
        shards = user.get_status()["shards"]
        return [sorted(addresses[i].split(":")[0] for i in shard["copies"]) for shard in shards]

    lost, survivor = network.hosts
    assert list_hosts_by_shard() == [[lost.address, survivor.address]] * 4
    network.partition_host(lost)
    wait_until(lambda: list_hosts_by_shard() == [[survivor.address] * 2] * 4, "new copies")
    (tmp_path / "stop").touch()
    client.assert_exit()
    assert user.get_status()["state"] == "running"
