"""The source for a stream: an IterableDataset, or any other iterable of batches.

A stream has a fixed number of shards, and each shard has one reader at a time. A step takes
equally many samples from each shard that has not ended, so its samples do not depend on the view.
Readers tell all members their new positions, so any member can take over a shard, and forward the
samples that another member trains on.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data import DataLoader

from shoal import Code, Error, Group
from shoal.torch._data.exchange import exchange_objects
from shoal.torch._data.seeds import PrivateRandomState, derive_seed
from shoal.torch._data.shard import START, ShardPosition, ShardReader, is_stateful
from shoal.torch._data.step import Part, Partition, Step, get_owner_rank, get_size_max, make_step
from shoal.torch._progress import Progress

# Jobs of up to this many members divide a stream alike, and so see its samples in the same order.
_SHARD_COUNT_MIN = 8


class StreamPosition(TypedDict):
    """What all members know of a stream between two steps."""

    epoch: int
    shards: list[ShardPosition]
    readers: list[int]
    """The member that read each shard last."""
    chunk_size: int
    """The samples between two seedings of a shard. A job that resumes with other steps keeps it."""


class _Message(NamedTuple):
    positions: dict[int, ShardPosition]
    """The position after the step, for each shard that the sender reads."""
    samples: dict[int, Any]
    """The receiver's samples, by their index in the step."""


def _divide_evenly(total: int, limits: Sequence[int], first_index: int) -> list[int]:
    """Divides `total` into counts up to `limits`. Remainders start at `first_index`."""
    counts = [0] * len(limits)
    order = [*range(first_index, len(limits)), *range(first_index)]
    while total and (open_indices := [index for index in order if counts[index] < limits[index]]):
        quotient, remainder = divmod(total, len(open_indices))
        for rank, index in enumerate(open_indices):
            increment = min(quotient + (rank < remainder), limits[index] - counts[index])
            counts[index] += increment
            total -= increment
    return counts


