"""A batch sampler whose order depends only on its seed and the epoch."""

import math
from collections.abc import Iterator, Sized

import torch
import torch.utils.data

from shoal import Code, Error


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. In Elastic.batches, `batch_size` is the global batch size."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if batch_size < 1:
            raise Error(Code.INVALID_ARGUMENT, f"batch_size is {batch_size}, and must be positive")
        self._dataset = dataset
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._drop_last = drop_last
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        """Returns the number of batches in an epoch."""
        batches = len(self._dataset) / self._batch_size
        return math.floor(batches) if self._drop_last else math.ceil(batches)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._get_sample_order()
        starts = range(0, len(self) * self._batch_size, self._batch_size)
        return (order[start : start + self._batch_size].tolist() for start in starts)

    def _get_sample_order(self) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(len(self._dataset), device="cpu")
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return torch.randperm(len(self._dataset), generator=generator, device="cpu")
