"""What only CUDA has. The gpu suite also runs tests/pytorch/test_device_*.py on the GPU."""

import contextlib
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from python_jobs import assert_fails
from pytorch.devices import DEVICE, configure_member
from pytorch.elastic_job import Job, kill_self, wait_for_killed_task
from pytorch.forks import Fork
from pytorch.test_device_backend import make_tensor, spawn
from pytorch.test_device_elastic import FAULT_STEP, call_after, check_members, train
from shoal.torch import Elastic
from shoal.torch._device.elastic import DeviceCollectives
from torch import nn

# ---- Elastic ----


def test_member_with_a_broken_context_exits_and_is_replaced():
    def break_context(member):
        """The failed assertion in this kernel is reported by a later call, inside commit()."""
        values, index = torch.zeros(1, device=DEVICE), torch.tensor([5], device=DEVICE)
        call_after(DeviceCollectives, "begin_commit", lambda: values[index])

    with contextlib.closing(Job(3, 3)) as job:
        members = job.start_all(lambda group: train(group, {0: break_context}))
        task = Fork.wait_for_failure(members, 1)
        members[task] = job.start(task, train)
        assert sorted(check_members(members)) == [[], [FAULT_STEP], [FAULT_STEP]]


def test_abort_ends_a_kernel_that_the_program_waits_for():
    def synchronize_in_backward(member):
        def synchronize(_gradient):
            member.group.send(b"", 2)
            torch.cuda.synchronize()

        if member.group.size == 3:
            member.model[0].weight.register_hook(
                lambda gradient: synchronize(gradient) if member.group.size == 3 else None
            )

    def die_once_kernels_run(member):
        for rank in 0, 1:
            member.group.receive(bytearray(), rank)
        kill_self()

    faults = {0: synchronize_in_backward, 1: synchronize_in_backward, 2: die_once_kernels_run}
    with contextlib.closing(Job(3, 2)) as job:
        members = job.start_all(lambda group: train(group, faults))
        del members[wait_for_killed_task(members)]
        assert check_members(members) == [[FAULT_STEP]] * 2


def test_abort_ends_a_call_that_is_opening_connections():
    """With lazy connections, the first allreduce blocks the host until all members make it."""

    def run_member(group):
        os.environ["NCCL_RUNTIME_CONNECT"] = "1"
        if group.member == 2:
            call_after(DeviceCollectives, "begin_commit", kill_self)
        return train(group)

    with contextlib.closing(Job(3, 2)) as job:
        members = job.start_all(run_member)
        del members[wait_for_killed_task(members)]
        assert check_members(members) == [[0]] * 2


def test_members_that_share_a_gpu_get_the_error_of_nccl():
    def run_member(group):
        configure_member()
        del os.environ["NCCL_HOSTID"]
        model = nn.Linear(1, 1, device=DEVICE)
        with Elastic(model, torch.optim.SGD(model.parameters()), group=group) as elastic:
            elastic.sync()
            return group.size

    with contextlib.closing(Job(2, 1)) as job:
        results = [member.get_result() for member in job.start_all(run_member)]
    results.remove(1)
    assert "Duplicate GPU" in results[0].message


def test_gloo_takes_cuda_tensors():
    def run_member(group):
        call_after(nn.Sequential, "to", lambda: os.environ.update(SHOAL_DEVICE_BACKEND="gloo"))
        return train(group)

    with contextlib.closing(Job(2, 2)) as job:
        assert check_members(job.start_all(run_member)) == [[], []]


def test_model_must_stay_on_one_device():
    def run_member():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        elastic = Elastic(model, optimizer)
        model[0].to(DEVICE)
        with assert_fails("FAILED_PRECONDITION", "moved from cpu to cuda:0"):
            elastic.sync()
        with assert_fails("INVALID_ARGUMENT", "on cpu and cuda:0"):
            Elastic(model, optimizer)

    assert Fork(run_member).get_result() is None


# ---- The backend ----


def test_backend_takes_cpu_and_cuda_tensors_and_a_device_id():
    def run_member(rank):
        dist.all_reduce(on_host := torch.ones(1))
        with dist._coalescing_manager(device=DEVICE, async_ops=True) as manager:
            dist.all_reduce(first := make_tensor(1))
            dist.all_reduce(second := make_tensor(rank))
        manager.wait()
        return on_host.item(), first.item(), second.item()

    members = spawn(run_member, 2, device_id=torch.device("cuda", 0))
    assert [member.get_result() for member in members] == [(2, 2, 1)] * 2


def test_gloo_backend_takes_cpu_and_cuda_tensors(monkeypatch):
    def run_member(_rank):
        dist.all_reduce(on_host := torch.ones(1))
        dist.all_reduce(on_device := make_tensor(1))
        return on_host.item(), on_device.item()

    monkeypatch.setattr("pytorch.devices.IS_CUDA", False)
    assert [member.get_result() for member in spawn(run_member, 2)] == [(2, 2)] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_loss_in_mid_kernel_is_raised_before_the_result_is_used(is_async):
    def run_member(rank):
        dist.all_reduce(total := make_tensor(1))
        assert total.item() == 3
        if rank == 2:
            dist.all_reduce(torch.ones(1))
            kill_self()
        with assert_fails("UNAVAILABLE", "member 2"):
            if work := dist.all_reduce(total, async_op=is_async):
                work.wait()
            dist.all_reduce(torch.ones(1))
            total.item()

    *survivors, _ = spawn(run_member, 3)
    assert [member.get_result() for member in survivors] == [None] * 2


def test_late_member_times_out():
    def run_member(rank):
        dist.all_reduce(total := make_tensor(1))
        assert total.item() == 2
        if rank == 1:
            signal.pause()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        with assert_fails("DEADLINE_EXCEEDED", "NCCL call"):
            dist.all_reduce(total)
            total.item()
        raise SystemExit(3)

    assert spawn(run_member, 2)[0].get_exit_status() == 3
