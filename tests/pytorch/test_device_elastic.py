"""shoal.torch.Elastic over a device group, compared with the same training in a single process."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest
import shoal
import torch
from polling import wait_until
from python_jobs import TIMEOUT_SECONDS, assert_fails
from pytorch.devices import DEVICE, IS_CUDA, configure_member
from pytorch.elastic_job import Job, kill_self, wait_for_killed_task
from pytorch.forks import Fork
from shoal.torch import Elastic
from shoal.torch._device import elastic as device_elastic
from shoal.torch._device import transport
from shoal.torch._device.elastic import Session
from shoal.torch._device.store import ReplicatedStore
from shoal.torch._transport import HostTransport
from torch import nn
from torch.utils.data import DataLoader

STEP_COUNT, FAULT_STEP = 6, 3
INPUTS = torch.randn(24, 8, generator=torch.Generator().manual_seed(1)).double()


class StepCounter(nn.Module):
    """Has a buffer that a discarded step must not change."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        self.count += 1
        return inputs.tanh()


class Member:
    """Trains a model whose first layer is in one gradient bucket, and the rest in another."""

    def __init__(self, group, width=400):
        configure_member()
        torch.manual_seed(group.member)
        self.group = group
        self.model = nn.Sequential(
            nn.Linear(8, width), StepCounter(), nn.Linear(width, width), nn.Linear(width, 1)
        ).to(DEVICE, torch.float64)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, fused=True)
        self.elastic = Elastic(self.model, self.optimizer, group=group)
        self.discarded_steps = []

    def run_step(self, before_forward=lambda: None):
        self.elastic.sync()
        before_forward()
        step = self.elastic.progress.step
        inputs = INPUTS.to(DEVICE).chunk(self.group.size)[self.group.rank] * (1 + step % 3)
        self.optimizer.zero_grad(set_to_none=step % 2 == 0)
        (self.model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
        if self.elastic.commit():
            self.optimizer.step()
        else:
            assert all(parameter.grad is None for parameter in self.model.parameters())
            self.discarded_steps.append(step)

    def get_state(self):
        return {name: value.cpu() for name, value in self.model.state_dict().items()}


def train(group, faults=None):
    """Returns (final state, discarded steps). `faults` maps a member id to a function that takes
    the Member, and is called in the first attempt at FAULT_STEP."""
    member = Member(group)
    inject_fault = (faults or {}).get(group.member)

    def before_forward():
        if inject_fault and member.elastic.progress.step == FAULT_STEP:
            inject_fault(member)

    with member.elastic:
        while member.elastic.progress.step < STEP_COUNT:
            member.run_step(before_forward)
    return member.get_state(), member.discarded_steps


@functools.cache
def get_undisturbed_state():
    return Fork(lambda: train(shoal.Group())).get_result()[0]


def check_members(members):
    """Asserts that `members` end as an undisturbed run does, and returns their discarded steps."""
    states, discarded_steps = zip(*(member.get_result() for member in members), strict=True)
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    torch.testing.assert_close(states[0], get_undisturbed_state())
    return list(discarded_steps)


@pytest.fixture
def job():
    with contextlib.ExitStack() as stack:
        yield lambda *sizes, **options: stack.enter_context(
            contextlib.closing(Job(*sizes, **options))
        )


def call_after(owner, name, function):
    """Makes the method `name` of the class `owner` call `function` before it returns."""
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        result = original(*arguments, **keywords)
        function()
        return result

    setattr(owner, name, wrapper)


# ---- Faults ----


def kill_in_forward(member):
    member.model[2].register_forward_hook(kill_self)


def kill_in_backward(member):
    member.model[3].weight.register_hook(kill_self)


def kill_in_allreduce(member):
    """Dies in the first bucket's allreduce, which must start during the backward pass."""
    member.elastic.commit = pytest.fail
    call_after(Session, "start_allreduce", kill_self)


def kill_in_vote(_member):
    """Dies once its device work has succeeded, so the survivors have the complete sums."""

    def kill_when_idle(_group, device_group):
        wait_until(lambda: device_group.call(lambda backend: backend.is_idle()), "the calls end")
        kill_self()

    device_elastic.agree_on_completion = kill_when_idle


def kill_before_connecting(_member):
    Session.__init__ = kill_self


def kill_while_connecting(_member):
    """Dies once it has a peer's address, so the others are inside the backend's initialization."""
    call_after(ReplicatedStore, "get", kill_self)


def leave_in_backward(member):
    def leave(_gradient):
        member.group.close()
        kill_self()

    member.model[0].weight.register_hook(leave)


# ---- Losing members ----


@pytest.mark.parametrize(
    ("fault", "lost_id"),
    [
        (kill_in_forward, 0),
        (kill_in_backward, 2),
        (kill_in_allreduce, 1),
        (kill_in_vote, 0),
        (leave_in_backward, 1),
    ],
)
def test_step_that_loses_a_member_is_repeated(job, fault, lost_id):
    members = job(3, 2).start_all(lambda group: train(group, {lost_id: fault}))
    del members[wait_for_killed_task(members)]
    assert check_members(members) == [[FAULT_STEP]] * 2


@pytest.mark.parametrize(
    ("fault", "lost_id"), [(kill_before_connecting, 0), (kill_while_connecting, 2)]
)
def test_loss_while_the_next_group_is_created(job, fault, lost_id):
    members = job(4, 2).start_all(lambda group: train(group, {3: kill_in_forward, lost_id: fault}))
    for _ in range(2):
        del members[wait_for_killed_task(members)]
    assert check_members(members) == [[FAULT_STEP]] * 2


def test_survivors_finish_while_a_member_is_frozen(job):
    context = multiprocessing.get_context("fork")
    frozen_pid, finished = context.Value("i", 0), context.Semaphore(0)

    def freeze(_gradient):
        frozen_pid.value = os.getpid()
        os.kill(os.getpid(), signal.SIGSTOP)

    def run_member(group):
        result = train(group, {1: lambda member: member.model[0].weight.register_hook(freeze)})
        finished.release()
        return result

    members = job(3, 2, heartbeat_timeout=2).start_all(run_member)
    assert finished.acquire(timeout=TIMEOUT_SECONDS) and finished.acquire(timeout=TIMEOUT_SECONDS)
    os.kill(frozen_pid.value, signal.SIGKILL)
    del members[wait_for_killed_task(members)]
    assert check_members(members) == [[FAULT_STEP]] * 2


def test_one_member_is_removed_if_the_device_group_fails_without_a_loss(job):
    def fail_device_group(member):
        member.elastic._collectives._session.device_group.fail(RuntimeError("injected failure"))

    members = job(2, 1).start_all(lambda group: train(group, {1: fail_device_group}))
    results = [member.get_result() for member in members]
    (error,) = (result for result in results if isinstance(result, shoal.Error))
    ((state, discarded_steps),) = (result for result in results if result is not error)
    assert "member 1 cannot use" in error.message and "injected failure" in error.message
    assert discarded_steps == [FAULT_STEP]
    torch.testing.assert_close(state, get_undisturbed_state())


# ---- Gaining members ----


def train_with_device_transfers(group, faults):
    """Fails if any of the state's tensors passes through the host transport."""
    transport.HostTransport = lambda _group: None
    transport._CHUNK_BYTES = 1 << 20  # Less than the largest parameter.
    return train(group, faults)


def kill_while_sending_state(_member):
    def arm():
        call_after(Session, "start_broadcast", kill_self)

    call_after(HostTransport, "send_bytes", arm)


@pytest.mark.parametrize("is_sender_lost", [False, True])
def test_replacement_gets_the_state_from_device_to_device(job, is_sender_lost):
    faults = {2: kill_in_backward} | ({0: kill_while_sending_state} if is_sender_lost else {})
    run_member = functools.partial(train_with_device_transfers, faults=faults)
    elastic_job = job(3, 3)
    members = elastic_job.start_all(run_member)
    for _ in faults:
        task = wait_for_killed_task(members)
        members[task] = elastic_job.start(task, run_member)
    check_members(members)


def test_state_passes_through_the_host_if_the_device_transfer_fails(job):
    def run_member(group):
        def fail_once(session, tensor, root):
            Session.start_broadcast = start_broadcast
            session.device_group.fail(RuntimeError("injected failure"))

        start_broadcast, Session.start_broadcast = Session.start_broadcast, fail_once
        return train(group)

    assert check_members(job(2, 2).start_all(run_member)) == [[], []]


def measure_resources():
    gc.collect()
    tensor_count = sum(type(value) is torch.Tensor for value in gc.get_objects())
    return {
        "file descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "tensors": tensor_count,
        "device bytes": torch.cuda.memory_allocated() if IS_CUDA else 0,
    }


def test_100_view_changes_leak_nothing(job):
    """Member 0 stays, while the other task joins 50 times and fails in the middle of a step."""
    elastic_job = job(2, 1)
    cycle_count, baseline_cycle = 50, 5
    measured = multiprocessing.get_context("fork").Semaphore(0)

    def wait_until_released():
        wait_until(
            lambda: all(thread.name != "shoal-device" for thread in threading.enumerate()),
            "the device groups are released",
        )

    def run_survivor(group):
        member = Member(group, width=8)
        first_epoch = group.epoch
        for cycle in range(1, cycle_count + 2):
            while len(member.discarded_steps) < cycle:
                member.run_step()
                group.barrier()  # Announces a pending join.
            if cycle == baseline_cycle:
                wait_until_released()
                baseline = measure_resources()
            measured.release()
        wait_until_released()
        wait_until(
            lambda: all(count <= baseline[name] for name, count in measure_resources().items()),
            f"no more is in use than {baseline}; now {measure_resources()}",
            20,
        )
        return group.epoch - first_epoch

    def run_visitor(group):
        for attempt in range(1, cycle_count + 2):
            member = Member(group, width=8)
            member.run_step()
            group.barrier()
            member.elastic.sync()
            group.abort()
            member.elastic.close()
            group.close()
            assert measured.acquire(timeout=TIMEOUT_SECONDS)
            if attempt <= cycle_count:
                group = elastic_job.open_group(1, attempt)

    survivor, visitor = elastic_job.start(0, run_survivor), elastic_job.start(1, run_visitor)
    assert visitor.get_result() is None
    assert survivor.get_result() >= 2 * cycle_count


# ---- Training features ----


def test_grad_scaler_skips_an_overflow_on_all_members(job):
    """Rank 1 never has a batch, and rank 0's gradients overflow in the second step."""

    def run_member(group):
        configure_member()
        torch.manual_seed(group.member)
        model = nn.Linear(8, 3).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64)
        with Elastic(model, optimizer, scaler, group=group) as elastic:
            for step in range(3):
                elastic.sync()
                elastic.weigh(1 - group.rank)
                optimizer.zero_grad()
                if group.rank == 0:
                    with torch.autocast(DEVICE.type, torch.float16):
                        loss = model(INPUTS.float().to(DEVICE)).square().mean()
                    scaler.scale(loss * (1e30 if step == 1 else 1)).backward()
                assert elastic.commit()
                scaler.step(optimizer)
                scaler.update()
        return model.weight.tolist(), scaler.get_scale(), int(optimizer.state[model.bias]["step"])

    expected = Fork(lambda: run_member(shoal.Group())).get_result()
    assert expected[1:] == (32, 2)
    assert [member.get_result() for member in job(2, 2).start_all(run_member)] == [expected] * 2


