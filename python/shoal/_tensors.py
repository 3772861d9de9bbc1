"""Checks on PyTorch tensors that need no import of PyTorch."""

from typing import Any


def exceeds_storage(tensor: Any) -> bool:
    """Returns whether a strided tensor has elements outside its storage, as after `resize_(0)`.

    PyTorch crashes when it copies such a view, so pass it to the extension, which rejects it.
    """
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
    required_bytes = (tensor.storage_offset() + span) * tensor.itemsize
    return bool(required_bytes > tensor.untyped_storage().nbytes() and span > 0)
