"""Contiguous staging copies of tensors whose memory the extension cannot use directly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import Code, Error
from shoal._tensors import exceeds_storage

_STRIDED = torch.strided  # Attributes of the torch module are slow to look up.


def is_directly_usable(tensor: Tensor) -> bool:
    """Returns whether the tensor's memory holds exactly its values, in row-major order."""
    return (
        tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
        and (type(tensor) is Tensor or not hasattr(tensor, "trigger_wait"))
    )


def _unwrap_async(tensor: Any) -> Tensor:
    """Waits for a functional collective's result, which has no storage, and unwraps it."""
    inner: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return inner


def make_readable(tensor: Tensor) -> Tensor:
    """Returns `tensor` or a contiguous copy. An invalid tensor is left for the group to reject."""
    tensor = _unwrap_async(tensor)
    if is_directly_usable(tensor) or tensor.layout is not torch.strided or exceeds_storage(tensor):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def copy_if_aliased(tensor: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """Like `make_readable`, but also copies `tensor` if it overlaps one of `outputs`."""
    tensor = make_readable(tensor)
    start = tensor.data_ptr()
    overlaps = any(-tensor.nbytes < start - out.data_ptr() < out.nbytes for out in outputs)
    return tensor.detach().clone() if overlaps and not exceeds_storage(tensor) else tensor


def get_element_counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a flat copy of all `tensors`, or an invalid one for the group to reject."""
    if (invalid := _find_freed_view(tensors)) is not None:
        return invalid
    _check_same_dtype_and_device(tensors)
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _find_freed_view(tensors: Sequence[Tensor]) -> Tensor | None:
    for tensor in tensors:
        if tensor.layout is torch.strided and exceeds_storage(tensor):
            return tensor
    return None


def _check_same_dtype_and_device(tensors: Sequence[Tensor]) -> None:
    if len({(tensor.dtype, tensor.is_cpu) for tensor in tensors}) != 1:
        kinds = {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the tensors of a list must have one dtype and device, but have {sorted(kinds)}",
        )


class Staging:
    """Provides the output buffers of a call, and copies them to the caller's tensors afterwards."""

    __slots__ = ("_copies",)

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def make_writable(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` or a staging copy. It has the same values, as in-place calls require."""
        tensor = _unwrap_async(tensor)
        staged = make_readable(tensor)
        if staged is not tensor:
            self._copies.append((tensor, staged))
        return staged

    def make_flat_output(self, tensors: Sequence[Tensor], flat: Tensor | None = None) -> Tensor:
        """Returns `flat`, or a new flat tensor, whose slices are copied back to `tensors`."""
        if (invalid := _find_freed_view(tensors)) is not None:
            return invalid
        counts = get_element_counts(tensors)
        if flat is None:
            _check_same_dtype_and_device(tensors)
            flat = tensors[0].new_empty(sum(counts))
        self._copies += zip(tensors, flat.split_with_sizes(counts), strict=True)
        return flat

    def copy_back(self) -> None:
        if not self._copies:
            return
        # Unlike no_grad, this also allows writes to tensors that were created in inference mode.
        with torch.inference_mode():
            for tensor, staged in self._copies:
                tensor.copy_(staged.view_as(tensor))
        self._copies.clear()
