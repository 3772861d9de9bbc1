"""Sends the state to a joining member from device to device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shoal import Group
from shoal.torch._device.agreement import DeviceFailureError
from shoal.torch._device.elastic import Session
from shoal.torch._transport import HostTransport

# The size of one call, and of the device memory that a transfer needs on each side.
_CHUNK_BYTES = 64 << 20


class DeviceTransport:
    """A TensorTransport that makes a device group of the two members for each transfer.

    The data passes through a staging buffer, because an aborted call may write to its output later.
    If the device group fails while both members are alive, they repeat the transfer on the host.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._host_transport = HostTransport(group)

    def send(self, tensors: Sequence[Tensor], member: int) -> None:
        if not self._transfer(tensors, self._group.member, member):
            self._host_transport.send(tensors, member)

    def receive(self, tensors: Sequence[Tensor], member: int) -> None:
        if not self._transfer(tensors, member, self._group.member):
            self._host_transport.receive(tensors, member)

    def _transfer(self, tensors: Sequence[Tensor], sender: int, receiver: int) -> bool:
        """Returns whether the device group succeeded. A subgroup's calls raise after a loss."""
        with self._group.subgroup(map(self._group.members.index, [sender, receiver])) as pair:
            session = Session(pair, self._device)
            try:
                session.connect()
                for pieces in _split_into_chunks(tensors):
                    self._transfer_chunk(session, pieces, is_sender=pair.rank == 0)
            except DeviceFailureError:
                return False
            finally:
                session.close()
                session.device_group.wait_until_unwatched()
        return True

    def _transfer_chunk(self, session: Session, pieces: list[Tensor], *, is_sender: bool) -> None:
        sizes = [piece.numel() for piece in pieces]
        staging = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        staged_pieces = staging.split(sizes)
        if is_sender:
            torch._foreach_copy_(staged_pieces, pieces)
        session.start_broadcast(staging, 0)
        session.finish()
        if not is_sender:
            torch._foreach_copy_(pieces, staged_pieces)


def _split_into_chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Splits and groups flat uint8 `tensors` into lists of at most _CHUNK_BYTES."""
    pieces: list[Tensor] = []
    size_bytes = 0
    for tensor in tensors:
        for piece in tensor.split(_CHUNK_BYTES):
            if size_bytes + piece.numel() > _CHUNK_BYTES:
                yield pieces
                pieces, size_bytes = [], 0
            pieces.append(piece)
            size_bytes += piece.numel()
    if pieces:
        yield pieces
