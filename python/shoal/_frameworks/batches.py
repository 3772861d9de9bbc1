"""Global batches, and the weights of the batches that they consist of."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shoal.torch._data.seeds import derive_seed


class GlobalBatches:
    """Stands for `loader` in the framework, with the number of global batches as its length."""

    def __init__(self, loader: Iterable[Any], worker_count: int) -> None:
        self.loader: Any = loader
        self.worker_count = worker_count

    @property
    def drops_last(self) -> bool:
        """Whether an incomplete global batch is dropped."""
        return any(
            getattr(owner, "drop_last", False)
            for owner in (self.loader, getattr(self.loader, "batch_sampler", None))
        )

    def __len__(self) -> int:
        count, remainder = divmod(len(self.loader), self.worker_count)
        return count + (remainder > 0 and not self.drops_last)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # While it is being copied or unpickled.
            raise AttributeError(name)
        return getattr(self.loader, name)


class MicroBatch(NamedTuple):
    data: Any
    step_index: int
    """Its index among the batches of the step."""
    global_batch_index: int
    """The index of its global batch in the step."""
    fraction: float
    """Its fraction of the samples of that global batch."""
    is_padding: bool = False
    """Whether it is a copy of rank 0's first batch, for a member that has none. It has weight 0."""


@dataclasses.dataclass
class Step:
    """This member's part of a step."""

    batches: list[MicroBatch]
    global_batch_count: int
    item_count: float
    """The sum over all members of what `count_items` returned."""

    @property
    def weight(self) -> float:
        """This member's weight in the mean of the gradients."""
        fractions = (batch.fraction for batch in self.batches if not batch.is_padding)
        return sum(fractions) / self.global_batch_count

    def get_loss_scale(self, batch: MicroBatch) -> float:
        """Returns the factor for the loss of `batch` that makes the step's gradient the sum, over
        its global batches, of the gradient of their mean loss."""
        return 1.0 if batch.is_padding else batch.fraction / self.weight


def sum_global_batches(
    sample_counts: Sequence[float], loader: GlobalBatches, count_max: float
) -> list[float]:
    """Returns the sample count of each global batch that is not dropped, given each batch's."""
    groups = itertools.batched(filter(None, sample_counts), loader.worker_count)
    return [
        sum(group)
        for index, group in enumerate(groups)
        if index < count_max and (len(group) == loader.worker_count or not loader.drops_last)
    ]


def seed_generators(*keys: int) -> None:
    """Seeds the global random generators from the non-negative `keys`."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would record a stack trace for each device type that is not initialized.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
