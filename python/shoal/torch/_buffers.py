"""Keeps a model's buffers, such as running means, identical on all members."""

import torch
from torch import Tensor
from torch.nn import Module

from shoal.torch._step_collectives import StepCollectives

_ALIGNMENT_BYTES = 16  # The size of the widest dtype.


class _Snapshot:
    """A copy of a list of tensors, stored in one flat byte tensor on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.flat = torch.empty(0)
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._views: list[Tensor] = []
        self._indices_by_dtype: dict[torch.dtype, list[int]] = {}

    def capture(self, tensors: list[Tensor]) -> None:
        layout = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if layout != self._layout:
            sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in tensors]
            self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device)
            self._views = [
                part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for part, tensor in zip(self.flat.split(sizes), tensors, strict=True)
            ]
            self._layout = layout
            self._indices_by_dtype = {}
            for index, tensor in enumerate(tensors):
                self._indices_by_dtype.setdefault(tensor.dtype, []).append(index)
        self._copy_tensors(self._views, tensors)

    def copy_to(self, tensors: list[Tensor]) -> None:
        self._copy_tensors(tensors, self._views)

    def _copy_tensors(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """On a GPU, PyTorch copies a list in one kernel only if it has one dtype."""
        with torch.no_grad():
            for indices in self._indices_by_dtype.values():
                torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


class Buffers:
    """Synchronizes a model's buffers from rank 0, as DistributedDataParallel does."""

    def __init__(self, collectives: StepCollectives, model: Module) -> None:
        self._collectives = collectives
        # Stores (module, name), not tensors, because a module may rebind a buffer to a new tensor.
        self._buffer_names = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._step_snapshot = _Snapshot(collectives.device)
        self._broadcast_snapshot = _Snapshot(collectives.device)

    def _get_tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._buffer_names]

    def save_snapshot(self) -> None:
        if self._buffer_names:
            self._step_snapshot.capture(self._get_tensors())

    def restore_snapshot(self) -> None:
        """Undoes the changes of a step that has failed."""
        if self._buffer_names:
            self._step_snapshot.copy_to(self._get_tensors())
        if self._collectives.may_write_after_failure:
            self._broadcast_snapshot = _Snapshot(self._collectives.device)

    def broadcast(self) -> None:
        """Sends rank 0's buffers to all members. No buffer changes until assign_received()."""
        if self._buffer_names:
            self._broadcast_snapshot.capture(self._get_tensors())
            self._collectives.broadcast(self._broadcast_snapshot.flat)

    def assign_received(self) -> None:
        if self._buffer_names:
            self._broadcast_snapshot.copy_to(self._get_tensors())
