"""What crosses the network between test hosts, with encryption on and off."""

import contextlib
import os
import re
import secrets
import sys
from pathlib import Path

import pytest
from group.scripted_job import (
    build_call,
    collect_replies,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)
from hosts.frame_relay import FrameRelay
from hosts.multi_host_job import MultiHostJob, filter_by_host
from hosts.network import Network
from polling import wait_until
from python_jobs import (
    PACKAGE_DIRECTORY,
    make_python_command,
    run_command,
    start_process,
    wait_for_exit,
)

MARKER_PROGRAM = Path(__file__).with_name("marker_program.py")
MARKER_KINDS = {"environment", "output", "allreduce", "send", "variable"}
ELEMENT_COUNT = 100_000
SINGLE_RECORD_ELEMENT_COUNT = 400


@pytest.fixture
def network():
    with Network(3) as hosts:
        yield hosts


@pytest.fixture
def relays(network, tmp_path):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(FrameRelay(network, host, tmp_path / f"{host.name}.capture"))
            for host in network.hosts
        ]


@pytest.fixture
def driver_address(network):
    return f"{network.switch.address}:7000"


@pytest.fixture
def environment():
    return {"SHOAL_SECRET": secrets.token_hex(32), "PYTHONPATH": str(PACKAGE_DIRECTORY)}


@pytest.mark.parametrize(
    "options, visible_kinds", [([], set()), (["--encryption=off"], MARKER_KINDS)]
)
def test_a_capture_holds_markers_only_with_encryption_off(
    bin_dir, network, relays, driver_address, environment, options, visible_kinds
):
    """The two ps tasks are on different hosts, so their replication is captured too."""
    marker = secrets.token_hex(8)
    shoal = bin_dir / "shoal"
    launcher = [shoal, "run", "-n", "2", "--serve=ps=2", "--listen", driver_address, *options]
    launcher += ["--env", f"MARKER={marker}-environment", "--", sys.executable, MARKER_PROGRAM]
    placement = zip([0, 1, 1, 2], ["worker", "worker", "ps", "ps"], strict=True)
    with contextlib.ExitStack() as stack:
        for index, role in placement:
            agent = [shoal, "agent", driver_address, "--role", role, *options]
            stack.enter_context(start_process([*network.hosts[index].command, *agent], environment))
        output = run_command([*network.switch.command, *launcher], env=environment)

    assert output.count(f"{marker}-output") == 2
    capture = b"".join(relay.read_capture() for relay in relays)
    assert {
        kind for kind in MARKER_KINDS if f"{marker}-{kind}".encode() in capture
    } == visible_kinds
    assert (marker.encode() in capture) == bool(visible_kinds)
    assert environment["SHOAL_SECRET"].encode() not in capture


@pytest.mark.parametrize(
    "server_type, is_visible",
    [
        ("shoal.Server", False),
        pytest.param("tensorflow.distribute.Server", True, marks=pytest.mark.tensorflow),
    ],
)
def test_a_server_that_the_program_creates_is_encrypted_if_it_is_shoals(
    bin_dir, network, relays, driver_address, environment, tmp_path, server_type, is_visible
):
    marker = secrets.token_hex(8)
    program = make_python_command(f"""
        import json, os, numpy, shoal
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        if os.environ["SHOAL_ROLE"] == "ps":
            import {server_type.partition(".")[0]}
            server = {server_type}({{"ps": cluster["ps"]}}, job_name="ps", task_index=0)
            open("{tmp_path}/ready", "w").close()
            open("{tmp_path}/end").read()
            os._exit(0)
        open("{tmp_path}/ready").read()
        values = numpy.frombuffer(bytes.fromhex("{marker.encode().hex()}") * 8, "int32")
        with shoal.Client(cluster["ps"][0]) as client:
            assert (client.variable("v", values).read() == values).all()
        open("{tmp_path}/end", "w").close()
    """)
    for name in ("ready", "end"):
        os.mkfifo(tmp_path / name)
    shoal = bin_dir / "shoal"
    launcher = [shoal, "run", "-n", "1", "--role=ps=1", "--listen", driver_address, "--", *program]
    with contextlib.ExitStack() as stack:
        for host, role in zip(network.hosts, ["worker", "ps"], strict=False):
            agent = [shoal, "agent", driver_address, "--role", role]
            stack.enter_context(start_process([*host.command, *agent], environment))
        run_command([*network.switch.command, *launcher], env=environment)
    assert any(marker.encode() in relay.read_capture() for relay in relays) == is_visible


