"""Reads one shard of a stream from a position."""

import copy
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shoal import Code, Error
from shoal.torch._data.exchange import serialize
from shoal.torch._data.seeds import PrivateRandomState, derive_seed
from shoal.torch._data.workers import make_worker_init, start_workers


class ShardPosition(TypedDict):
    """A position in a shard. It holds only plain values and `state`, since it is saved."""

    sample_count: int
    """The number of samples before the position."""
    state: Any
    """The latest state_dict at or before the position, or None for the shard's start."""
    state_sample_count: int
    """The number of samples before `state`."""
    is_end: bool


START = ShardPosition(sample_count=0, state=None, state_sample_count=0, is_end=False)


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _has_shuffle_buffer(value: Any) -> bool:
    """Detects a shuffle of Hugging Face's `datasets`, whose state omits the buffered samples."""
    if type(value).__name__ == "BufferShuffledExamplesIterable":
        return True
    inputs = [getattr(value, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inputs += getattr(value, "ex_iterables", ())
    return any(_has_shuffle_buffer(inner) for inner in inputs if inner is not None)


class _Chunk(NamedTuple):
    samples: list[Any]
    state: Any
    """The state after the last sample, or None."""


class _Chunks(IterableDataset[_Chunk]):
    """Iterates over `dataset` from `position`'s state, in this process or in a loader's worker."""

    def __init__(self, dataset: Any, position: ShardPosition, size: int, seed: int) -> None:
        self._dataset = dataset
        self._position = position
        self._size = size
        self._seed = seed

    def __iter__(self) -> Iterator[_Chunk]:
        worker = get_worker_info()
        worker_id = worker.id if worker else 0
        random_state = PrivateRandomState()
        with random_state.activate(derive_seed(self._seed, worker_id)):
            samples, state_holder = self._open()
        for offset in itertools.count(self._position["state_sample_count"], self._size):
            # Seeded by the offset, so that any reader of the shard draws the same augmentations.
            with random_state.activate(derive_seed(self._seed, worker_id, offset, 1)):
                chunk = list(itertools.islice(samples, self._size))
            if len(chunk) < self._size:
                yield _Chunk(chunk, None)  # A data set may reset its state when it is exhausted.
                return
            state = None if state_holder is None else state_holder.state_dict()
            yield _Chunk(chunk, copy.deepcopy(state))

    def _open(self) -> tuple[Iterator[Any], Any]:
        """Returns an iterator, and the object that has its state: the data set, itself or None."""
        dataset, state = self._dataset, copy.deepcopy(self._position["state"])
        if _has_shuffle_buffer(dataset):
            return iter(dataset), None
        if is_stateful(dataset):
            if state is not None:
                dataset.load_state_dict(state)
            return iter(dataset), dataset
        samples: Any = iter(dataset)
        if state is not None:
            samples.load_state_dict(state)
        return samples, samples if is_stateful(samples) else None


class _WorkerChunks(IterableDataset[bytes]):
    """Chunks as bytes, since a worker would pass each tensor in a shared memory segment."""

    def __init__(self, chunks: _Chunks) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        worker = get_worker_info()
        assert worker is not None
        for chunk in self._chunks:
            # One worker's state does not describe the interleaved output of several.
            yield serialize(chunk if worker.num_workers == 1 else chunk._replace(state=None))


class ShardReader:
    """Buffers the samples of `dataset` from `position` until a step that has them is applied.

    With a `worker_count`, reads in processes that have the settings of `loader`.
    """

    def __init__(
        self,
        dataset: Any,
        position: ShardPosition,
        *,
        chunk_size: int,
        seed: int,
        worker_count: int,
        loader: DataLoader[Any],
    ) -> None:
        chunks = _Chunks(dataset, position, chunk_size, seed)
        self._chunks: Iterator[_Chunk]
        if worker_count == 0:
            self._chunks = iter(chunks)
        else:
            serialized: Iterable[bytes] = DataLoader(
                _WorkerChunks(chunks),
                batch_size=None,
                num_workers=worker_count,
                timeout=loader.timeout,
                worker_init_fn=make_worker_init(loader.worker_init_fn, dataset),
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator().manual_seed(seed),
                prefetch_factor=loader.prefetch_factor,
            )
            self._chunks = map(pickle.loads, start_workers(serialized))
        self._samples: list[Any] = []
        self._first_index = position["state_sample_count"]  # Of self._samples[0] in the shard.
        self._states: dict[int, Any] = {}  # By the number of samples before each.

    def read(self, position: ShardPosition, count: int) -> tuple[list[Any], ShardPosition]:
        """Returns `count` samples from `position`, or all that remain, and the position after them.

        `position` may be that of the previous call, but not an earlier one.
        """
        start = position["sample_count"]
        while True:
            discarded_count = min(start - self._first_index, len(self._samples))
            del self._samples[:discarded_count]
            self._first_index += discarded_count
            if self._first_index + len(self._samples) >= start + count:
                break
            if (chunk := next(self._chunks, None)) is None:
                break
            self._samples += chunk.samples
            if chunk.state is not None:
                self._states[self._first_index + len(self._samples)] = chunk.state
        if self._first_index < start:
            raise Error(
                Code.DATA_LOSS,
                f"the stream ended after {self._first_index} samples, but {start} were read from "
                "it before: it must give the same samples on every member",
            )
        samples = self._samples[:count]
        stop = start + len(samples)
        after = position.copy()
        after.update({"sample_count": stop, "is_end": len(samples) < count})
        self._states = {index: state for index, state in self._states.items() if index > start}
        if index := max((index for index in self._states if index <= stop), default=0):
            after.update({"state": self._states[index], "state_sample_count": index})
        return samples, after
