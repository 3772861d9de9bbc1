"""The source for a map-style data set.

Every member runs the loader's sampler from the same seed, and loads only its own indices.
"""

import collections
import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data import DataLoader, DistributedSampler

from shoal import Code, Error, Group
from shoal.torch._data.seeds import PrivateRandomState, derive_seed
from shoal.torch._data.step import Partition, Step, keep_batch, make_step
from shoal.torch._data.workers import make_worker_init, start_workers
from shoal.torch._progress import Progress

# Switching the random state costs as much as sampling a few steps.
_STEPS_PER_REFILL = 32
_DESCRIBED_INDEX_COUNT = 8


def get_samplers(loader: DataLoader[Any]) -> list[Any]:
    """Returns the sampler that `loader` iterates over, followed by those that it wraps."""
    samplers: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(samplers[-1], "sampler", None)) is not None:
        samplers.append(inner)
    return samplers


class IndexedPosition(TypedDict):
    """A position in the sampler's order. It stays valid if the job resumes with other steps."""

    epoch: int
    step_index: int
    sample_count: int
    """The number of samples in the epoch's steps before `step_index`."""


def _skip_samples(batches: Iterator[list[Any]], count: int) -> Iterator[list[Any]]:
    for batch in batches:
        if count < len(batch):
            yield batch[count:]
            break
        count -= len(batch)
    yield from batches


class _Order:
    """The batches of indices in each step of one epoch, from `start` on."""

    def __init__(
        self, loader: DataLoader[Any], batch_count: int, seed: int, start: IndexedPosition
    ) -> None:
        samplers = get_samplers(loader)
        for sampler in samplers:
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"the loader's DistributedSampler has num_replicas={sampler.num_replicas}, but "
                    "Elastic divides the data itself: use shuffle=True instead",
                )
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(start["epoch"])
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        self._random_state = PrivateRandomState()
        with self._random_state.activate(seed):
            batches = iter(samplers[0])
        if loader.batch_sampler is None:
            batches = ([index] for index in batches)
        remaining_batches = _skip_samples(map(list, batches), start["sample_count"])
        self._remaining_steps = itertools.batched(remaining_batches, batch_count)
        self._steps: collections.deque[tuple[list[Any], ...]] = collections.deque()
        self._first_index = start["step_index"]  # Of self._steps[0].
        self.discarded_sample_count = start["sample_count"]

    def discard_before(self, step_index: int) -> None:
        while self._first_index < step_index and self._steps:
            self.discarded_sample_count += sum(map(len, self._steps.popleft()))
            self._first_index += 1
        if skip_count := step_index - self._first_index:
            with self._random_state.activate():
                for batches in itertools.islice(self._remaining_steps, skip_count):
                    self.discarded_sample_count += sum(map(len, batches))
            self._first_index = step_index

    def get_batches(self, step_index: int) -> tuple[list[Any], ...]:
        """Returns no batches after the last step."""
        offset = step_index - self._first_index
        if offset >= len(self._steps):
            with self._random_state.activate():
                self._steps.extend(
                    itertools.islice(self._remaining_steps, offset + _STEPS_PER_REFILL)
                )
        return self._steps[offset] if offset < len(self._steps) else ()


class _Request(NamedTuple):
    indices: list[Any]
    seed: int


class _ReplaceableSampler:
    def __init__(self) -> None:
        self.requests: Iterable[_Request] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests)


