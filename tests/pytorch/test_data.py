"""Checks that a step has the same samples in any view, for every kind of loader."""

import functools
import itertools
import random

import datasets
import pytest
import torch
from python_jobs import assert_fails
from pytorch.elastic_job import kill_self, wait_for_killed_task
from shoal.torch import Elastic, Progress
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT = 131, 6, 2
FORK = {"multiprocessing_context": "fork"}
FILE_RANGES = [range(*bounds) for bounds in itertools.pairwise([0, 50, 53, 53, 90, SAMPLE_COUNT])]

read_samples = []  # What this process has read from a stream.


def read_sample(index):
    read_samples.append(index)
    return index


class PlainStream(IterableDataset):
    """Has neither shards nor a state, and shuffles with an unseeded generator."""

    def __iter__(self):
        return map(read_sample, random.sample(range(SAMPLE_COUNT), SAMPLE_COUNT))


class WorkerStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        assert worker.dataset is self
        return iter(torch.arange(SAMPLE_COUNT)[worker.id :: worker.num_workers])


class StatefulStream(IterableDataset):
    def __init__(self, indices=range(SAMPLE_COUNT)):
        self.indices, self.offset = indices, 0

    def __iter__(self):
        while self.offset < len(self.indices):
            self.offset += 1
            yield read_sample(self.indices[self.offset - 1])
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class ShardedStream(IterableDataset):
    num_shards = len(FILE_RANGES)

    def __iter__(self):
        raise AssertionError("only the shards are read")

    def shard(self, num_shards, index):
        return StatefulStream(list(itertools.chain(*FILE_RANGES[index::num_shards])))


class BatchStream:
    """A loader that is no DataLoader, with its state in the iterator."""

    class Iterator:
        offset = 0

        def __iter__(self):
            return self

        def __next__(self):
            if self.offset >= SAMPLE_COUNT:
                raise StopIteration
            self.offset += BATCH_SIZE
            indices = range(SAMPLE_COUNT)[self.offset - BATCH_SIZE : self.offset]
            return torch.tensor([read_sample(index) for index in indices])

        def state_dict(self):
            return self.offset

        def load_state_dict(self, state):
            self.offset = state

    def __iter__(self):
        return self.Iterator()


def make_hugging_face_loader(transform=lambda dataset: dataset, **options):
    dataset = datasets.Dataset.from_dict({"id": range(SAMPLE_COUNT)}).to_iterable_dataset(11)
    return DataLoader(
        transform(dataset),
        BATCH_SIZE,
        collate_fn=lambda samples: torch.tensor([sample["id"] for sample in samples]),
        **options,
    )


LOADERS = {
    "shuffled": lambda: DataLoader(range(SAMPLE_COUNT), BATCH_SIZE, shuffle=True),
    "persistent workers": lambda: DataLoader(
        range(SAMPLE_COUNT),
        BATCH_SIZE,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
        **FORK,
    ),
    "weighted": lambda: DataLoader(
        range(SAMPLE_COUNT),
        BATCH_SIZE,
        sampler=WeightedRandomSampler(
            range(1, SAMPLE_COUNT + 1), SAMPLE_COUNT, replacement=False, generator=torch.Generator()
        ),
    ),
    "stateful map-style": lambda: StatefulDataLoader(range(SAMPLE_COUNT), BATCH_SIZE, shuffle=True),
    "plain stream": lambda: DataLoader(PlainStream(), BATCH_SIZE),
    "split by workers": lambda: DataLoader(WorkerStream(), BATCH_SIZE, num_workers=2, **FORK),
    "stateful stream": lambda: StatefulDataLoader(StatefulStream(), BATCH_SIZE),
    "sharded stream": lambda: DataLoader(ShardedStream(), BATCH_SIZE),
    "sharded with workers": lambda: DataLoader(ShardedStream(), BATCH_SIZE, num_workers=1, **FORK),
    "hugging face": make_hugging_face_loader,
    "hugging face shuffled": lambda: make_hugging_face_loader(
        lambda dataset: dataset.shuffle(seed=3, buffer_size=8).map(lambda sample: sample)
    ),
    "batches": BatchStream,
}


