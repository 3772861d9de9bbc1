"""A member's process resources: ports, connections, memory and file descriptors."""

import contextlib
import math
import os
import random
import resource
import signal
import socket
import subprocess

import pytest
from group.scripted_job import (
    COLLECTIVES,
    KIB,
    MIB,
    admit_joiners,
    assert_fails,
    build_call,
    build_command,
    collect_replies,
    get_ids,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)


def list_sockets(pid, *kinds):
    """Returns the local addresses of the sockets of `pid`. `kinds` are options for ss."""
    listing = subprocess.check_output(["ss", "-Hnp", *kinds], text=True)
    rows = (line.split() for line in listing.splitlines() if f"pid={pid}," in line)
    return [next(word for word in row if ":" in word or word[0] == "@") for row in rows]


def connect_to_address(address):
    if address.startswith("@"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\0" + address[1:])
        return connection
    host, port = address.rsplit(":", 1)
    assert host == "127.0.0.1", "a local job listens only on loopback"
    return socket.create_connection((host, int(port)))


def send_garbage(address, garbage):
    """Sends `garbage`, closes the write side, and returns the response."""
    response = b""
    with connect_to_address(address) as connection, contextlib.suppress(ConnectionError):
        connection.settimeout(60)
        connection.sendall(garbage)
        with contextlib.suppress(OSError):  # It may have been reset already.
            connection.shutdown(socket.SHUT_WR)
        while chunk := connection.recv(65536):
            response += chunk
    return response


def test_garbage_on_any_port_is_ignored(start_job, layout):
    rng = random.Random(1)
    job = start_job("2:3")
    members = job.open()
    run_first_sync(members)
    secret = members[0].read_environment()["SHOAL_SECRET"].encode()
    member_ports = [a for member in members for a in list_sockets(member.pid, "-l", "-t", "-x")]
    driver_ports = list_sockets(job.launcher.pid, "-l", "-t", "-x")
    assert len(member_ports) >= 3 and driver_ports
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    garbage = [b"", b"\0" * 4096, b"\xff" * 4096, b"GET / HTTP/1.1\r\n\r\n", preface]
    garbage += [head + rng.randbytes(n) for n in (1, 79, 80, 81, MIB) for head in (b"", preface)]

    with contextlib.ExitStack() as open_connections:
        for address in member_ports + driver_ports:
            send_all(members, *(build_call("allreduce", n) for n in (3, 100_000) * 5))
            for first_bytes in [b"", b"x"] * 20:
                open_connections.enter_context(connect_to_address(address)).sendall(first_bytes)
            for sample in garbage:
                response = send_garbage(address, sample)
                assert secret not in response and (address in driver_ports or response == b"")
            assert all((r.code, r.epoch) == ("OK", 0) for r in collect_replies(members))

        # Links and joins still work while the unauthenticated connections stay open.
        members.pop().kill()
        members = admit_joiners(members, [job.accept_task()])
        assert run_and_assert_ok(members, build_call("alltoall", 1000)).members == [0, 1, 3]


def test_an_unauthenticated_peer_or_a_stale_member_cannot_join(start_job):
    job = start_job("2:3")
    members = job.open()
    run_first_sync(members)
    unauthenticated, duplicate, stale = (job.clone_task(members[2]) for _ in range(3))
    assert (
        unauthenticated.request(build_command("open", secret="wrong secret")).code
        == "UNAUTHENTICATED"
    )
    assert unauthenticated.request(build_command("open", role="worker", task_index=77)).code != "OK"
    assert duplicate.request(build_command("open")).code != "OK"
    assert run_and_assert_ok(members, build_call("allreduce", 5)).epoch == 0

    members.pop().kill()
    replacement = job.accept_task()
    assert stale.request(build_command("open")).code != "OK"
    assert get_ids(admit_joiners(members, [replacement])) == [0, 1, 3]


@pytest.mark.parametrize("layout", ["tcp"])
def test_connections_grow_as_the_logarithm_of_the_size(start_job, layout):
    members = start_job(32).open()
    for kind in ("allreduce", "broadcast", "reduce"):
        run_and_assert_ok(
            members, *(build_call(kind, n, root=root) for n in (3, 100_000) for root in (0, 5, 30))
        )
    for member in members[::5]:
        assert len(list_sockets(member.pid, "-t")) <= 2 * math.log2(32) + 1


def get_peak_mib(process):
    return int(process.read_status_field("VmHWM").split()[0]) / 1024


@pytest.mark.parametrize(
    "size, in_place, copies", [(4, True, 1), ("2:4", False, 2), ("2:4", True, 2)]
)
def test_peak_memory_is_16_mib_plus_buffers_and_input_backup(
    start_job, layout, size, in_place, copies
):
    members = start_job(size).open()
    run_and_assert_ok(
        members, *(build_call("allreduce", 8 * MIB, in_place=in_place) for _ in range(2))
    )
    assert max(map(get_peak_mib, members)) <= 16 + 32 * copies


def test_input_backup_allocation_failure_fails_the_call_on_all_members(start_job, layout):
    members = start_job("2:3").open()
    run_and_assert_ok(members, build_call("allreduce", MIB))
    limit_bytes = int(members[1].read_status_field("VmSize").split()[0]) * KIB + 96 * MIB
    resource.prlimit(members[1].pid, resource.RLIMIT_AS, (limit_bytes, limit_bytes))
    assert_fails(members, build_call("allreduce", 16 * MIB, in_place=True), "RESOURCE_EXHAUSTED")
    assert_fails(members, build_call("sync", 16 * MIB), "RESOURCE_EXHAUSTED")
    assert run_and_assert_ok(members, build_call("allreduce", MIB, in_place=True)).members == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("rank", [0, 2])
def test_descriptor_exhaustion_is_reported_and_no_member_hangs(start_job, layout, rank):
    job = start_job("1:3", "--restarts=0", "--heartbeat-timeout=3s")
    members = job.open()
    resource.prlimit(members[rank].pid, resource.RLIMIT_NOFILE, (3, 3))
    send_all(members, build_call("allreduce", 5))
    exhausted = members.pop(rank)
    assert collect_replies(members)[0].lost == [rank]
    if rank == 0:
        assert exhausted.read_reply().code == "RESOURCE_EXHAUSTED"
    else:
        job.wait_for_output("Too many open files")  # accept() failed, so it was evicted.


def test_handled_signals_do_not_fail_calls(start_job, layout):
    members = start_job(3).accept_tasks()
    calls = [build_call(kind, count) for kind in COLLECTIVES for count in (3, 300_000)]
    for member in members:
        member.send(member.open_command, *calls, *(c | {"queued": True} for c in calls))
    while members[0].is_busy(0.0002):
        for member in members:
            member.send_signal(signal.SIGUSR1)
    assert all(reply.code == "OK" for reply in collect_replies(members))


def test_shared_memory_is_anonymous(start_job):
    members = start_job(3).open()
    run_and_assert_ok(members, build_call("allreduce", MIB))
    maps = members[0].get_proc_path("maps").read_text().splitlines()
    shared_mappings = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared_mappings and all("/memfd:" in line for line in shared_mappings)


@pytest.mark.parametrize("layout", ["tcp"])
def test_the_tcp_transport_shares_no_memory(start_job, layout):
    members = start_job(2).open()
    run_and_assert_ok(members, build_call("allreduce", MIB))
    assert "/memfd:" not in members[0].get_proc_path("maps").read_text()


def test_descriptors_are_close_on_exec(start_job, layout):
    members = start_job(3).open()
    run_and_assert_ok(members, build_call("allreduce", MIB), build_call("alltoall", 5, queued=True))
    for entry in members[0].get_proc_path("fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            flags = int(entry.read_text().split("flags:")[1].split()[0], 8)
            assert int(entry.name) <= 2 or flags & os.O_CLOEXEC


def test_a_member_that_loses_the_driver_gets_an_error(start_job, layout):
    job = start_job("1:2")
    tasks = job.accept_tasks()
    members = job.open([job.clone_task(task) for task in tasks])
    members[0].send(build_call("allreduce", 5))
    job.launcher.kill()
    reply = members[0].read_reply()
    assert reply.code == "UNAVAILABLE" and "driver" in reply.message
    for task in tasks:
        task.wait_for_exit()
