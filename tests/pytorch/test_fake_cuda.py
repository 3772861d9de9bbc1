"""Creates and aborts PyTorch's real NCCL group, over the fake runtime of fake_cuda.c."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from python_jobs import assert_fails, make_python_command, run_command
from pytorch.elastic_job import kill_self
from pytorch.test_device_backend import spawn


def run_member(rank, is_async):
    """Each rank uses a GPU other than the one that PyTorch would derive from the rank."""
    total = torch.empty(1, device=torch.device("cuda", 1 - rank))
    dist.all_reduce(total)
    dist.barrier()
    if rank == 1:
        dist.all_reduce(torch.ones(1))
        kill_self()
    with assert_fails("UNAVAILABLE", "member 1"):
        if work := dist.all_reduce(total, async_op=is_async):
            work.wait()
        dist.all_reduce(torch.ones(1))
        total.item()
    return "interrupted"


def check_loss(is_async):
    survivor, _ = spawn(lambda rank: run_member(rank, is_async), 2)
    assert survivor.get_result() == "interrupted"


def test_nccl_group_connects_and_is_aborted_after_a_loss(tmp_path):
    library = tmp_path / "libcuda.so.1"
    source = Path(__file__).with_name("fake_cuda.c")
    options = ["-std=gnu23", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    run_command([os.environ.get("CC", "cc"), *options, source, "-o", library])
    program = "from pytorch.test_fake_cuda import check_loss; check_loss(False); check_loss(True)"
    env = {"LD_PRELOAD": str(library), "SHOAL_TEST_DEVICE": "cuda"}
    run_command(make_python_command(program), env=env)