def make_elastic(**options):
    model = torch.nn.Embedding(SAMPLE_COUNT, 1)
    return model, Elastic(model, torch.optim.SGD(model.parameters()), **options)


def iterate_steps(elastic, loader, batch_count):
    """Yields a list of (samples, weight) for each step. `batch_count` is None for `batches`."""
    if batch_count is None:
        return ([(samples, 1)] for samples in elastic.batches(loader))
    return (
        [(batch.data, batch.weight) for batch in batches]
        for batches in elastic.steps(loader, batch_count)
    )


def train(group, make_loader, batch_count, kill_steps=None):
    """Returns the samples of each applied step on all members, as the gradient shows them."""
    torch.manual_seed(group.member if group else 0)
    random.seed()
    loader = make_loader()
    model, elastic = make_elastic(group=group)
    steps = {}
    with elastic:
        for epoch in elastic.epochs(EPOCH_COUNT):
            for batches in iterate_steps(elastic, loader, batch_count):
                if (kill_steps or {}).get(elastic.group.member) == elastic.progress.step:
                    kill_self()
                model.zero_grad()
                with elastic.no_sync():
                    for samples, weight in batches:
                        (model(samples).mean() * weight).backward()
                if elastic.commit():
                    weights = model.weight.grad.flatten()
                    samples = weights.nonzero().flatten()
                    if isinstance(loader, DataLoader):
                        torch.testing.assert_close(weights[samples].max().item(), 1 / len(samples))
                    steps[epoch, elastic.progress.batch] = samples.tolist()
    return steps, read_samples


@pytest.fixture(autouse=True)
def clear_read_samples():
    read_samples.clear()


def train_with_replacements(job, name, batch_count, kill_steps):
    """Returns the results of the members that finish, oldest first."""
    program = functools.partial(
        train, make_loader=LOADERS[name], batch_count=batch_count, kill_steps=kill_steps
    )
    trio = job(3, 3)
    members = trio.start_all(program)
    for _ in kill_steps:
        task = wait_for_killed_task(members)
        members[task] = trio.start(task, program)
    return sorted((member.get_result() for member in members), key=lambda result: -len(result[0]))


@pytest.mark.parametrize(
    ("name", "batch_count"),
    [(name, 4) for name in LOADERS] + [(name, None) for name in LOADERS if name != "batches"],
)
def test_steps_have_the_samples_of_one_process_through_losses_and_joins(job, name, batch_count):
    results = train_with_replacements(job, name, batch_count, {0: 2, 2: 4})
    expected, _ = train(None, LOADERS[name], batch_count)
    assert results[0][0] == expected
    epochs = [[s for (e, _), s in expected.items() if e == epoch] for epoch in range(EPOCH_COUNT)]
    for steps in epochs:
        assert sorted(itertools.chain(*steps)) == list(range(SAMPLE_COUNT))
        assert {len(samples) for samples in steps[:-1]} == {BATCH_SIZE * (batch_count or 1)}
    if "shuffled" in name:
        assert epochs[0] != epochs[1]


@pytest.mark.parametrize("name", ["plain stream", "stateful stream", "sharded stream"])
def test_an_undisturbed_job_reads_each_sample_once(job, name):
    results = train_with_replacements(job, name, 4, {})
    read = sorted(itertools.chain(*(samples for _, samples in results)))
    assert read == sorted([*range(SAMPLE_COUNT)] * EPOCH_COUNT)


@pytest.mark.parametrize("name", ["plain stream", "stateful stream", "sharded stream"])
def test_a_joining_member_does_not_replay_the_stream(job, name):
    last_epoch_kill = {0: 6 + 3}
    (steps, _), _, (joiner_steps, joiner_samples) = train_with_replacements(
        job, name, 4, last_epoch_kill
    )
    assert len(joiner_steps) == len(steps) - 9
    unapplied = set(itertools.chain(*joiner_steps.values()))
    # A shard's state is taken after each chunk of at most 5 samples.
    assert len(set(joiner_samples) - unapplied) < 5