@pytest.mark.parametrize("has_device_group", [True, False])
def test_metric_is_reduced_before_commit_while_a_member_has_no_batch(job, has_device_group):
    """If rank 0 sent a bucket during backward, it would wait for rank 1 to commit."""

    def run_member(group):
        configure_member()
        device = DEVICE if has_device_group else torch.device("cpu")
        if not has_device_group:
            del os.environ["SHOAL_DEVICE_BACKEND"]
        model = nn.Sequential(nn.Linear(8, 400), nn.Linear(400, 400)).to(device, torch.float64)
        elastic = Elastic(model, torch.optim.SGD(model.parameters()), group=group)

        def run_step(batches):
            for batch in batches:
                model(batch.to(device)).sum().backward()
            if device.type == "cuda":
                torch.cuda.synchronize()
            group.allreduce(batch_count := torch.tensor([len(batches)]))
            assert elastic.commit()
            return batch_count.item()

        with elastic:
            counts = [
                run_step([batch.data for batch in batches])
                for loader in (DataLoader(INPUTS, 8), iter(INPUTS.chunk(3)))
                for batches in elastic.steps(loader, 2)
            ]
            elastic.sync()
            elastic.weigh(1 - group.rank)
            return [*counts, run_step([INPUTS][group.rank :])]

    members = job(2, 2).start_all(run_member)
    assert [member.get_result() for member in members] == [[2, 1, 2, 1, 1]] * 2


def test_unknown_device_backend_is_refused():
    def create_elastic():
        model = nn.Linear(1, 1)
        with assert_fails("INVALID_ARGUMENT", "SHOAL_DEVICE_BACKEND is 'mpi'"):
            Elastic(model, torch.optim.SGD(model.parameters()))

    assert Fork(create_elastic, env={"SHOAL_DEVICE_BACKEND": "mpi"}).get_result() is None
