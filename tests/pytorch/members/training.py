"""Run by test_backend.py on every member of a job of size 3."""

import copy
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

SIZE = 3
WIDTHS = [16, 400]  # Buckets that are reduced synchronously, and asynchronously.


@pytest.fixture(scope="module", autouse=True)
def started_autograd():
    """Runs the process's first backward pass before any torch.compile.

    Without a GPU, Dynamo registers eight fake CUDA devices. Autograd would then start a thread for
    each, and those threads can fail an internal assertion and abort the process.
    """
    torch.ones((), requires_grad=True).backward()


def make_model(width=16):
    torch.manual_seed(0)
    layers = nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)
    return nn.Sequential(*layers).double()


def compute_gradients(model, batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def make_batches():
    """Returns enough batches for DDP to rebuild its buckets."""
    return torch.randn(4, SIZE * 4, 8, generator=torch.Generator().manual_seed(1)).double()


def assert_equal_on_all_ranks(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor) and first.any()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 0.001},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ],
    ids=str,
)
def test_ddp_matches_a_single_process(rank, options, width):
    reference, model = make_model(width), make_model(width)
    model[0].bias.data += rank  # DDP broadcasts rank 0's parameters at the start.
    model = DistributedDataParallel(model, **options)
    for batch in make_batches():
        torch.testing.assert_close(
            compute_gradients(model, batch[rank::SIZE]), compute_gradients(reference, batch)
        )


@pytest.mark.parametrize("width", WIDTHS)
def test_compiled_ddp(rank, width):
    reference = make_model(width)
    model = torch.compile(DistributedDataParallel(make_model(width)), backend="eager")
    for batch in make_batches():
        torch.testing.assert_close(
            compute_gradients(model, batch[rank::SIZE]), compute_gradients(reference, batch)
        )


def test_compiled_function_with_collectives():
    @torch.compile(backend="eager")
    def reduce_twice(value):
        dist.all_reduce(value)
        dist.barrier()
        dist.all_reduce(value, async_op=True).wait()
        return value + 1

    assert reduce_twice(torch.ones(1)) == SIZE**2 + 1


def test_ddp_with_sparse_gradients(rank):
    reference = nn.Embedding.from_pretrained(
        torch.arange(20.0).view(10, 2), freeze=False, sparse=True
    )
    model = DistributedDataParallel(copy.deepcopy(reference))
    ids = torch.tensor([1, 1, 2, 7, 1, 9])
    for _ in range(3):
        (actual,), (expected,) = (
            compute_gradients(model, ids[rank::SIZE]),
            compute_gradients(reference, ids),
        )
        assert actual.is_sparse
        torch.testing.assert_close(actual.to_dense(), expected.to_dense())


def test_ddp_with_uneven_inputs(rank):
    model = DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        for batch in make_batches()[: rank + 1]:
            compute_gradients(model, batch)
            optimizer.step()
    assert_equal_on_all_ranks(model.module[0].weight)


@pytest.mark.parametrize("width", WIDTHS)
def test_ddp_with_communication_hooks(rank, width):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    for hook in (None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook):
        model = DistributedDataParallel(make_model(width))
        model.register_comm_hook(*hook)
        for batch in make_batches():
            assert_equal_on_all_ranks(compute_gradients(model, batch[rank::SIZE])[2])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_failed_allreduce_is_raised_by_backward_and_does_not_crash(rank, width):
    model = DistributedDataParallel(make_model(width + rank), init_sync=False)
    with pytest.raises(RuntimeError, match="calls differ"):
        compute_gradients(model, make_batches()[0])


@pytest.mark.parametrize("shape", [(SIZE,), (1, SIZE), (SIZE, 1)])
def test_fsdp2_matches_a_single_process(rank, shape):
    reference, model = make_model(), make_model()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    for batch in make_batches()[:2]:
        actual = [
            gradient.full_tensor() for gradient in compute_gradients(model, batch[rank::SIZE])
        ]
        torch.testing.assert_close(actual, compute_gradients(reference, batch))


def test_fsdp2_with_a_custom_divide_factor(rank):
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (SIZE,)))
    model.set_gradient_divide_factor(SIZE * 4)
    batch = make_batches()[0]
    actual = [
        gradient.full_tensor() * 4 for gradient in compute_gradients(model, batch[rank::SIZE])
    ]
    torch.testing.assert_close(actual, compute_gradients(make_model(), batch))


def test_dtensor():
    mesh = init_device_mesh("cpu", (SIZE,))
    left, right = torch.arange(42.0).view(7, 6), torch.arange(30.0).view(6, 5)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(right, mesh, [Shard(0)])
    for placement in (Shard(0), Shard(1), Replicate()):
        product = product.redistribute(mesh, [placement])
        assert torch.equal(product.full_tensor(), left @ right)


def test_a_distributed_checkpoint(rank):
    directory = [tempfile.mkdtemp() if rank == 0 else None]
    dist.broadcast_object_list(directory)
    mesh = init_device_mesh("cpu", (SIZE,))
    value = torch.arange(42.0).view(7, 6)
    state = {"value": distribute_tensor(value, mesh, [Shard(0)])}
    for save in (checkpoint.save, lambda *a, **k: checkpoint.async_save(*a, **k).result()):
        save(state, checkpoint_id=directory[0])
        loaded = {"value": distribute_tensor(value * 0, mesh, [Shard(1)])}
        checkpoint.load(loaded, checkpoint_id=directory[0])
        assert torch.equal(loaded["value"].full_tensor(), value)
        dist.barrier()
    if rank == 0:
        shutil.rmtree(directory[0])