class StreamSource:
    """The position is `progress.data["stream"]`, which changes only when a step is applied."""

    def __init__(
        self,
        loader: DataLoader[Any],
        partition: Partition,
        batch_count: int,
        group: Group,
        progress: Progress,
    ) -> None:
        self._loader = loader
        self._dataset: Any = loader.dataset
        self._group = group
        self._partition = partition
        self._progress = progress
        self._batch_size = loader.batch_size or 1
        self._step_size = self._batch_size * batch_count
        self._seed: int = progress.data["seed"]
        self._epoch = progress.epoch
        self._readers: dict[int, ShardReader] = {}
        self._random_state = PrivateRandomState()
        shard_count = 1
        if callable(getattr(self._dataset, "shard", None)):
            shard_count = max(_SHARD_COUNT_MIN, get_size_max())
            shard_count = min(shard_count, getattr(self._dataset, "num_shards", shard_count))
        self._start = StreamPosition(
            epoch=progress.epoch,
            shards=[START] * shard_count,
            readers=[-1] * shard_count,
            chunk_size=-(-self._step_size // shard_count),
        )

    def describe(self, step_index: int) -> str:
        return (
            f"a stream of {len(self._start['shards'])} shards, with batches of {self._batch_size} "
            f"samples and steps of {self._step_size}"
        )

    def is_known_end(self, step_index: int) -> bool:
        return all(shard["is_end"] for shard in self._get_position()["shards"])

    def read_step(self, step_index: int) -> Step | None:
        position = self._get_position()
        if position is self._start and step_index > 0:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"progress.batch is {step_index}, but progress.data has no position in the stream: "
                "resume with all of Progress.state_dict()",
            )
        shards, readers = position["shards"], self._assign_readers(position)
        self._open_readers(shards, readers)
        # A shard's length is known only once it ends. The step is then planned again.
        limits = [0 if shard["is_end"] else self._step_size for shard in shards]
        after = list(shards)
        while True:
            counts = _divide_evenly(
                self._step_size, limits, step_index * self._step_size % len(shards)
            )
            parts = self._plan_parts(sum(counts))
            samples, positions = self._exchange_samples(shards, counts, parts)
            is_complete = True
            for index, shard in positions.items():
                if shard["is_end"]:
                    limits[index] = shard["sample_count"] - shards[index]["sample_count"]
                    is_complete = False
                after[index] = shard
            if is_complete:
                break
        if not parts[0]:
            return None
        for index, limit in enumerate(limits):
            if counts[index] == limit < self._step_size:
                after[index] = {**after[index], "is_end": True}
        own_parts = parts[self._group.rank]
        data = [self._collate(samples, part, step_index) for part in own_parts]
        sample_count = max(part.samples.stop for part in itertools.chain(*parts))
        batch_count = max(part.batch_index for part in itertools.chain(*parts)) + 1
        position = {**position, "shards": after, "readers": readers}
        return make_step(own_parts, data, sample_count, batch_count, {"stream": position})

    def _get_position(self) -> StreamPosition:
        position: StreamPosition = self._progress.data.get("stream", self._start)
        return position if position["epoch"] == self._epoch else self._start

    def _assign_readers(self, position: StreamPosition) -> list[int]:
        """Balances the shards that have a state, since moving any other means reading it again."""
        members, shards = self._group.members, position["shards"]
        surviving_readers = [member for member in members if member in position["readers"]]
        readers = []
        for index, (shard, reader) in enumerate(zip(shards, position["readers"], strict=True)):
            candidates: Sequence[int] = members
            if shard["state"] is None and shard["sample_count"] > 0:
                candidates = [reader] if reader in members else surviving_readers or members
            readers.append(candidates[get_owner_rank(index, len(shards), len(candidates))])
        return readers

    def _open_readers(self, shards: list[ShardPosition], readers: list[int]) -> None:
        self._readers = {
            index: self._readers.get(index) or self._open_reader(index, shards)
            for index, shard in enumerate(shards)
            if readers[index] == self._group.member and not shard["is_end"]
        }

    def _open_reader(self, index: int, shards: list[ShardPosition]) -> ShardReader:
        dataset = self._dataset
        if len(shards) > 1:
            dataset = dataset.shard(num_shards=len(shards), index=index)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self._epoch)
        worker_count = self._loader.num_workers
        if len(shards) > 1 or is_stateful(dataset):
            worker_count = min(worker_count, 1)
        return ShardReader(
            dataset,
            shards[index],
            chunk_size=self._get_position()["chunk_size"],
            seed=derive_seed(self._seed, self._epoch, index),
            worker_count=worker_count,
            loader=self._loader,
        )

    def _plan_parts(self, sample_count: int) -> list[list[Part]]:
        """Returns the parts of each rank, in a step of `sample_count` samples."""
        full_count, remainder = divmod(sample_count, self._batch_size)
        batch_sizes = [self._batch_size] * full_count
        if remainder and not self._loader.drop_last:
            batch_sizes.append(remainder)
        size = self._group.size
        return [
            self._partition(batch_sizes, rank, size) if batch_sizes else [] for rank in range(size)
        ]

    def _exchange_samples(
        self, shards: list[ShardPosition], counts: list[int], parts: list[list[Part]]
    ) -> tuple[dict[int, Any], dict[int, ShardPosition]]:
        """Reads `counts` samples. Returns this member's, and the positions of all open shards."""
        offsets = [0, *itertools.accumulate(counts)]
        samples: dict[int, Any] = {}
        positions: dict[int, ShardPosition] = {}
        for index, reader in self._readers.items():
            shard_samples, positions[index] = reader.read(shards[index], counts[index])
            samples.update(enumerate(shard_samples, offsets[index]))
        messages = [
            _Message(
                positions,
                {i: samples[i] for part in rank_parts for i in part.samples if i in samples},
            )
            for rank_parts in parts
        ]
        received = exchange_objects(self._group, messages)
        return (
            {index: sample for message in received for index, sample in message.samples.items()},
            {index: shard for message in received for index, shard in message.positions.items()},
        )

    def _collate(self, samples: dict[int, Any], part: Part, step_index: int) -> Any:
        loader = self._loader
        collate: Any = loader.collate_fn
        own_samples = [samples[index] for index in part.samples]
        seed = derive_seed(self._seed, self._epoch, step_index, part.samples.start, 1)
        with self._random_state.activate(seed):
            batch = collate(own_samples[0] if loader.batch_size is None else own_samples)
        if loader.pin_memory and torch.accelerator.is_available():
            return torch.utils.data._utils.pin_memory.pin_memory(batch)
        return batch