@pytest.mark.parametrize("dataset", [range(SAMPLE_COUNT), ShardedStream()], ids=["map", "stream"])
def test_a_random_collator_gives_the_same_batches_in_any_view(job, dataset):
    def add_noise(samples):
        return torch.tensor(samples) + torch.rand(len(samples)) + random.random()

    def collect(group):
        torch.manual_seed(0)
        batches = {}
        with make_elastic(group=group)[1] as elastic:
            for own in elastic.steps(DataLoader(dataset, BATCH_SIZE, collate_fn=add_noise), 4):
                batches |= {(elastic.progress.step, b.index): b.data.tolist() for b in own}
                elastic.commit()
        return batches

    first, second = (member.get_result() for member in job(2, 2).start_all(collect))
    assert first | second == collect(None)


class LazilyShuffledStream(IterableDataset):
    def __iter__(self):
        remaining = list(range(SAMPLE_COUNT))
        while remaining:
            yield remaining.pop(random.randrange(len(remaining)))


@pytest.mark.parametrize(
    "dataset",
    [range(SAMPLE_COUNT), ShardedStream(), LazilyShuffledStream()],
    ids=["map-style", "sharded stream", "plain stream"],
)
def test_resuming_with_other_step_sizes_drops_and_repeats_no_sample(dataset):
    seen, saved = [], {}
    for batch_size, batch_count, stop_step in (6, 4, 2), (6, 2, 4), (5, 3, None):
        loader = DataLoader(dataset, batch_size, shuffle=isinstance(dataset, range))
        with make_elastic(progress=Progress(**saved))[1] as elastic:
            for batches in elastic.steps(loader, batch_count):
                elastic.commit()
                seen += [sample for batch in batches for sample in batch.data.tolist()]
                saved = elastic.progress.state_dict()
                if elastic.progress.step == stop_step:
                    break
    assert sorted(seen) == list(range(SAMPLE_COUNT))


def test_a_map_style_loader_resumes_from_the_counters_alone():
    with make_elastic(progress=Progress(step=2, batch=2))[1] as elastic:
        assert next(elastic.batches(DataLoader(range(9), 3))).tolist() == [6, 7, 8]


def test_a_collator_that_is_replaced_between_epochs_is_used():
    loader = DataLoader(range(3), 3)
    with make_elastic()[1] as elastic:
        for collate, expected in (min, 0), (max, 2):
            loader.collate_fn = collate
            assert [batch for batch in elastic.batches(loader) if elastic.commit()] == [expected]


def test_workers_have_other_seeds_on_each_member_and_in_each_epoch(job):
    def collect_seeds(group):
        loader = DataLoader(
            range(4), 4, collate_fn=lambda _: get_worker_info().seed, num_workers=1, **FORK
        )
        with make_elastic(group=group)[1] as elastic:
            passes = (elastic.batches(loader) for _ in range(2))
            return [seed for seeds in passes for seed in seeds if elastic.commit()]

    first, second = (member.get_result() for member in job(2, 2).start_all(collect_seeds))
    assert len({*first, *second}) == 4


def test_drop_last_drops_only_the_last_partial_batch_of_a_stream():
    loader = DataLoader(ShardedStream(), BATCH_SIZE, drop_last=True)
    steps, _ = train(None, lambda: loader, 4)
    assert sum(map(len, steps.values())) == EPOCH_COUNT * (SAMPLE_COUNT - SAMPLE_COUNT % BATCH_SIZE)


def test_an_empty_stream_has_no_steps():
    assert train(None, lambda: DataLoader(StatefulStream([]), BATCH_SIZE), None)[0] == {}


def test_reading_leaves_the_program_s_random_state_alone():
    with make_elastic()[1] as elastic:
        states = random.getstate(), torch.get_rng_state().tolist()
        next(elastic.batches(LOADERS["plain stream"]()))
        assert (random.getstate(), torch.get_rng_state().tolist()) == states


def test_loaders_that_would_lose_samples_are_rejected():
    sampler = DistributedSampler(range(SAMPLE_COUNT), num_replicas=2, rank=0)
    with make_elastic()[1] as elastic, assert_fails("INVALID_ARGUMENT", "num_replicas=2"):
        next(elastic.batches(DataLoader(range(SAMPLE_COUNT), sampler=sampler)))
    with (
        make_elastic(progress=Progress(batch=3))[1] as elastic,
        assert_fails("INVALID_ARGUMENT", "no position in the stream"),
    ):
        next(elastic.batches(LOADERS["plain stream"]()))
