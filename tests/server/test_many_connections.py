"""`shoal serve` with many connections, stalled or oversized requests, and no free descriptors."""

import contextlib
import os
import resource
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
from polling import wait_until
from server.protocol import EAGER, FLOAT, Connection, assert_fails, make_tensor

MIB = 1 << 20
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS = 1, 4


def make_frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload


def make_call_headers(stream, path):
    """Returns a HEADERS make_frame that takes each header name from HPACK's static table."""
    headers = b"\x83\x86\x01\x01z\x04%c%b\x0f\x10\x10application/grpc" % (len(path), path.encode())
    return make_frame(HEADERS, END_HEADERS, stream, headers)


def make_message_header(size_bytes):
    return struct.pack(">BI", 0, size_bytes)


def make_health_check(stream):
    call = make_call_headers(stream, "/grpc.health.v1.Health/Check")
    return call + make_frame(DATA, END_STREAM, stream, make_message_header(0))


def read_health_response(peer):
    received = b""
    while make_message_header(2) + b"\x08\x01" not in received:
        chunk = peer.recv(4096)
        assert chunk, "the server closed the connection"
        received += chunk


@pytest.fixture
def connect(native):
    """Opens a TCP connection, and sends the HTTP/2 connection preface and `frames`."""

    def open_peer(frames=b""):
        peer = peers.enter_context(socket.create_connection(native.server.address.split(":")))
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + make_frame(SETTINGS, 0, 0) + frames)
        return peer

    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with contextlib.ExitStack() as peers:
        yield open_peer


def get_proc_path(connection, name):
    return Path(f"/proc/{connection.server.process.pid}/{name}")


def count_sockets(connection):
    count = 0
    for descriptor in get_proc_path(connection, "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(descriptor).startswith("socket:")
    return count


def test_1000_connections_use_little_memory_and_leak_no_sockets(native, connect):
    idle_bytes = native.server.get_resident_bytes()
    peers = [connect(make_health_check(1)) for _ in range(1000)]
    for peer in peers:
        read_health_response(peer)
    assert native.server.get_resident_bytes() - idle_bytes < 40 * MIB
    for peer in peers:
        peer.close()
    wait_until(lambda: count_sockets(native) == 2, "only the listener and the first client remain")


def test_descriptor_exhaustion_delays_only_new_connections(native, connect):
    limit = len(list(get_proc_path(native, "fd").iterdir())) + 8
    resource.prlimit(native.server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    peers = [connect(make_health_check(1)) for _ in range(20)]
    wait_until(lambda: "Too many open files" in native.server.read_log(), "the server logs EMFILE")
    assert native.read_variable(native.create_variable(3)) == 3
    for peer in peers:
        read_health_response(peer)
        peer.close()


def test_stalled_messages_allocate_no_memory_and_block_no_calls(native, connect):
    idle_bytes = native.server.get_resident_bytes()
    start = make_message_header(2047 * MIB) + bytes(8192)
    stalled = [
        make_call_headers(n, EAGER + "Enqueue") + make_frame(DATA, 0, n, start)
        for n in range(1, 401, 2)
    ]
    read_health_response(connect(b"".join(stalled) + make_health_check(401)))
    assert native.server.get_resident_bytes() - idle_bytes < 8 * MIB
    assert native.read_variable(native.create_variable(np.ones(MIB))).sum() == MIB


def test_tensor_larger_than_memory_is_rejected(native):
    huge = {"dtype": FLOAT, "tensor_shape": {"dim": [{"size": 1 << 46}]}}
    with assert_fails("RESOURCE_EXHAUSTED", "no memory"):
        native.run_op("Identity", huge, T=FLOAT)
    with assert_fails("RESOURCE_EXHAUSTED", "no memory"):
        native.run_op("Fill", make_tensor([1 << 23, 1 << 23], np.int32), make_tensor(1), T=FLOAT)
    assert native.read_variable(native.create_variable(3)) == 3


def test_clients_get_separate_io_threads_despite_a_closed_connection_between_them(native, connect):
    def get_io_thread_run_ns():
        threads = get_proc_path(native, "task").iterdir()
        io_threads = [thread for thread in threads if (thread / "comm").read_text() == "shoal-io\n"]
        return {
            io_thread: int((io_thread / "schedstat").read_text().split()[0])
            for io_thread in io_threads
        }

    def find_busiest_io_thread(connection):
        before = get_io_thread_run_ns()
        for _ in range(100):
            connection.call_eager("KeepAlive")
        return max(
            before, key=lambda io_thread: get_io_thread_run_ns()[io_thread] - before[io_thread]
        )

    wait_until(lambda: count_sockets(native) == 2, "the readiness probe's socket is closed")
    with connect(make_health_check(1)) as probe:
        read_health_response(probe)
    wait_until(lambda: count_sockets(native) == 2, "the health probe's socket is closed")
    with Connection(native.cluster, 0) as second:
        io_threads = {find_busiest_io_thread(native), find_busiest_io_thread(second)}
    assert len(io_threads) == min(2, len(os.sched_getaffinity(0)))
