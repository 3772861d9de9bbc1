"""Chooses the source for a loader, and checks that all members have the same data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from shoal import Code, Error, Group
from shoal.torch._data.exchange import broadcast_object
from shoal.torch._data.indexed import IndexedSource, get_samplers
from shoal.torch._data.step import Partition, Source, Step, keep_batch
from shoal.torch._data.stream import StreamSource
from shoal.torch._progress import Progress


def is_batched(loader: Iterable[Any]) -> bool:
    """Whether `loader` forms its batches from single samples, so that they can be split."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def _get_seed(loader: Iterable[Any]) -> int:
    owners = [*get_samplers(loader), loader] if isinstance(loader, DataLoader) else []
    generators = [getattr(owner, "generator", None) for owner in owners]
    generator = next((g for g in generators if isinstance(g, torch.Generator)), None)
    return (generator or torch.default_generator).initial_seed()


class DataPass:
    """One pass over `loader` from `progress` on, in steps of `batch_count` batches."""

    def __init__(
        self,
        loader: Iterable[Any],
        partition: Partition,
        batch_count: int,
        group: Group,
        progress: Progress,
    ) -> None:
        self._loader = loader
        self._partition = partition
        self._batch_count = batch_count
        self._group = group
        self._progress = progress
        self._source: Source | None = None
        self._checked_epoch: int | None = None  # The view in which the members' data was compared.

    def is_known_end(self) -> bool:
        return self._source is not None and self._source.is_known_end(self._progress.batch)

    def read_step(self) -> Step | None:
        """Returns None at the end of the pass. Raises ViewChangedError if a member is lost."""
        group, progress = self._group, self._progress
        if "seed" not in progress.data:
            progress.data["seed"] = broadcast_object(group, _get_seed(self._loader))
        if self._source is None:
            self._source = self._open_source()
        if self._checked_epoch != group.epoch:
            description = self._source.describe(progress.batch)
            if (root_description := broadcast_object(group, description)) != description:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"the members' loaders differ: this member has {description}, but rank 0 has "
                    f"{root_description}",
                )
            self._checked_epoch = group.epoch
        return self._source.read_step(progress.batch)

    def _open_source(self) -> Source:
        loader: Any = self._loader
        arguments = self._partition, self._batch_count, self._group, self._progress
        if not isinstance(loader, DataLoader):
            return StreamSource(DataLoader(loader, None, collate_fn=keep_batch), *arguments)
        if isinstance(loader.dataset, IterableDataset):
            return StreamSource(loader, *arguments)
        return IndexedSource(loader, *arguments)
