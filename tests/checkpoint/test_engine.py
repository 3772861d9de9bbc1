"""The tensorflow engine, and how libtensorflow is found."""

import ctypes
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hosts.network import Network
from hosts.probe import PORT, probe_server
from polling import wait_until
from task_servers import TaskServer, is_listening, make_cluster

PACKAGE = Path(importlib.util.find_spec("tensorflow").origin).parent
NO_PYTHON = {"PATH": "/nonexistent"}


def get_child_pids(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for thread in threads for child in (thread / "children").read_text().split()}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def get_listening_sockets(pid):
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    return listening & {
        os.path.basename(os.path.realpath(f)) for f in Path(f"/proc/{pid}/fd").iterdir()
    }


def multiply_in_session(tf, address):
    """Only TensorFlow's own server can be a Session's master."""
    with tf.Graph().as_default():
        product = tf.matmul([[2.0]], [[21.0]])
        with tf.compat.v1.Session(f"grpc://{address}") as session:
            return session.run(product).item()


def start_worker(bin_dir, cluster=None, **options):
    return TaskServer(
        "shoal", cluster or make_cluster(worker=1), "worker", bin_dir=bin_dir, **options
    )


def wait_for_engine_name(server):
    def find_startup_line():
        assert server.process.poll() is None, server.read_log()
        return re.search(r"with the (\w+) engine", server.read_log())

    return wait_until(find_startup_line, "the start-up line")[1]


def make_ipv6_cluster():
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as listener:
        return {"worker": [f"[::1]:{listener.getsockname()[1]}"]}


@pytest.mark.parametrize("cluster", [lambda: None, make_ipv6_cluster], ids=["IPv4", "IPv6"])
def test_only_the_parent_process_listens(tf, bin_dir, cluster):
    with start_worker(bin_dir, cluster(), start_new_session=True) as server:
        assert wait_for_engine_name(server) == "tensorflow"
        assert multiply_in_session(tf, server.address) == 42
        [child] = get_child_pids(server.process.pid)
        assert get_listening_sockets(server.process.pid)
        assert not get_listening_sockets(child)

        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait() == 0
        assert not is_alive(child)


@pytest.mark.parametrize("is_ipv6", [False, True])
def test_allowlist_is_enforced_during_startup(bin_dir, is_ipv6):
    with Network(3) as network:
        server_host, allowed_host, denied_host = network.hosts
        address, allowed, denied = (h.address6 if is_ipv6 else h.address for h in network.hosts)
        cluster = {"worker": [f"[{address}]:{PORT}" if is_ipv6 else f"{address}:{PORT}"]}
        flags = ["--engine", "tensorflow", "--allow", allowed]

        def has_started():
            assert probe_server(denied_host, address) != "served"
            assert server.process.poll() is None, server.read_log()
            return "tensorflow engine" in server.read_log()

        with TaskServer(
            "shoal", cluster, "worker", bin_dir=bin_dir, flags=flags, prefix=server_host.command
        ) as server:
            wait_until(has_started, "the start-up line")
            assert probe_server(allowed_host, address) == "served"
            assert probe_server(denied_host, address) == "refused"
            assert f"--allow {denied}" in server.read_log()


def test_child_exits_when_parent_is_killed(bin_dir):
    with start_worker(bin_dir) as server:
        wait_for_engine_name(server)
        [child] = get_child_pids(server.process.pid)
        server.kill()
        wait_until(lambda: not is_alive(child), "the child to exit")


def test_server_fails_when_child_is_killed(bin_dir):
    server = start_worker(bin_dir)
    wait_for_engine_name(server)
    [child] = get_child_pids(server.process.pid)
    os.kill(child, signal.SIGKILL)
    assert server.process.wait() == 1
    assert "killed by signal 9" in server.read_log()


def test_embedded_server_outlives_the_thread_that_started_it(tf, bin_dir):
    shoal = ctypes.CDLL(bin_dir.parent / "libshoal.so")
    cluster = make_cluster(worker=1)
    [address] = cluster["worker"]
    server = ctypes.c_void_p()
    spec = json.dumps(cluster).encode()
    assert shoal.shoal_server_new_from_json(spec, None, -1, None, ctypes.byref(server), None) == 0
    before = get_child_pids(os.getpid())
    for _ in range(2):
        starter = threading.Thread(target=shoal.shoal_server_start, args=(server, None))
        starter.start()
        starter.join()
        assert multiply_in_session(tf, address) == 42
        assert shoal.shoal_server_stop(server, None) == 0
        assert shoal.shoal_server_join(server, None, None) == 0
        assert not is_listening(address)
        assert get_child_pids(os.getpid()) == before
    shoal.shoal_server_free(server)


@pytest.mark.parametrize(
    ("job", "environment", "engine"),
    [
        ("ps", {"SHOAL_LIBTENSORFLOW": str(PACKAGE)}, "native"),
        ("worker", {"SHOAL_LIBTENSORFLOW": str(PACKAGE)}, "tensorflow"),
        ("worker", {"VIRTUAL_ENV": sys.prefix}, "tensorflow"),
        ("worker", {"LD_LIBRARY_PATH": str(PACKAGE)}, "tensorflow"),
        ("worker", {"SHOAL_LIBTENSORFLOW": "/nonexistent"}, "native"),
    ],
)
def test_auto_engine_depends_on_job_and_library_availability(bin_dir, job, environment, engine):
    cluster = make_cluster(**{job: 1})
    with TaskServer("shoal", cluster, job, bin_dir=bin_dir, env=NO_PYTHON | environment) as server:
        assert wait_for_engine_name(server) == engine


@pytest.mark.parametrize(
    ("library", "expected_message"),
    [("/nonexistent", "--libtensorflow"), (__file__, "cannot load libtensorflow")],
)
def test_load_error_names_the_library(bin_dir, library, expected_message):
    spec = json.dumps(make_cluster(worker=1))
    flags = ["--cluster-spec", spec, "--engine", "tensorflow", "--libtensorflow", library]
    result = subprocess.run([bin_dir / "shoal", "serve", *flags], capture_output=True, text=True)
    assert result.returncode != 0
    assert library in result.stderr
    assert expected_message in result.stderr
