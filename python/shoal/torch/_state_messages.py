"""Sends the state from one member to another, tensor by tensor.

A header describes the tensors, and their bytes follow. They are sent from where they are, and
received directly into the receiver's own tensors wherever it has matching ones.
"""

import pickle
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from shoal import Group
from shoal.torch._packing import (
    KeyPath,
    Packed,
    find_tensors,
    get_paths,
    is_dense,
    pack_value,
    view_bytes,
)
from shoal.torch._state import State
from shoal.torch._transport import HostTransport, TensorTransport


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_cpu: bool


class _Header(NamedTuple):
    description: list[str]
    is_from_step: bool
    skeleton: bytes
    tensors: list[tuple[KeyPath | None, _Layout]]


def _get_layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_cpu)


class _Destinations:
    """Chooses the memory that each tensor is received into."""

    def __init__(self, state: State) -> None:
        self._own_tensors: dict[KeyPath | None, Tensor] = dict(find_tensors(state.capture()))
        self._device = state.device
        # The address ranges already chosen, by the address of their storage.
        self._used_ranges: defaultdict[int, list[range]] = defaultdict(list)

    def choose_tensor(self, path: KeyPath | None, layout: _Layout) -> Tensor:
        own = self._own_tensors.get(path)
        if own is not None and _get_layout(own) == layout and is_dense(own) and self._reserve(own):
            return own
        device = "cpu" if layout.is_cpu else self._device
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)

    def _reserve(self, tensor: Tensor) -> bool:
        """Returns False if `tensor` overlaps one already chosen, as an average of the weights that
        starts as their alias does."""
        addresses = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        used_ranges = self._used_ranges[tensor.untyped_storage().data_ptr()]
        if any(used.start < addresses.stop and addresses.start < used.stop for used in used_ranges):
            return False
        used_ranges.append(addresses)
        return True


class StateChannel:
    """Both methods take the peer's member id, and raise an ABORTED Error if it is lost."""

    def __init__(self, group: Group, state: State, transport: TensorTransport) -> None:
        self._state = state
        self._header_transport = HostTransport(group)
        self._transport = transport

    def send(self, member: int, *, is_from_step: bool) -> None:
        contents = self._state.capture()
        packed = pack_value(contents)
        header = _Header(
            self._state.describe(with_strides=True),
            is_from_step,
            packed.skeleton,
            list(zip(get_paths(contents, packed), map(_get_layout, packed.tensors), strict=True)),
        )
        self._header_transport.send_bytes(pickle.dumps(header), member)
        self._transport.send([view_bytes(t) for t in packed.tensors if t.numel()], member)

    def receive(self, member: int) -> tuple[Packed, bool]:
        """Returns the contents, which the caller must load, and the sender's `is_from_step`.

        After an error, the state's tensors may be partly overwritten.
        """
        # Unpickling is safe: the sender runs the same program, and authenticated with the job's
        # secret.
        header: _Header = pickle.loads(self._header_transport.receive_bytes(member))
        self._state.check_description(header.description, f"member {member}", with_strides=True)
        destinations = _Destinations(self._state)
        tensors = [destinations.choose_tensor(path, layout) for path, layout in header.tensors]
        self._transport.receive([view_bytes(t) for t in tensors if t.numel()], member)
        return Packed(header.skeleton, tensors), header.is_from_step
