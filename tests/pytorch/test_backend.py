import contextlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import shoal
import torch
import torch.distributed as dist
from hosts.network import Network
from polling import wait_until
from python_jobs import (
    MEMBER_PYTEST_OPTIONS,
    TIMEOUT_SECONDS,
    make_job_prefix,
    make_python_command,
    run_command,
    start_process,
    wait_for_exit,
)
from pytorch.forks import Fork
from pytorch.reinitialization import check_groups_are_independent
from task_servers import reserve_address

MEMBERS = Path(__file__).parent / "members"

# Beside another backend, PyTorch wraps each Work and answers for the group itself, and its
# dispatcher handles meta tensors and empty lists. The other entries only repeat shared code.
SINGLE_BACKEND_TESTS = [
    "another_device",
    "empty_coalesced",
    "failure_propagates",
    "frees_unawaited_work",
    "group_rejects",
    "test_subgroups",
    "every_layout",
    "every_type",
    "ddp_matches",
]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


@pytest.mark.parametrize("backend", ["shoal", "cpu:shoal,cuda:gloo"])
@pytest.mark.parametrize("tests", ["collectives.py", "training.py"])
def test_on_each_member(spawn, tests, backend):
    arguments = [*MEMBER_PYTEST_OPTIONS, str(MEMBERS / tests)]
    if backend != "shoal":
        arguments += ["-k", f"not ({' or '.join(SINGLE_BACKEND_TESTS)})"]
    members = spawn(lambda _: pytest.main(arguments), 3, backend)
    assert [member.get_result() for member in members] == [pytest.ExitCode.OK] * 3


def test_reinitialization_under_shoal_run():
    """The job's timeout is short, so all groups pass one that equals PyTorch's default."""
    program = """
    import os, sys, time, torch, torch.distributed as dist
    assert "shoal" not in sys.modules
    from datetime import timedelta
    from pytorch import reinitialization
    own = int(os.environ["RANK"])
    store = dist.FileStore(os.environ["STORE"], 2)

    def init(name="shoal", rank=own):
        timeout = timedelta(minutes=30)
        dist.init_process_group(name, store=store, rank=rank, world_size=2, timeout=timeout)

    store.set(f"imported/{own}", "")
    store.wait(["imported/0", "imported/1"])
    reinitialization.check_groups_are_independent(init)

    for name, rank in ("shoal", own), ("cpu:shoal", 1 - own):
        init(name, rank)
        time.sleep(3 * own * rank)  # Exceeds the job's timeout, once.
        dist.broadcast(value := torch.tensor(own), 0)
        print(name, "got", value.item())
        dist.all_reduce(value, async_op=True).get_future()
        if name == "shoal":
            dist.destroy_process_group()

    if rank == 0:
        dist.isend(torch.ones(1 << 22), 1)
    else:
        dist.recv(message := torch.zeros(1 << 22), 0)
        print("received", message[-1].item())
    """
    with tempfile.TemporaryDirectory() as directory:
        output = run_command(
            [*make_job_prefix(2, "--timeout", "2s"), *make_python_command(program)],
            env={"STORE": f"{directory}/store"},
        )
    assert output.count(" shoal got 0") == output.count("cpu:shoal got 1") == 2
    assert "received 1.0" in output and "Error" not in output


def test_reinitialization_without_shoal_run(tmp_path):
    def run_member(rank):
        def count_fds():
            return len(list(Path("/proc/self/fd").iterdir()))

        store = dist.FileStore(str(tmp_path / "store"), 2)
        fd_counts = []

        def init():
            fd_counts.append(count_fds())
            dist.init_process_group("shoal", store=store, rank=rank, world_size=2)

        check_groups_are_independent(init)
        # The first group also opens libuv's global signal pipe.
        wait_until(
            lambda: count_fds() <= fd_counts[0] + 2,
            "the groups and drivers are closed",
            TIMEOUT_SECONDS,
        )

    members = [Fork(run_member, rank) for rank in range(2)]
    assert [member.get_result() for member in members] == [None, None]


