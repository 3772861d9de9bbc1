"""Compares shoal.torch.Elastic with the same training in a single process."""

import functools
import itertools
from collections import Counter

import pytest
import torch
from python_jobs import assert_fails
from pytorch.elastic_job import kill_self, wait_for_killed_task
from shoal.torch import Elastic, Progress, Sampler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# The last batch of an epoch is too small for every member to have a shard.
SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT = 83, 16, 3
GENERATOR = torch.Generator().manual_seed(1)
INPUTS = torch.randn(SAMPLE_COUNT, 8, generator=GENERATOR).double()
DATASET = TensorDataset(torch.arange(SAMPLE_COUNT), INPUTS, INPUTS.sum(1, keepdim=True).sin())


def make_model(width=400, seed=0, middle=nn.Tanh):
    """At the default width the first layer is in one gradient bucket, and the rest in another."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, width), middle(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).double()


def make_optimizer_and_scheduler(model):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def run_backward(model, rows=slice(None)):
    model(INPUTS[rows]).square().mean().backward()


def get_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


# ---- Losing and gaining members ----


def install_kill_hook(kill_point, model, elastic):
    def after_first_bucket(_gradient):
        (request,) = elastic._collectives._requests  # Started during the backward pass.
        request.wait()
        kill_self()

    if kill_point == "forward":
        model[2].register_forward_hook(kill_self)
    elif kill_point == "backward":
        model[4].weight.register_hook(kill_self)
    elif kill_point == "between buckets":
        model[0].weight.register_hook(after_first_bucket)


def train(group, *, kill_points, log, workers=0, model_factory=make_model):
    """Trains one member, and returns (final state, discarded steps).

    `kill_points` maps a member id to the (step, kill point) at which it kills itself.
    """
    model = model_factory(seed=group.member)
    optimizer, scheduler = make_optimizer_and_scheduler(model)
    loader = DataLoader(DATASET, batch_sampler=Sampler(DATASET, BATCH_SIZE), num_workers=workers)
    elastic = Elastic(model, optimizer, scheduler, group=group)
    discarded = []
    for epoch in elastic.epochs(EPOCH_COUNT):
        if epoch > 0:
            scheduler.step()  # A joining member runs this too, on state that includes it.
        for ids, inputs, targets in elastic.batches(loader):
            step, view = elastic.progress.step, group.epoch
            if kill_points.get(group.member, (None,))[0] == step:
                install_kill_hook(kill_points[group.member][1], model, elastic)
            with log.open("a") as file:
                if elastic._gradients.weight > 0:
                    file.write(f"loaded {step}/{view} {' '.join(map(str, ids.tolist()))}\n")
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            nn.functional.mse_loss(model(inputs), targets).backward()
            if elastic.commit():
                optimizer.step()
                with log.open("a") as file:
                    file.write(f"applied {step}/{view}\n")
            else:
                discarded.append(step)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}, discarded


@functools.cache
def train_reference():
    model = make_model()
    optimizer, scheduler = make_optimizer_and_scheduler(model)
    sampler = Sampler(DATASET, BATCH_SIZE)
    for epoch in range(EPOCH_COUNT):
        sampler.set_epoch(epoch)
        for _, inputs, targets in DataLoader(DATASET, batch_sampler=sampler):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}


def assert_identical(states):
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def assert_each_sample_once_per_epoch(log):
    lines = [line.split() for line in log.read_text().splitlines()]
    applied = {fields[1] for fields in lines if fields[0] == "applied"}
    steps_per_epoch = len(Sampler(DATASET, BATCH_SIZE))
    counts = Counter(
        (int(fields[1].split("/")[0]) // steps_per_epoch, int(sample))
        for fields in lines
        if fields[1] in applied
        for sample in fields[2:]
    )
    assert counts == Counter(itertools.product(range(EPOCH_COUNT), range(SAMPLE_COUNT)))


@pytest.mark.parametrize("kill_point", ["forward", "backward", "between buckets"])
def test_survivors_repeat_the_step_that_lost_a_member(job, tmp_path, kill_point):
    log = tmp_path / "log"
    members = job(3, 2).start_all(
        functools.partial(train, kill_points={1: (8, kill_point)}, log=log)
    )
    del members[wait_for_killed_task(members)]
    states, discarded = zip(*(member.get_result() for member in members), strict=True)
    assert discarded == ([8], [8])
    assert_identical(states)
    torch.testing.assert_close(states[0], train_reference())
    assert_each_sample_once_per_epoch(log)


def replace_all(job, program):
    members = job.start_all(program)
    for _ in members:
        task = wait_for_killed_task(members)
        members[task] = job.start(task, program)
    return [member.get_result()[0] for member in members]


# The oldest member is killed each time, so the state must pass through the replacements.
KILL_POINTS = {0: (2, "forward"), 1: (6, "backward"), 2: (14, "between buckets")}


@pytest.mark.parametrize("workers", [0, 1])
def test_every_member_is_replaced_in_turn(job, tmp_path, workers):
    log = tmp_path / "log"
    program = functools.partial(train, kill_points=KILL_POINTS, log=log, workers=workers)
    states = replace_all(job(3, 3), program)
    assert_identical(states)
    torch.testing.assert_close(states[0], train_reference())
    assert_each_sample_once_per_epoch(log)


def test_buffers_stay_identical_and_exclude_discarded_steps(job, tmp_path):
    model_factory = functools.partial(make_model, middle=lambda: nn.BatchNorm1d(400))
    program = functools.partial(
        train, kill_points=KILL_POINTS, log=tmp_path / "log", model_factory=model_factory
    )
    states = replace_all(job(3, 3), program)
    assert_identical(states)
    assert states[0]["model"]["1.num_batches_tracked"] == EPOCH_COUNT * len(
        Sampler(DATASET, BATCH_SIZE)
    )
    assert states[0]["model"]["1.running_mean"].any()


def test_only_the_joining_member_fails_on_a_model_mismatch(job, tmp_path):
    program = functools.partial(train, kill_points={1: (3, "forward")}, log=tmp_path / "log")
    pair = job(2, 2)
    members = pair.start_all(program)
    task = wait_for_killed_task(members)
    mismatched = pair.start(
        task, functools.partial(program, model_factory=functools.partial(make_model, 9))
    )
    assert "(9, 8)" in mismatched.get_result().message
    members[task] = pair.start(task, program)
    torch.testing.assert_close(
        [member.get_result()[0] for member in members], [train_reference()] * 2
    )


# ---- One step ----


@pytest.fixture
def run_step(job):
    """A function that runs one step of `compute` on 3 members, and returns their gradients."""

    def run_member(compute, group):
        model = make_model()
        elastic = Elastic(model, make_optimizer_and_scheduler(model)[0], group=group)
        elastic.sync()
        compute(model, elastic, group.rank)
        assert elastic.commit()
        return get_gradients(model)

    return lambda compute: [
        fork.get_result() for fork in job(3, 3).start_all(functools.partial(run_member, compute))
    ]


def test_gradients_are_weighted_by_sample_count(run_step):
    def compute(model, elastic, rank):
        rows = [range(0), range(3), range(3, SAMPLE_COUNT)][rank]  # The mean over 0 rows is NaN.
        elastic.weigh(len(rows))
        run_backward(model, list(rows))

    run_backward(reference := make_model())
    torch.testing.assert_close(run_step(compute), [get_gradients(reference)] * 3)


def test_gradients_accumulate_under_no_sync(run_step):
    def compute(model, elastic, rank):
        with elastic.no_sync():
            run_backward(model, [rank])
        run_backward(model, [rank + 3])

    reference = make_model()
    run_backward(reference, slice(3))
    run_backward(reference, slice(3, 6))
    torch.testing.assert_close(run_step(compute), [get_gradients(reference)] * 3)


def test_a_parameter_that_only_some_use_has_a_gradient_on_all(run_step):
    def compute(model, _elastic, rank):
        if rank > 0:
            (3 * model[2 * rank - 2].bias.sum()).backward()

    ones = torch.ones(400).double()
    torch.testing.assert_close(run_step(compute), [[None, ones, None, ones, None, None]] * 3)


def test_outside_batches_a_loader_gives_every_sample(job):
    def run_member(group):
        model = make_model(4)
        loader = DataLoader(DATASET, batch_sampler=Sampler(DATASET, BATCH_SIZE))
        elastic = Elastic(
            model, make_optimizer_and_scheduler(model)[0], progress=Progress(batch=4), group=group
        )
        return [
            (len(ids), sum(len(seen) for seen, *_ in loader), elastic.commit())
            for ids, *_ in elastic.batches(loader)
        ]

    first_batches = [fork.get_result()[0] for fork in job(2, 2).start_all(run_member)]
    assert first_batches == [(BATCH_SIZE // 2, SAMPLE_COUNT, True)] * 2


def test_sampler_mismatch_is_rejected(job):
    def run_member(group):
        model = make_model(4)
        loader = DataLoader(DATASET, batch_sampler=Sampler(DATASET, BATCH_SIZE, seed=group.rank))
        next(Elastic(model, make_optimizer_and_scheduler(model)[0], group=group).batches(loader))

    (error,) = filter(None, [fork.get_result() for fork in job(2, 2).start_all(run_member)])
    for seed in range(2):
        first_index = next(iter(Sampler(DATASET, BATCH_SIZE, seed=seed)))[0]
        assert f"begin with the indices {first_index}," in error.message


# ---- A group of one ----


@pytest.fixture
def open_step():
    model = make_model()
    optimizer, _ = make_optimizer_and_scheduler(model)
    with Elastic(model, optimizer) as elastic:
        elastic.sync()
        run_backward(model)
        yield model, optimizer, elastic


def test_calls_in_the_wrong_order_are_rejected(open_step):
    model, optimizer, elastic = open_step
    with assert_fails("FAILED_PRECONDITION", "if elastic.commit"):
        optimizer.step()
    with assert_fails("FAILED_PRECONDITION", "between sync and backward"):
        elastic.weigh(3)
    with assert_fails("FAILED_PRECONDITION", "no_sync"):
        run_backward(model)


@pytest.mark.parametrize("layer", [0, 2])
def test_clipping_before_commit_is_rejected(open_step, layer):
    model, _, elastic = open_step
    nn.utils.clip_grad_norm_(model[layer].parameters(), 1e-3)
    with assert_fails("FAILED_PRECONDITION", "after commit"):
        elastic.commit()


def test_a_parameter_may_be_frozen_between_steps(open_step):
    model, optimizer, elastic = open_step
    assert elastic.commit()
    optimizer.zero_grad()
    model[2].requires_grad_(False)
    elastic.sync()
    run_backward(model)
    assert elastic.commit()
    assert [gradient is None for gradient in get_gradients(model)] == [0, 0, 1, 1, 0, 0]


def test_progress_resumes_in_the_middle_of_an_epoch():
    model = make_model(4)
    loader = DataLoader(DATASET, batch_sampler=Sampler(DATASET, 40, shuffle=False))
    first_batches = []
    with Elastic(
        model, make_optimizer_and_scheduler(model)[0], progress=Progress(4, 1, 1)
    ) as elastic:
        for epoch in elastic.epochs(3):
            for ids, *_ in elastic.batches(loader):
                first_batches.append((epoch, ids[0].item()))
                elastic.commit()
    assert first_batches == [(1, 40), (1, 80), (2, 0), (2, 40), (2, 80)]
    assert elastic.progress == Progress(step=9, epoch=3, batch=0)


def test_unsupported_optimizer_loader_or_device_is_rejected():
    model = make_model(4)
    with assert_fails("INVALID_ARGUMENT", "not the model's"):
        Elastic(model[0], make_optimizer_and_scheduler(model)[0])
    with (
        Elastic(model, make_optimizer_and_scheduler(model)[0]) as elastic,
        assert_fails("INVALID_ARGUMENT", "batch_size"),
    ):
        next(elastic.batches(DataLoader(DATASET, None)))
    model = model.to("meta")
    with assert_fails("INVALID_ARGUMENT", "on meta"):
        Elastic(model, make_optimizer_and_scheduler(model)[0])


def test_another_launcher_without_a_group_is_rejected(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = make_model(4)
    with assert_fails("FAILED_PRECONDITION", "shoal run"):
        Elastic(model, make_optimizer_and_scheduler(model)[0])
