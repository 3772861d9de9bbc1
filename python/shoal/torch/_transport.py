"""Moves the bytes of tensors from one member to another."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shoal import Group

# Chosen not to collide with the tags of the program's own messages.
_TAG = 0x5354_4154_4500_0000

# The size of one message, and so of the host copy of a tensor that is on another device.
_CHUNK_BYTES = 16 << 20


class TensorTransport(Protocol):
    """Transfers flat uint8 tensors on any device. Both sides pass tensors of the same lengths.

    `member` is the peer's member id. If it is lost, the call raises an Error with the code ABORTED.
    """

    def send(self, tensors: Sequence[Tensor], member: int) -> None: ...

    def receive(self, tensors: Sequence[Tensor], member: int) -> None: ...


class HostTransport:
    """A TensorTransport over the group's point-to-point messages."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def send(self, tensors: Sequence[Tensor], member: int) -> None:
        rank = self._group.members.index(member)
        for tensor in tensors:
            for chunk in tensor.split(_CHUNK_BYTES):
                self._group.send(chunk.cpu(), rank, _TAG)

    def receive(self, tensors: Sequence[Tensor], member: int) -> None:
        rank = self._group.members.index(member)
        for tensor in tensors:
            for chunk in tensor.split(_CHUNK_BYTES):
                host_chunk = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
                self._group.receive(host_chunk, rank, _TAG)
                if host_chunk is not chunk:
                    chunk.copy_(host_chunk)

    def send_bytes(self, data: bytes, member: int) -> None:
        """Sends nonempty `data`, whose length the receiver does not know."""
        length = torch.tensor([len(data)], device="cpu")
        self.send([length, torch.frombuffer(bytearray(data), dtype=torch.uint8)], member)

    def receive_bytes(self, member: int) -> bytearray:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive([length], member)
        data = bytearray(int(length))
        self.receive([torch.frombuffer(data, dtype=torch.uint8)], member)
        return data
