"""How a joining member warms up and receives the state."""

import functools

import pytest
import torch
from python_jobs import assert_fails
from pytorch.elastic_job import kill_self, wait_for_killed_task
from shoal import Code
from shoal.torch import Elastic
from shoal.torch._transport import HostTransport
from torch import nn

STEP_COUNT = 4


class Average:
    """An average of the weights, which starts as their alias, with tensors of unusual layouts."""

    def __init__(self, model):
        self.tensors = {
            "average": model[0].weight.detach(),
            "strided": torch.rand(4, 6)[:, ::2],
            "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "sparse": torch.rand(3).to_sparse(),
            "flags": (torch.rand(11) > 0.5)[1:],
            "scalar": torch.rand((), dtype=torch.bfloat16),
            "empty": torch.empty(0, 2),
        }

    def state_dict(self):
        return dict(self.tensors)

    def load_state_dict(self, state):
        self.tensors = state


def train(group, *, kill_member=None, on_epoch=lambda _: None):
    """Returns the final state. `kill_member` is killed in step 2."""
    torch.manual_seed(group.member)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model.register_buffer("constant", torch.rand(2), persistent=False)
    optimizer, average = torch.optim.Adam(model.parameters(), 0.1), Average(model)
    elastic = Elastic(model, optimizer, average, group=group)
    for _ in elastic.epochs(1):
        on_epoch(model)
        while elastic.progress.step < STEP_COUNT:
            elastic.sync()
            if (group.member, elastic.progress.step) == (kill_member, 2):
                kill_self()
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            if elastic.commit():
                optimizer.step()
                average.tensors["average"] = (average.tensors["average"] + model[0].weight.data) / 2
    return model.state_dict(), model.constant, optimizer.state_dict()["state"], average.tensors


def run_with_replacements(job, program, kill_count):
    members = job.start_all(program)
    for _ in range(kill_count):
        task = wait_for_killed_task(members)
        members[task] = job.start(task, program)
    results = [member.get_result() for member in members]
    torch.testing.assert_close(results[1:], [results[0]] * (len(results) - 1), rtol=0, atol=0)
    return results[0]


def halve_weights(model):
    model[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("on_epoch", [lambda _: None, halve_weights])
def test_a_joining_member_gets_exactly_the_survivors_state(job, on_epoch):
    program = functools.partial(train, on_epoch=on_epoch)
    expected = run_with_replacements(job(2, 2), program, 0)
    result = run_with_replacements(job(2, 2), functools.partial(program, kill_member=0), 1)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(("method_name", "victim"), [("send", 0), ("receive", 3)])
def test_a_transfer_survives_the_loss_of_either_side(job, method_name, victim):
    method, joiner = getattr(HostTransport, method_name), 3

    def run_member(group):
        def transfer_half(transport, tensors, member):
            if group.member == victim and joiner in group.members and len(tensors) > 2:
                method(transport, tensors[: len(tensors) // 2], member)
                kill_self()
            method(transport, tensors, member)

        setattr(HostTransport, method_name, transfer_half)
        return train(group, kill_member=2)

    expected = run_with_replacements(job(3, 3), train, 0)
    torch.testing.assert_close(run_with_replacements(job(3, 3), run_member, 2), expected)


@pytest.mark.parametrize(("seeds", "expected_seed"), [((0, 1, 2), 2), ((0, 0), 0), ((0, 1), None)])
def test_an_interrupted_first_copy_never_mixes_initializations(job, seeds, expected_seed):
    send = HostTransport.send

    def send_half(transport, tensors, member):
        if len(tensors) > 2:
            send(transport, tensors[: len(tensors) // 2], member)
            kill_self()
        send(transport, tensors, member)

    def make_model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))

    def run_member(group):
        if group.member == 0:
            HostTransport.send = send_half
        model = make_model(seeds[group.member])
        Elastic(model, torch.optim.SGD(model.parameters()), group=group)
        return model.state_dict()

    members = job(len(seeds), 1).start_all(run_member)
    del members[wait_for_killed_task(members)]
    for member in members:
        if expected_seed is None:
            assert member.get_result().code == Code.DATA_LOSS
        else:
            torch.testing.assert_close(member.get_result(), make_model(expected_seed).state_dict())


def read_memory_bytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def test_a_join_copies_the_state_on_no_member(job):
    state_bytes = 64 << 20

    def run_member(group):
        model = nn.Linear(1, 1)
        model.frozen = nn.Parameter(torch.ones(state_bytes // 4), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters())
        initial_bytes = read_memory_bytes("VmHWM")
        elastic = Elastic(model, optimizer, group=group)
        while elastic.progress.step < 2:
            elastic.sync()
            if (group.member, elastic.progress.step) == (1, 1):
                kill_self()
            elastic.commit()
        return read_memory_bytes("VmHWM") - initial_bytes

    trio = job(3, 3)
    members = trio.start_all(run_member)
    task = wait_for_killed_task(members)
    members[task] = trio.start(task, run_member)
    # The growth includes the code that a forked process maps again on first use.
    assert max(member.get_result() for member in members) < state_bytes / 2


def test_warm_up_precedes_the_join_and_has_no_effects(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters())
    random_state = torch.get_rng_state()

    def warm_up():
        model(torch.rand(4, 2)).sum().backward()
        assert model[1].num_batches_tracked == 1
        monkeypatch.delenv("WORLD_SIZE")

    monkeypatch.setenv("WORLD_SIZE", "2")  # Joining fails while this is set.
    Elastic(model, optimizer, warm_up=warm_up).close()
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    with assert_fails("FAILED_PRECONDITION", "warm_up must not"):
        Elastic(model, optimizer, warm_up=optimizer.step)