def open_members(job, network):
    for host in network.hosts[:2]:
        job.start_agent(host, 1)
    members = job.open()
    run_first_sync(members)
    run_and_assert_ok(members, build_call("allreduce", ELEMENT_COUNT))
    return members


def start_corrupted_allreduce(members, relay):
    relay.corrupt_next_frame("payload")
    send_all(members, build_call("allreduce", ELEMENT_COUNT, "int32"))


@pytest.mark.parametrize("size, expected_code", [("2", "UNAVAILABLE"), ("1:2", "OK")])
def test_a_flipped_byte_breaks_the_link(bin_dir, network, relays, size, expected_code):
    """One end of the link is evicted. read_reply() checks the other's sum, if it has one."""
    with MultiHostJob(bin_dir, network, size, "--restarts=0") as job:
        members = open_members(job, network)
        start_corrupted_allreduce(members, relays[0])
        job.wait_for_output(f"closing the TLS connection with {network.hosts[0].address}")
        eviction = wait_until(
            lambda: re.search(r"member (\d+) \(.*\) was evicted: its link", job.read_output()),
            "a member is evicted",
        )
        [survivor] = [member for member in members if member.member != int(eviction[1])]
        assert survivor.read_reply().code == expected_code


@pytest.mark.parametrize("is_collective", [True, False])
def test_a_flipped_record_length_does_not_hang(bin_dir, network, relays, is_collective):
    """The receiver waits for bytes that the sender never sends."""
    with MultiHostJob(bin_dir, network, "1:2", "--restarts=0", "--heartbeat-timeout=3s") as job:
        members = open_members(job, network)
        sender_rank = members.index(*filter_by_host(network.hosts[0], members))
        sender, receiver = members[sender_rank], members[1 - sender_rank]
        relays[0].corrupt_next_frame("length")
        if is_collective:
            send_all(members, build_call("allreduce", SINGLE_RECORD_ELEMENT_COUNT))
            job.wait_for_output("was evicted: its link")
        else:
            sender.send(build_call("send", SINGLE_RECORD_ELEMENT_COUNT, root=1 - sender_rank))
            reply = receiver.request(
                build_call("receive", SINGLE_RECORD_ELEMENT_COUNT, root=sender_rank)
            )
            assert reply.code == "ABORTED"


def test_a_flipped_byte_is_a_wrong_sum_with_encryption_off(bin_dir, network, relays):
    """Shows that the relay corrupts the payload, and that TCP does not notice."""
    with MultiHostJob(bin_dir, network, 2, "--encryption=off") as job:
        members = open_members(job, network)
        start_corrupted_allreduce(members, relays[0])
        with pytest.raises(AssertionError, match="the output differs from the reference"):
            collect_replies(members)


@pytest.mark.parametrize(
    "agent_environment, message",
    [
        ({"SHOAL_ENCRYPTION": "off"}, "the job requires encryption"),
        ({"SHOAL_SECRET": "another secret"}, "the secret is wrong"),
    ],
)
def test_an_agent_is_refused(
    bin_dir, network, driver_address, environment, agent_environment, message
):
    launcher = [bin_dir / "shoal", "run", "-n", "1", "--listen", driver_address, "--", "true"]
    agent = [*network.hosts[0].command, bin_dir / "shoal", "agent", driver_address]
    with start_process([*network.switch.command, *launcher], environment) as job:
        assert message in run_command(agent, status=1, env=environment | agent_environment)
        run_command(agent, env=environment)
        wait_for_exit(job)


def test_a_client_with_the_secret_needs_no_driver(
    bin_dir, network, driver_address, environment, tmp_path
):
    """The server would refuse this client if it had to ask the frozen driver about its user."""
    program = f"""
        import json, os, signal, shoal
        address = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0]
        driver_pid = int(open("{tmp_path}/driver_pid").read())
        os.kill(driver_pid, signal.SIGSTOP)
        try:
            with shoal.Client(address) as client:
                assert client.variable("v", [1.0]).read() == 1.0
        finally:
            os.kill(driver_pid, signal.SIGCONT)
    """
    launcher = [
        bin_dir / "shoal",
        "run",
        "-n",
        "1",
        "--serve=ps=1",
        "--listen",
        driver_address,
        "--",
    ]
    command = [*network.switch.command, *launcher, *make_python_command(program)]
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(start_process(command, environment))
        (tmp_path / "driver_pid").write_text(str(job.pid))
        for host, role in zip(network.hosts, ["worker", "ps"], strict=False):
            agent = [bin_dir / "shoal", "agent", driver_address, "--role", role]
            stack.enter_context(start_process([*host.command, *agent], environment))
        wait_for_exit(job)