def test_error_names_the_lost_member():
    program = """
    import shoal.torch  # The entry point then runs in the middle of this import.
    import os, signal, torch, torch.distributed as dist
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("shoal")
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))
    """
    output = run_command(
        [*make_job_prefix(2), *make_python_command(program)], status=128 + signal.SIGKILL
    )
    assert re.search("shoal.Error: UNAVAILABLE: .*member 1", output)


def test_error_in_an_elastic_job_recommends_the_elastic_class():
    """Also checks that the backend is found with PyTorch's autoloading disabled."""
    program = "import torch; torch.distributed.init_process_group('shoal')"
    launcher = make_job_prefix("1:1", "--restarts", "0", "--env", "TORCH_DEVICE_BACKEND_AUTOLOAD=0")
    assert "shoal.torch.Elastic" in run_command(
        [*launcher, *make_python_command(program)], status=1
    )


def test_entry_point_has_no_effect_on_other_programs():
    program = "import sys, _shoal_torch; print({'shoal', 'torch'} & set(sys.modules))"
    assert run_command(make_python_command(program)) == "set()\n"
    assert dist.Backend.default_device_backend_map["cpu"] == "gloo"


def test_under_torchrun_with_a_restart():
    program = """
    import os, signal, sys, torch, torch.distributed as dist
    dist.init_process_group("shoal")
    dist.all_reduce(value := torch.ones(1))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if dist.get_rank() == 0:
            sys.exit(1)  # Must not wait for rank 1.
        signal.pause()
    os.write(1, f"sum {value.item()}\\n".encode())
    """
    port = reserve_address().split(":")[1]
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}"]
    assert run_command([*TORCHRUN, *options, *make_python_command(program)]).count("sum 2.0") == 2