class _SeededBatches:
    """Loads and collates a batch from a seed, so its augmentations do not depend on the view."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate: Any = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._random_state = PrivateRandomState()

    def __getitem__(self, request: _Request) -> Any:
        dataset, indices = self._dataset, request.indices
        with self._random_state.activate(request.seed):
            if not self._is_batched:
                return self._collate(dataset[indices[0]])
            if get_items := getattr(dataset, "__getitems__", None):
                return self._collate(get_items(indices))
            return self._collate([dataset[index] for index in indices])


class _IndexLoader:
    """Loads requests with a copy of `loader`, and so with its class and its settings."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._sampler = _ReplaceableSampler()
        self._generator = torch.Generator()
        self._loader = copy.copy(loader)
        # DataLoader refuses to assign most of these after construction.
        vars(self._loader).update(
            dataset=_SeededBatches(loader),
            sampler=self._sampler,
            batch_sampler=None,
            batch_size=None,
            collate_fn=keep_batch,
            worker_init_fn=make_worker_init(loader.worker_init_fn, loader.dataset),
            generator=self._generator,
            in_order=True,
            _iterator=None,
        )

    def load_batches(self, requests: Iterable[_Request], seed: int) -> Iterator[Any]:
        """`seed` determines get_worker_info().seed, from which a data set may seed itself."""
        self._generator.manual_seed(seed)
        self._sampler.requests = requests
        return start_workers(self._loader)


# Kept from one pass to the next for their persistent workers.
_index_loaders: weakref.WeakKeyDictionary[DataLoader[Any], _IndexLoader] = (
    weakref.WeakKeyDictionary()
)


def _get_start(progress: Progress) -> IndexedPosition:
    """Returns the saved position, or the epoch's start if the program has set `progress` itself."""
    saved: IndexedPosition | None = progress.data.get("indexed")
    if saved and (saved["epoch"], saved["step_index"]) == (progress.epoch, progress.batch):
        return saved
    return IndexedPosition(epoch=progress.epoch, step_index=0, sample_count=0)


class IndexedSource:
    def __init__(
        self,
        loader: DataLoader[Any],
        partition: Partition,
        batch_count: int,
        group: Group,
        progress: Progress,
    ) -> None:
        if loader not in _index_loaders or not loader.persistent_workers:
            _index_loaders[loader] = _IndexLoader(loader)
        self._loader = _index_loaders[loader]
        self._group = group
        self._partition = partition
        self._seed = derive_seed(progress.data["seed"], progress.epoch)
        self._epoch = progress.epoch
        self._order = _Order(loader, batch_count, self._seed, _get_start(progress))
        self._loaded: Iterator[Any] = iter(())
        self._next_step: tuple[int, int] | None = None  # The view's epoch and the step's index.

    def describe(self, step_index: int) -> str:
        self._order.discard_before(step_index)
        batches = self._order.get_batches(step_index)
        indices = itertools.islice(itertools.chain(*batches), _DESCRIBED_INDEX_COUNT)
        return (
            f"batches of sizes {[len(batch) for batch in batches]} that begin with the indices "
            f"{', '.join(map(str, indices))}"
        )

    def is_known_end(self, step_index: int) -> bool:
        return not self._order.get_batches(step_index)

    def read_step(self, step_index: int) -> Step | None:
        self._order.discard_before(step_index)
        batch_sizes = [len(batch) for batch in self._order.get_batches(step_index)]
        if not batch_sizes:
            return None
        group = self._group
        if self._next_step != (group.epoch, step_index):
            # What the loader has prefetched was divided for another view.
            self._loaded = self._loader.load_batches(
                self._iterate_own_requests(step_index, group.rank, group.size),
                derive_seed(self._seed, step_index, group.rank, 1),
            )
        self._next_step = group.epoch, step_index + 1
        parts = self._partition(batch_sizes, group.rank, group.size)
        data = [next(self._loaded) for _ in parts]
        position = IndexedPosition(
            epoch=self._epoch,
            step_index=step_index + 1,
            sample_count=self._order.discarded_sample_count + sum(batch_sizes),
        )
        return make_step(parts, data, sum(batch_sizes), len(batch_sizes), {"indexed": position})

    def _iterate_own_requests(self, step_index: int, rank: int, size: int) -> Iterator[_Request]:
        while batches := self._order.get_batches(step_index):
            indices = list(itertools.chain(*batches))
            for part in self._partition([len(batch) for batch in batches], rank, size):
                start, stop = part.samples.start, part.samples.stop
                yield _Request(indices[start:stop], derive_seed(self._seed, step_index, start))
            step_index += 1
