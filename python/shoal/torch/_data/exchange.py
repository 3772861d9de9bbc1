"""Passes Python objects between members.

Unpickling is safe: the sender runs the same program, and authenticated with the job's secret.
"""

import array
import contextlib
import io
import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shoal import Code, Error, Group


class ViewChangedError(Exception):
    """A member was lost during an exchange. All survivors raise this from the same one."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A sample is often a view of a large tensor, whose whole storage PyTorch would pickle.
        is_plain_tensor = type(value) is torch.Tensor and value.layout == torch.strided
        if not is_plain_tensor or not value.is_cpu or value.is_quantized or value.is_nested:
            return NotImplemented
        copy = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        copy.view(value.shape).copy_(value.detach())
        return _rebuild_tensor, (copy.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _rebuild_tensor(contents: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = contents
    return tensor


def serialize(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


@contextlib.contextmanager
def _require_same_view(group: Group) -> Iterator[None]:
    epoch = group.epoch
    try:
        yield
    except Error as error:
        if error.code == Code.ABORTED:
            raise ViewChangedError from error
        raise
    if group.epoch != epoch:
        raise ViewChangedError


def broadcast_object[Value](group: Group, value: Value) -> Value:
    """Returns the `value` of rank 0."""
    with _require_same_view(group):
        received: Value = pickle.loads(group.broadcast_bytes(serialize(value)).data)
    return received


def exchange_objects[Value](group: Group, values: Sequence[Value]) -> list[Value]:
    """Sends `values[rank]` to each rank, and returns what each rank sent to this member."""
    own_rank = group.rank
    blocks = [b"" if rank == own_rank else serialize(value) for rank, value in enumerate(values)]
    sizes = array.array("q", map(len, blocks))
    received_sizes = array.array("q", sizes)
    with _require_same_view(group):
        group.alltoall(sizes, received_sizes)
    received = memoryview(bytearray(sum(received_sizes)))
    with _require_same_view(group):
        group.alltoall(b"".join(blocks), received, sizes.tolist(), received_sizes.tolist())
    offsets = itertools.pairwise([0, *itertools.accumulate(received_sizes)])
    return [
        values[rank] if rank == own_rank else pickle.loads(received[start:stop])
        for rank, (start, stop) in enumerate(offsets)
    ]
