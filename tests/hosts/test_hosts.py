"""Groups across test hosts, with the driver on the switch and an agent on each host."""

import contextlib
import random

import pytest
from group.kills import check_survivors, create_rng, kill_random_member, sample_fractions
from group.scripted_job import (
    COLLECTIVES,
    MIB,
    REDUCTIONS,
    admit_joiners,
    build_call,
    build_command,
    build_random_call,
    collect_replies,
    exclude,
    get_ids,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)
from hosts.multi_host_job import MultiHostJob, filter_by_host
from hosts.network import Network

SHORT_HEARTBEAT = "--heartbeat-timeout=3s"
SHORT_DRIVER_TIMEOUT = "--driver-timeout=4s"


@pytest.fixture
def network():
    with Network(4) as hosts:
        yield hosts


@pytest.fixture
def start_job(bin_dir, network):
    """Starts a job with `slot_counts[i]` slots on host i."""
    with contextlib.ExitStack() as jobs:

        def start(size, slot_counts, *options, **keywords):
            job = jobs.enter_context(MultiHostJob(bin_dir, network, size, *options, **keywords))
            jobs.callback(lambda: print(job.read_output()))
            job.agents = [
                job.start_agent(*agent) for agent in zip(network.hosts, slot_counts, strict=False)
            ]
            return job

        yield start


@pytest.mark.parametrize(
    "slot_counts, ipv6", [((2, 2), False), ((3, 1, 2), True), ((2, 3, 2, 1), False)]
)
def test_every_collective_is_correct(start_job, slot_counts, ipv6):
    size = sum(slot_counts)
    rng = random.Random(size)
    job = start_job(size, slot_counts, ipv6=ipv6)
    counts = [0, 1, 7, 1001, 16_383, 16_385, 70_001, 300_001]
    pairs = [("bfloat16", "sum"), ("float16", "avg"), ("int8", "avg"), ("uint32", "custom")]
    commands = [
        build_random_call(rng, size, kind, count) for kind in COLLECTIVES for count in counts
    ]
    commands += [
        build_random_call(rng, size, k, n, *pair)
        for k in REDUCTIONS
        for n in counts
        for pair in pairs
    ]
    run_and_assert_ok(job.open(), *commands)
    assert job.finish() == 0


@pytest.mark.parametrize("kind", ["allreduce", "broadcast", "reduce"])
def test_a_hosts_data_crosses_the_network_once(start_job, network, kind):
    members = start_job(6, (3, 3)).open()
    run_and_assert_ok(members, build_call(kind, 4 * MIB, root=1))
    assert max(host.read_sent_bytes() for host in network.hosts) == pytest.approx(16 * MIB, rel=0.1)


@pytest.mark.parametrize("kind", ["allreduce", "broadcast", "reduce", "allgather", "alltoall"])
def test_a_kill_at_every_stage(bin_dir, network, request, kind):
    rng = create_rng(request)
    fractions = sample_fractions(rng, 15 if kind == "allreduce" else 5)
    while fractions:
        with MultiHostJob(bin_dir, network, "1:6", "--restarts=0") as job:
            for host in network.hosts[:3]:
                job.start_agent(host, 2)
            members = job.open()
            while len(members) > 1:
                target_call = build_call(
                    kind, rng.choice([3, 200_001]), in_place=rng.random() < 0.7
                )
                members = kill_random_member(members, target_call, fractions.pop(), rng)
            assert job.finish() == 0


def test_a_host_is_lost_and_replaced(start_job, network):
    job = start_job("2:6", (2, 2, 2), SHORT_HEARTBEAT)
    members = job.open()
    run_first_sync(members)
    run_and_assert_ok(members, build_call("allreduce", MIB))
    victims = filter_by_host(network.hosts[0], members)
    network.partition_host(network.hosts[0])
    job.agents[0].kill()
    survivors = exclude(members, *victims)
    check_survivors(members, survivors, build_call("allreduce", MIB, in_place=True))

    job.start_agent(network.hosts[3], 2)
    members = admit_joiners(survivors, job.accept_tasks(2))
    assert run_and_assert_ok(members, build_call("allreduce", MIB)).members == [
        *get_ids(survivors),
        6,
        7,
    ]
    assert job.finish() == 0


def test_the_loss_of_the_only_host_is_not_taken_for_a_suspension(start_job, network):
    job = start_job(2, (2,), SHORT_HEARTBEAT, SHORT_DRIVER_TIMEOUT)
    job.open()
    network.partition_host(network.hosts[0])
    job.wait_for_output("the agent on")
    assert job.finish() != 0


