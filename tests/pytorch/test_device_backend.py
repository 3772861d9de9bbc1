"""The calls that the torch.distributed backend hands to a device group."""

import copy
import os
import re
import signal

import pytest
import shoal
import torch
import torch.distributed as dist
from polling import wait_until
from python_jobs import assert_fails
from pytorch.devices import DEVICE, configure_member
from pytorch.forks import Fork
from shoal.torch._device import collectives
from shoal.torch._device.backends import GlooBackend
from task_servers import reserve_address
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def spawn(function, size, **options):
    """Forks members that call `function(rank)` in a process group with the backend "shoal"."""
    address = reserve_address().replace("127.0.0.1", "localhost")

    def run_member(rank):
        configure_member()
        dist.init_process_group("shoal", f"tcp://{address}", rank=rank, world_size=size, **options)
        return function(rank)

    return [Fork(run_member, rank) for rank in range(size)]


def make_tensor(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def check_collectives(rank):
    dist.all_reduce(total := make_tensor(rank))
    assert total.tolist() == [3]
    dist.all_reduce(maximum := make_tensor(rank), dist.ReduceOp.MAX, async_op=True).wait()
    assert maximum.tolist() == [2]
    assert dist.broadcast(make_tensor(rank), 1, async_op=True).get_future().wait()[0].item() == 1
    dist.all_gather(blocks := [make_tensor(0) for _ in range(3)], make_tensor(rank))
    assert torch.cat(blocks).tolist() == [0, 1, 2]
    dist.all_gather_into_tensor(gathered := make_tensor(0, 0, 0), make_tensor(rank))
    dist.reduce_scatter_tensor(block := make_tensor(0), gathered)
    assert block.tolist() == [3 * rank]
    dist.all_to_all_single(exchanged := make_tensor(0, 0, 0), gathered + 10 * rank)
    assert exchanged.tolist() == [rank, 10 + rank, 20 + rank]
    dist.all_to_all_single(exchanged.zero_(), gathered, [1] * 3, [1] * 3, async_op=True).wait()
    assert exchanged.tolist() == [rank] * 3
    dist.gather(make_tensor(2 * rank), blocks if rank == 0 else None)
    dist.scatter(block, blocks if rank == 0 else None)
    dist.reduce(block, 1)
    assert rank != 1 or block.tolist() == [6]
    assert functional.all_reduce(make_tensor(rank), "sum", dist.group.WORLD).tolist() == [3]
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": index} for index in range(3)]
    dist.barrier()


def check_messages(rank):
    """Rank 1 takes no part in the first message, which precedes all collectives."""
    if rank == 2:
        dist.send(make_tensor(7), 0)
    elif rank == 0:
        with assert_fails("UNIMPLEMENTED", "requires src"):
            dist.recv(make_tensor(0))
        dist.recv(message := make_tensor(0), 2)
        assert message.tolist() == [7]

    sent = torch.full((1 << 22,), rank, device=DEVICE)
    received = torch.empty_like(sent)
    ring = [
        dist.P2POp(dist.isend, sent, (rank + 1) % 3),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3),
    ]
    if DEVICE.type == "cpu" and rank == 0:
        ring.reverse()  # Gloo has no batches, so each pair connects in turn.
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.unique().tolist() == [(rank - 1) % 3]


def test_calls():
    def run_member(rank):
        check_messages(rank)
        check_collectives(rank)
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(total := make_tensor(rank + 1), group=pair)
            assert total.tolist() == [4]
        assert dist.group.WORLD.collectives.device_calls._device_groups[None].is_connected
        dist.barrier()
        dist.destroy_process_group()

    assert [member.get_result() for member in spawn(run_member, 3)] == [None] * 3


def shard_model(model):
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard_model])
def test_training_matches_one_process(wrap):
    def train(model, inputs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

    def run_member(rank):
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2)).to(DEVICE)
        inputs = torch.randn(16, 8, device=DEVICE)
        model = wrap(copy.deepcopy(reference))
        train(reference, inputs)
        train(model, inputs.chunk(2)[rank])
        torch.testing.assert_close(model(inputs), reference(inputs))

    assert [member.get_result() for member in spawn(run_member, 2)] == [None] * 2


@pytest.mark.parametrize("call_count", [0, 3])
def test_loss_ends_a_call_and_is_named(call_count):
    """With NCCL, the survivors wait in item(), and must not get the aborted call's result."""

    def run_member(rank):
        for _ in range(call_count):
            dist.all_reduce(total := make_tensor(1))
            assert total.item() == 3
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(total := make_tensor(1))
            total.item()
        assert isinstance(caught.value, shoal.Error)
        return caught.value.message

    *survivors, _ = spawn(run_member, 3)
    for survivor in survivors:
        assert re.search("member 2 .*pid", survivor.get_result())


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "left"])
def test_departure_during_a_call_interrupts_the_program(is_killed):
    """The program is in no call of the backend, as when it waits for a CUDA stream."""

    def run_member(rank):
        GlooBackend.is_stream_ordered = True
        collectives._DRAIN_SECONDS = 0.1
        dist.all_reduce(total := make_tensor(1))
        assert total.item() == 2
        if rank == 1:
            dist.group.WORLD.group.receive(bytearray(), 0)
            return os.kill(os.getpid(), signal.SIGKILL) if is_killed else None
        with assert_fails("UNAVAILABLE", "member 1"):
            dist.all_reduce(total, async_op=True)
            dist.group.WORLD.group.send(b"", 1)
            wait_until(lambda: False, "the error is raised")
        with assert_fails("UNAVAILABLE", "member 1"):
            dist.all_reduce(total)
        return "interrupted"

    assert spawn(run_member, 2)[0].get_result() == "interrupted"
