"""Separates nested state into a small pickle and its tensors, without copying the tensors."""

import io
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

type KeyPath = tuple[str | int, ...]


class Packed(NamedTuple):
    skeleton: bytes
    """The pickled value, with an index into `tensors` in place of each plain tensor."""
    tensors: list[Tensor]
    """Each distinct tensor once. All are dense."""

    def unpack(self) -> Any:
        """Returns a new copy of the value that shares `tensors`."""
        return _Unpickler(self).load()

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(self.skeleton, [function(tensor) for tensor in self.tensors])


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        # Each entry keeps its tensor alive, so that no later one has the same identity.
        self._entries: dict[Hashable, tuple[int, Tensor]] = {}

    def persistent_id(self, value: object) -> int | bytes | None:
        # A Parameter is pickled as a wrapper of its data.
        if not isinstance(value, Tensor) or type(value) is Parameter:
            return None
        if not is_plain(value):
            stream = io.BytesIO()
            torch.save(value, stream)
            return stream.getvalue()
        identity = get_identity(value)
        if identity not in self._entries:
            self._entries[identity] = len(self.tensors), value
            tensor = value.detach()
            self.tensors.append(tensor if is_dense(tensor) else tensor.contiguous())
        return self._entries[identity][0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._tensors = packed.tensors

    def persistent_load(self, reference: int | bytes) -> Any:
        if isinstance(reference, bytes):
            return torch.load(io.BytesIO(reference), weights_only=False)
        return self._tensors[reference]


def pack_value(value: object) -> Packed:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    return Packed(stream.getvalue(), pickler.tensors)


def is_plain(tensor: Tensor) -> bool:
    """Returns whether dtype, shape, strides and bytes describe `tensor` completely."""
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def is_dense(tensor: Tensor) -> bool:
    """Returns whether the elements fill one range of memory, in any order of dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def get_identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for aliases of one plain tensor, such as tied weights."""
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def view_bytes(tensor: Tensor) -> Tensor:
    """Returns the memory of a dense tensor as a flat uint8 tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def find_tensors(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yields the plain tensors in nested mappings, lists and tuples, with their key paths."""
    if isinstance(value, Tensor):
        if is_plain(tensor := value.detach()):
            yield path, tensor
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, str | int):
                yield from find_tensors(item, (*path, key))


def get_paths(value: object, packed: Packed) -> list[KeyPath | None]:
    """Returns the first path in `value` of each tensor of `packed`, or None if it has none."""
    paths = {get_identity(tensor): path for path, tensor in reversed(list(find_tensors(value)))}
    return [paths.get(get_identity(tensor)) for tensor in packed.tensors]


def compute_checksum(tensor: Tensor) -> tuple[int, int]:
    """Returns the sums of a dense tensor's aligned words and of its remaining bytes."""
    data = view_bytes(tensor)
    word_bytes = torch.int64.itemsize
    word_count = len(data) // word_bytes if data.storage_offset() % word_bytes == 0 else 0
    aligned_bytes = word_count * word_bytes
    word_sum = int(data[:aligned_bytes].view(torch.int64).sum()) if word_count else 0
    return word_sum, int(data[aligned_bytes:].sum(dtype=torch.uint8))


def compute_fingerprint(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Returns a value that changes when one of the dense `tensors` is modified in place.

    The checksums detect writes through `.data`, which do not advance the version counter.
    """
    return [(tensor._version, *compute_checksum(tensor)) for tensor in tensors]