def test_across_hosts_whose_names_are_loopback(tmp_path):
    """As on Debian, host1 resolves its own name to 127.0.1.1."""
    program = """
    import os, torch, torch.distributed as dist
    rank = int(os.environ["RANK"])

    def reduce_and_destroy(group=None):
        dist.all_reduce(value := torch.ones(1 << 20), group=group)
        print("sum", value[-1].item())
        dist.destroy_process_group()

    dist.init_process_group("shoal")
    reduce_and_destroy()

    del os.environ["LOCAL_WORLD_SIZE"]
    master = "host1" if rank else "localhost"
    dist.init_process_group("shoal", f"tcp://{master}:29501", rank=rank, world_size=2)
    reduce_and_destroy()

    # A subgroup with one rank on each of two nodes that have two processes each.
    interface = open("/proc/net/route").readlines()[1].split()[0]
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME=interface)
    dist.init_process_group("gloo", "tcp://host1:29502", rank=rank, world_size=2)
    reduce_and_destroy(dist.new_group(backend="shoal"))
    """
    nsswitch_file = tmp_path / "nsswitch.conf"
    nsswitch_file.write_text("hosts: files\n")  # The store's reverse lookups would wait for DNS.
    with Network(2) as network, contextlib.ExitStack() as stack:
        members = []
        for rank, host in enumerate(network.hosts):
            host.run_shell(f"ip route add default via {network.switch.address}")
            hosts_file = tmp_path / host.name
            master_address = network.hosts[0].address if rank else "127.0.1.1"
            hosts_file.write_text(f"127.0.0.1 localhost\n{master_address} host1\n")
            mount = [
                "unshare",
                "--mount",
                "bash",
                "-c",
                'mount -B "$0" /etc/hosts && mount -B "$1" /etc/nsswitch.conf && exec "${@:2}"',
                hosts_file,
                nsswitch_file,
            ]
            env = {"MASTER_ADDR": "host1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
            env |= {"RANK": str(rank), "LOCAL_WORLD_SIZE": "1"}
            members.append(
                stack.enter_context(
                    start_process([*host.command, *mount, *make_python_command(program)], env)
                )
            )
        assert [wait_for_exit(member).count("sum 2.0") for member in members] == [3, 3]
        assert network.hosts[1].read_sent_bytes() > 1 << 20


@pytest.fixture
def spawn():
    """A function that forks members, which rendezvous through a TCP store."""
    address = reserve_address().replace("127.0.0.1", "localhost")

    def run_member(function, rank, size, backend):
        dist.init_process_group(backend, f"tcp://{address}", rank=rank, world_size=size)
        return function(rank)

    return lambda function, size, backend="shoal": [
        Fork(run_member, function, rank, size, backend, env={"GLOO_SOCKET_IFNAME": "lo"})
        for rank in range(size)
    ]


def test_subgroup_continues_after_the_driver_rank_leaves(spawn):
    def run_member(rank):
        pair = dist.new_group([1, 2])
        if rank == 0:
            return dist.destroy_process_group()
        with pytest.raises(shoal.Error, match="member 0"):
            dist.barrier()
        dist.all_reduce(value := torch.ones(1), group=pair)
        return value.item()

    try:
        raise ValueError("the forks inherit this, and must not treat it as their own failure")
    except ValueError:
        members = spawn(run_member, 3)
    assert [fork.get_result() for fork in members] == [None, 2, 2]


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_error_names_the_lost_member_without_shoal_run(spawn, killed_rank):
    def run_member(rank):
        dist.barrier()
        if rank == killed_rank:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    error = spawn(run_member, 2)[1 - killed_rank].get_result()
    assert error.code == shoal.Code.UNAVAILABLE
    assert re.search(f"member {killed_rank}|driver", error.message)


def test_failed_driver_rank_exits_without_waiting(spawn):
    def run_member(rank):
        dist.barrier()
        if rank == 0:
            sys.exit(1)  # As torch.multiprocessing does after an exception.
        signal.pause()

    assert spawn(run_member, 2)[0].get_exit_status() == 1


@pytest.mark.parametrize("is_destroyed", [False, True])
def test_unawaited_sends_are_delivered(spawn, is_destroyed):
    sends_started = multiprocessing.Event()

    def run_member(rank):
        groups = dist.group.WORLD, dist.new_group()
        if rank == 1:
            for group in groups:
                dist.isend(torch.ones(1 << 20), 0, group)
            if is_destroyed:
                dist.destroy_process_group()  # Must not wait for rank 0.
            return sends_started.set()
        assert sends_started.wait(TIMEOUT_SECONDS)
        messages = torch.zeros(2, 1 << 20)
        for group, message in zip(groups[::-1], messages, strict=True):
            dist.recv(message, 1, group)
        return messages.all().item()

    assert [fork.get_result() for fork in spawn(run_member, 2)] == [True, None]


def test_a_subgroup_has_its_own_timeout(spawn):
    def run_member(rank):
        group = dist.new_group(timeout=timedelta(milliseconds=100))
        dist.barrier(group if rank == 0 else None)

    assert spawn(run_member, 2)[0].get_result().code == shoal.Code.DEADLINE_EXCEEDED


def test_a_barrier_has_its_own_timeout(spawn):
    def run_member(rank):
        dist.barrier(timeout=timedelta(minutes=1))
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        dist.barrier(timeout=timedelta(milliseconds=50))

    codes = [fork.get_result().code for fork in spawn(run_member, 2)]
    assert codes == [shoal.Code.DEADLINE_EXCEEDED, shoal.Code.UNAVAILABLE]


def test_data_loader_workers_do_not_affect_the_group(spawn):
    def run_member(_):
        total = 0
        for value in torch.utils.data.DataLoader(range(4), num_workers=2):
            dist.all_reduce(value, async_op=True).get_future().wait()
            total += value.item()
        dist.barrier()
        return total

    assert [fork.get_result() for fork in spawn(run_member, 2)] == [12, 12]
