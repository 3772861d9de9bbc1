"""Times torch.distributed's collectives and DDP's steps on Shoal and on Gloo."""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable

import torch
import torch._dynamo  # Optimizers import this on first use, which would take each member seconds.
import torch.distributed as dist
from shoal.torch import Elastic
from timing import (
    KIB,
    MIB,
    Loop,
    format_ratio,
    format_size,
    format_time,
    make_loop,
    print_heading,
    print_mean,
    print_row,
    time_interleaved,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

SIZES = [8, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB]
OTHER_SIZES = [64, 64 * KIB, MIB, 25 * MIB]
MODELS = {"Small": [64, 128, 128, 10], "Middle": [784, 512, 512, 10], "Large": [1024] * 7 + [10]}
BATCH = 32  # Per member.
STEP_BATCH_SECONDS = 0.08

Groups = dict[str, dist.ProcessGroup]
Table = dict[str, list[dict[str, float]]]  # By row name: for each case, the time per backend.


def reduce_max(value: float) -> float:
    dist.all_reduce(tensor := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return tensor.item()


def time_on_both(groups: Groups, call: Callable[..., object]) -> dict[str, float]:
    loops = {name: make_loop(functools.partial(call, group=groups[name])) for name in groups}
    return time_interleaved(loops, reduce_max)


def time_allreduce(groups: Groups, sizes: list[int]) -> Table:
    calls = (functools.partial(dist.all_reduce, torch.zeros(size // 4)) for size in sizes)
    return {"all_reduce": [time_on_both(groups, call) for call in calls]}


def run_round_trip(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    rank = dist.get_rank()
    if rank ^ 1 < dist.get_world_size():
        for transfer in (dist.recv, dist.send) if rank % 2 else (dist.send, dist.recv):
            transfer(tensor, rank ^ 1, group)


def make_other_calls(size_bytes: int) -> dict[str, Callable[..., object]]:
    """`size_bytes` is the size of the largest buffer or list of buffers."""
    size, is_root = dist.get_world_size(), dist.get_rank() == 0
    whole, other = torch.zeros(2, size_bytes // 4 // size * size)
    block = torch.zeros(len(whole) // size)
    blocks = list(whole.chunk(size))
    bind = functools.partial
    return {
        "broadcast": bind(dist.broadcast, whole, 0),
        "reduce": bind(dist.reduce, whole, 0),
        "all_gather": bind(dist.all_gather, blocks, block),
        "all_gather_single": bind(dist.all_gather_single, whole, block),
        "reduce_scatter": bind(dist.reduce_scatter, block, blocks),
        "reduce_scatter_single": bind(dist.reduce_scatter_single, block, whole),
        "all_to_all_single": bind(dist.all_to_all_single, other, whole),
        "gather": bind(dist.gather, block, blocks if is_root else None, 0),
        "scatter": bind(dist.scatter, block, blocks if is_root else None, 0),
        "send, recv": bind(run_round_trip, whole),
    }


def time_others(groups: Groups, sizes: list[int]) -> Table:
    table: Table = {}
    for size in sizes:
        for name, call in make_other_calls(size).items():
            table.setdefault(name, []).append(time_on_both(groups, call))
    return table | {"barrier": [time_on_both(groups, dist.barrier)]}


def make_model(widths: list[int]) -> nn.Module:
    torch.manual_seed(0)
    layers = ((nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def make_loops(groups: Groups, widths: list[int], bucket_views: bool) -> dict[str, Loop]:
    inputs, labels = torch.randn(BATCH, widths[0]), torch.randint(widths[-1], (BATCH,))

    def make_training_loop(model: nn.Module, is_elastic: bool = False) -> Loop:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        elastic = Elastic(model, optimizer, group=groups["Shoal"].group) if is_elastic else None

        def step() -> None:
            if elastic:
                elastic.sync()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            if not elastic or elastic.commit():
                optimizer.step()

        loop = make_loop(step)
        loop(2)  # DDP rebuilds its buckets in the second step.
        return loop

    ddp = functools.partial(DistributedDataParallel, gradient_as_bucket_view=bucket_views)
    no_communication = ddp(make_model(widths))
    no_communication.register_comm_hook(None, noop_hook)
    return {
        **{
            name: make_training_loop(ddp(make_model(widths), process_group=groups[name]))
            for name in groups
        },
        "Elastic": make_training_loop(make_model(widths), is_elastic=True),
        "Nothing": make_training_loop(no_communication),
    }


def time_steps(groups: Groups, bucket_views: bool) -> Table:
    return {
        name: [
            time_interleaved(
                make_loops(groups, widths, bucket_views), reduce_max, STEP_BATCH_SECONDS
            )
        ]
        for name, widths in MODELS.items()
    }


def run_on_members(size: int, measure: Callable[[Groups], Table]) -> Table:
    """Runs `measure` on `size` members, forked so that they need not import PyTorch again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_member(rank: int, directory: str) -> None:
        dist.init_process_group("shoal", f"file://{directory}/store", rank=rank, world_size=size)
        table = measure({"Shoal": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")})
        dist.destroy_process_group()
        if rank == 0:
            sender.send(table)

    with tempfile.TemporaryDirectory() as directory:
        members = [
            context.Process(target=run_member, args=(rank, directory)) for rank in range(size)
        ]
        for process in members:
            process.start()
        for process in members:
            process.join()
    if any(process.exitcode for process in members):
        sys.exit("a member failed")
    return receiver.recv()


def compute_ratios(cases: list[dict[str, float]]) -> list[float]:
    return [case["Gloo"] / case["Shoal"] for case in cases]


def compare_allreduce(member_counts: list[int], sizes: list[int] | None) -> None:
    sizes = sizes or SIZES
    print_heading("all_reduce, microseconds", "Members", "Backend", *map(format_size, sizes))
    ratios = []
    for members in member_counts:
        (cases,) = run_on_members(members, functools.partial(time_allreduce, sizes=sizes)).values()
        for name in cases[0]:
            print_row(members, name, *(format_time(case[name]) for case in cases))
        print_row(members, "Ratio", *map(format_ratio, compute_ratios(cases)))
        ratios += compute_ratios(cases)
    print_mean("all_reduce", ratios)


def compare_others(member_counts: list[int], sizes: list[int] | None) -> None:
    sizes = sizes or OTHER_SIZES
    title = f"Gloo's time divided by Shoal's, with {' and '.join(map(str, member_counts))} members"
    print_heading(title, "Call", *map(format_size, sizes))
    tables = [run_on_members(n, functools.partial(time_others, sizes=sizes)) for n in member_counts]
    ratios = []
    for name in tables[0]:
        rows = [compute_ratios(table[name]) for table in tables]
        print_row(name, *(", ".join(map(format_ratio, case)) for case in zip(*rows, strict=True)))
        ratios += itertools.chain(*rows)
    print_mean("The other collectives", ratios)


def compare_steps(member_counts: list[int], _sizes: object, bucket_views: bool = False) -> None:
    title = f"Training steps, microseconds, gradient_as_bucket_view={bucket_views}"
    names = ["Gloo", "Shoal", "Elastic", "Nothing"]
    print_heading(title, "Members", "Model", *names, "Gloo / Shoal", "Elastic / Shoal")
    ratios = []
    for members in member_counts:
        table = run_on_members(members, functools.partial(time_steps, bucket_views=bucket_views))
        for model, (case,) in table.items():
            ratios += compute_ratios([case])
            times = (format_time(case[name]) for name in names)
            print_row(
                members,
                model,
                *times,
                *map(format_ratio, [ratios[-1], case["Elastic"] / case["Shoal"]]),
            )
    print_mean("DDP", ratios)


TABLES = {
    "allreduce": compare_allreduce,
    "others": compare_others,
    "ddp": compare_steps,
    "ddp-views": functools.partial(compare_steps, bucket_views=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--members", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--sizes", type=int, nargs="+", help="in bytes")
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)  # As torchrun and `shoal run` do.
    for table in arguments.tables:
        TABLES[table](arguments.members, arguments.sizes)


if __name__ == "__main__":
    main()
