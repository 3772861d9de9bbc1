"""`shoal serve` under the limits of a cgroup and of `--memory`.

Creating a cgroup takes privileges, so the server runs in a mount namespace in which /proc names a
directory tree that imitates one. The tests assert on its peak resident memory.
"""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from server.protocol import EAGER, FLOAT, Connection, assert_fails, make_tensor
from task_servers import TaskServer, make_cluster

MIB = 1 << 20
LIMIT_BYTES = 128 * MIB

WRAPPER_SCRIPT = """#!/bin/sh
exec unshare --map-root-user --mount sh -ec '
    mount --bind {directory}/cgroup /proc/$$/cgroup
    mount --bind {directory}/mountinfo /proc/$$/mountinfo
    exec "$@"' sh {shoal} "$@"
"""


@pytest.fixture
def cgroup(tmp_path, bin_dir):
    """The parent of the server's cgroup. `tmp_path` gets a `shoal` that runs in that cgroup."""
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/job/task\n")
    (tmp_path / "mountinfo").write_text(f"2 1 0:2 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    wrapper = tmp_path / "shoal"
    wrapper.write_text(WRAPPER_SCRIPT.format(directory=tmp_path, shoal=bin_dir / "shoal"))
    wrapper.chmod(0o755)
    return tmp_path / "job"


@contextlib.contextmanager
def start_server(bin_dir, **variables):
    cluster = make_cluster(ps=1)
    with TaskServer("shoal", cluster, bin_dir=bin_dir, env=os.environ | variables) as server:
        server.wait_until_ready()
        with Connection(cluster, 0) as connection:
            connection.server = server
            yield connection


def read_file_bytes(server):
    """Returns the size of the server's resident pages that are backed by files."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("RssFile:")[1].split()[0]) * 1024


@pytest.fixture(params=["cgroup", "--memory"])
def limited(request, cgroup, bin_dir):
    """A connection to a server with LIMIT_BYTES, which it must never exceed."""
    if request.param == "cgroup":
        (cgroup / "memory.max").write_text(f"{LIMIT_BYTES}\n")
        context = start_server(cgroup.parent)
    else:
        context = start_server(bin_dir, SHOAL_MEMORY_LIMIT=str(LIMIT_BYTES))
    with context as connection:
        connection.limit_source = request.param
        yield connection
        # The kernel reclaims a cgroup's mapped files, but a scheduler that polls counts them.
        reclaimable_bytes = read_file_bytes(connection.server) if request.param == "cgroup" else 0
        assert connection.server.get_peak_resident_bytes() - reclaimable_bytes <= LIMIT_BYTES


@pytest.mark.parametrize("size_bytes", [8 * MIB, 60_000])
def test_variables_beyond_memory_limit_are_rejected(limited, size_bytes):
    value = np.ones(size_bytes // 4, np.float32)
    handles = []
    with assert_fails("RESOURCE_EXHAUSTED", "no memory"):
        for _ in range(LIMIT_BYTES // size_bytes):
            handles.append(limited.create_variable(value))
    assert len(handles) * size_bytes > LIMIT_BYTES * 2 // 3
    assert np.array_equal(limited.read_variable(handles[0]), value)

    limited.call_eager("CloseContext")
    with Connection(limited.cluster, 0) as second:
        assert np.array_equal(second.read_variable(second.create_variable(value)), value)


def test_error_names_memory_limit(limited):
    with assert_fails("RESOURCE_EXHAUSTED", f"limit of {LIMIT_BYTES} bytes"):
        limited.create_variable(np.ones(LIMIT_BYTES // 4, np.float32))
    with assert_fails("RESOURCE_EXHAUSTED", limited.limit_source):
        limited.run_op("Fill", make_tensor([LIMIT_BYTES], np.int32), make_tensor(1), T=FLOAT)


def test_concurrent_clients_stay_within_memory_limit(limited):
    ones = np.ones(25 * MIB // 4, np.float32)
    handle = limited.create_variable(0 * ones)
    add = limited.make_operation("AssignAddVariableOp", handle, make_tensor(ones), dtype=FLOAT)
    read = limited.make_operation("ReadVariableOp", handle, dtype=FLOAT)

    def start_operation(client, operation):
        queue = [{"operation": operation | {"id": -1}}]
        return client.start_call(EAGER + "Enqueue", context_id=client.context_id, queue=queue)

    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Connection(limited.cluster, 0, limited.context_id))
            for _ in range(8)
        ]
        calls = [
            (start_operation(client, add), start_operation(client, read)) for client in clients
        ]
        codes = [(update.code().name, snapshot.code().name) for update, snapshot in calls]
    assert {code for pair in codes for code in pair} <= {"OK", "RESOURCE_EXHAUSTED"}
    applied_count = sum(update_code == "OK" for update_code, _ in codes)
    assert applied_count > 0
    assert np.array_equal(limited.read_variable(handle), applied_count * ones)


def test_concurrent_writes_wait_for_memory(limited):
    ones = np.ones(25 * MIB // 4, np.float32)
    handle = limited.create_variable(0 * ones)
    add = limited.make_operation("AssignAddVariableOp", handle, make_tensor(ones), dtype=FLOAT)
    fields = {"context_id": limited.context_id, "queue": [{"operation": add | {"id": -1}}]}
    os.kill(limited.server.process.pid, signal.SIGSTOP)  # So that all requests arrive together.
    try:
        calls = [limited.start_call(EAGER + "Enqueue", **fields) for _ in range(8)]
    finally:
        os.kill(limited.server.process.pid, signal.SIGCONT)
    assert [call.code().name for call in calls] == ["OK"] * 8
    assert np.array_equal(limited.read_variable(handle), 8 * ones)


def test_memory_of_other_processes_counts(cgroup):
    value = np.ones(40 * MIB // 4, np.float32)
    (cgroup / "memory.max").write_text(f"{LIMIT_BYTES}\n")
    (cgroup / "memory.current").write_text(f"{100 * MIB}\n")
    with start_server(cgroup.parent) as connection:
        with assert_fails("RESOURCE_EXHAUSTED", "cgroup"):
            connection.create_variable(value)
        (cgroup / "memory.stat").write_text(f"inactive_file {90 * MIB}\n")
        assert np.array_equal(connection.read_variable(connection.create_variable(value)), value)


def test_invalid_task_limit_is_rejected(bin_dir):
    spec = f'{{"ps": ["{make_cluster(ps=1)["ps"][0]}"]}}'
    result = subprocess.run(
        [bin_dir / "shoal", "serve", "--cluster-spec", spec, "--job-name=ps", "--task-index=0"],
        env=os.environ | {"SHOAL_MEMORY_LIMIT": "4G"},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.returncode != 0
    assert "SHOAL_MEMORY_LIMIT=4G is not a positive number of bytes" in result.stderr


def test_cpu_quota_bounds_io_threads(cgroup):
    (cgroup / "cpu.max").write_text("50000 100000\n")
    with start_server(cgroup.parent) as first, contextlib.ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(Connection(first.cluster, 0))
        names = Path(f"/proc/{first.server.process.pid}/task").glob("*/comm")
        assert [name.read_text() for name in names].count("shoal-io\n") == 1


def test_cpu_quota_bounds_libtensorflow_threads(cgroup):
    (cgroup / "cpu.max").write_text("50000 100000\n")
    with start_server(cgroup.parent) as connection:
        connection.run_op("Lgamma", make_tensor(1), T=FLOAT)  # Has no native kernel.
        paths = Path(f"/proc/{connection.server.process.pid}/task").glob("*/comm")
        names = [path.read_text() for path in paths if path.read_text().startswith("tf_")]
        assert names and len(names) == len(set(names))
