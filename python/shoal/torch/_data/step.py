"""What a data source returns for a step, and the two ways to divide a step among members."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

# Batch normalization cannot train on a single sample.
_PART_SIZE_MIN = 2


class Batch(NamedTuple):
    """One of a step's batches, from Elastic.steps."""

    data: Any
    """What the loader's collate_fn returned."""
    index: int  # type: ignore[assignment]
    """Its index among the batches of the step, on all members together."""
    sample_count: int
    weight: float
    """Its fraction of this member's samples in the step. Multiply its mean loss by this."""


class Part(NamedTuple):
    """The samples that a member collates into one batch."""

    batch_index: int
    samples: range
    """Indices into the samples of the step."""
    is_padding: bool = False
    """Whether the samples are another member's too, and count only there."""


type Partition = Callable[[Sequence[int], int, int], list[Part]]
"""Takes the sizes of a step's batches, a rank and the group's size. Returns that rank's parts."""


def split_batch(batch_sizes: Sequence[int], rank: int, size: int) -> list[Part]:
    """Gives each member exactly one part of the step's only batch."""
    (sample_count,) = batch_sizes
    part_count = max(1, min(size, sample_count // _PART_SIZE_MIN))
    if rank >= part_count:
        return [Part(0, range(min(sample_count, _PART_SIZE_MIN)), is_padding=True)]
    start, stop = (sample_count * bound // part_count for bound in (rank, rank + 1))
    return [Part(0, range(start, stop))]


def assign_batches(batch_sizes: Sequence[int], rank: int, size: int) -> list[Part]:
    """Gives each member whole batches: possibly none, but at least one to rank 0."""
    offsets = [0, *itertools.accumulate(batch_sizes)]
    return [
        Part(index, range(offsets[index], offsets[index + 1]))
        for index in range(len(batch_sizes))
        if get_owner_rank(index, len(batch_sizes), size) == rank
    ]


def keep_batch[Data](data: Data) -> Data:
    """A collate_fn for data that is already a batch."""
    return data


def get_size_max() -> int:
    """Returns the job's maximum number of members, or 1 outside `shoal run`."""
    return int(os.environ.get("SHOAL_SIZE_MAX", "1"))


def get_owner_rank(index: int, count: int, size: int) -> int:
    """Divides `count` items into a contiguous range for each of `size` ranks."""
    return index * size // count


class Step(NamedTuple):
    """A member's data for one step."""

    batches: list[Batch]
    weight: float
    """This member's fraction of the step's samples."""
    position: dict[str, Any]
    """The entries of Progress.data that change if the step is applied."""
    batch_count: int
    """The number of batches on all members together, before any is split."""


def make_step(
    parts: Sequence[Part],
    data: Sequence[Any],
    sample_count: int,
    batch_count: int,
    position: dict[str, Any],
) -> Step:
    """Makes a step of `sample_count` samples, given the collated `data` of this member's parts."""
    own_count = sum(len(part.samples) for part in parts)
    batches = [
        Batch(item, part.batch_index, len(part.samples), len(part.samples) / own_count)
        for part, item in zip(parts, data, strict=True)
    ]
    is_padding = any(part.is_padding for part in parts)
    return Step(batches, 0 if is_padding else own_count / sample_count, position, batch_count)


class Source(Protocol):
    """One pass over a loader. All members make the same calls."""

    def describe(self, step_index: int) -> str:
        """Returns a text that differs between members whose data would differ."""

    def is_known_end(self, step_index: int) -> bool:
        """Whether the pass is known to end before `step_index`, without communicating."""

    def read_step(self, step_index: int) -> Step | None:
        """Returns None at the end of the pass. Raises ViewChangedError if a member is lost."""