def test_work_continues_while_the_driver_is_cut_off(start_job, network):
    job = start_job("1:2", (2,), SHORT_HEARTBEAT)
    members = job.open()
    run_first_sync(members)
    network.partition_host(network.hosts[0])
    job.wait_for_output("is missing")
    run_and_assert_ok(members, build_call("allreduce", 100_000))
    network.reconnect_host(network.hosts[0])
    job.wait_for_output("has a driver again")
    members[1].kill()
    check_survivors(members, members[:1], build_call("allreduce", 100_000, in_place=True))


def test_partition_shorter_than_the_timeout_causes_no_view_change(start_job, network):
    members = start_job("2:4", (2, 2)).open()
    run_and_assert_ok(members, build_call("allreduce", MIB))
    network.partition_host(network.hosts[1])
    send_all(members, build_call("allreduce", MIB, in_place=True))
    assert members[0].is_busy(1.5)
    network.reconnect_host(network.hosts[1])
    (outcome,) = collect_replies(members)
    assert (outcome.code, outcome.epoch, outcome.members) == ("OK", 0, get_ids(members))


def test_a_host_that_is_partitioned_past_the_timeout_stops_and_can_rejoin(start_job, network):
    job = start_job("1:4", (2, 2), SHORT_HEARTBEAT, SHORT_DRIVER_TIMEOUT)
    members = job.open()
    run_first_sync(members)
    partitioned = filter_by_host(network.hosts[1], members)
    survivors = exclude(members, *partitioned)
    network.partition_host(network.hosts[1])
    target_call = build_call("allreduce", 100_000, in_place=True)
    send_all(partitioned, target_call)
    check_survivors(members, survivors, target_call)
    for process in partitioned:
        process.wait_for_exit()
    assert job.agents[1].wait(60) != 0
    assert "driver" in job.read_output()

    network.reconnect_host(network.hosts[1])
    job.start_agent(network.hosts[1], 2)
    run_and_assert_ok(
        admit_joiners(survivors, job.accept_tasks(2)), build_call("allreduce", 100_000)
    )


@pytest.mark.parametrize("count, linked", [(3, True), (MIB, True), (3, False)])
def test_partition_between_two_members_evicts_one(start_job, network, count, linked):
    job = start_job("1:3", (1, 1, 1), SHORT_HEARTBEAT, "--restarts=0")
    tasks = job.accept_tasks()
    members = job.open(tasks)
    if linked:
        run_and_assert_ok(members, build_call("allreduce", count))
    host_by_member = {
        member: host for host in network.hosts for member in filter_by_host(host, members)
    }
    network.isolate_hosts(host_by_member[members[0]], host_by_member[members[1]])
    send_all(members, build_call("allreduce", count, in_place=True))
    outcome = members[2].read_reply()
    assert outcome.code == "OK" and outcome.members in ([0, 2], [1, 2])
    (evicted,) = outcome.lost
    assert members[1 - evicted].read_reply().members == outcome.members
    members[evicted].wait_for_exit()
    assert (
        run_and_assert_ok(exclude(members, members[evicted]), build_call("alltoall", count)).lost
        == []
    )


def test_partition_detected_by_send_evicts_one_member(start_job, network):
    members = start_job("1:3", (1, 1, 1), SHORT_HEARTBEAT, "--restarts=0").open()
    host_by_member = {
        member: host for host in network.hosts for member in filter_by_host(host, members)
    }
    network.isolate_hosts(host_by_member[members[1]], host_by_member[members[2]])
    members[2].send(build_call("receive", 5, root=1))
    assert members[1].request(build_call("send", 5, root=2)).code == "ABORTED"
    assert run_and_assert_ok(members[:2], build_call("barrier")).lost == [2]
    members[2].wait_for_exit()


def test_interface_option_selects_the_network(start_job, network):
    first, second = network.hosts[:2]
    first.run_shell(f"ip link add fast type veth peer name fast netns {second.pid}")
    for number, host in enumerate((first, second), 1):
        host.run_shell(f"ip address add 10.9.0.{number}/24 dev fast; ip link set fast up")
    members = start_job(2, (1, 1)).accept_tasks()
    for member, interface in zip(members, ("fast", "10.9.0.0/16"), strict=True):
        member.send(build_command("open", interface=interface))
    assert collect_replies(members)[0].code == "OK"
    run_and_assert_ok(members, build_call("allreduce", MIB))
    assert first.read_sent_bytes() < MIB < first.read_sent_bytes("fast")


def test_loopback_address_is_rejected_for_a_remote_member(start_job):
    reply = start_job(2, (1, 1)).accept_tasks()[0].request(build_command("open", interface="lo"))
    assert reply.code != "OK" and "loopback" in reply.message
