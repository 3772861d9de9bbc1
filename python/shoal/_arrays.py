"""Converts client arguments to arrays that the extension can read."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._results import Code, Error
from shoal._tensors import exceeds_storage


def to_contiguous(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """Returns `value` as a contiguous array or tensor.

    Python numbers and sequences are converted to `dtype`, if given. Other values keep their dtype.
    """
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, order="C")
    if hasattr(value, "data_ptr"):
        # The extension rejects the tensors that cannot be copied.
        return value if value.is_sparse or exceeds_storage(value) else value.contiguous()
    try:
        if not isinstance(value, list | tuple | int | float | complex):
            return np.asarray(memoryview(value), order="C")
        inferred = np.asarray(value)
        if dtype is None:
            return inferred
        if inferred.size > 0 and inferred.dtype.kind in "fc" and dtype.kind in "biu":
            raise TypeError(f"it has dtype {inferred.dtype}, but the variable has {dtype}")
        return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"invalid value: {error}") from None


def to_row_ids(ids: Any) -> NDArray[np.int64]:
    if hasattr(ids, "data_ptr") and not ids.is_sparse and exceeds_storage(ids):
        raise Error(Code.INVALID_ARGUMENT, "ids is a view of storage that was freed or shrunk")
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"invalid ids: {error}") from None
    if array.dtype.kind not in "iu" and array.size > 0:
        raise Error(Code.INVALID_ARGUMENT, f"ids must be integers, not {array.dtype}")
    return array.astype(np.int64, order="C", copy=not array.flags.aligned)


def get_rows_shape(ids: NDArray[np.int64], rows: Any) -> tuple[int, ...]:
    """Returns the shape of `rows`, with the leading axes that match `ids` flattened."""
    shape = tuple(rows.shape)
    if ids.ndim != 1 and shape[: ids.ndim] == ids.shape:
        return (ids.size, *shape[ids.ndim :])
    return shape


def check_out_shape(out: Any, expected: tuple[int, ...]) -> None:
    """Accepts `expected`, or a flat buffer, whose size the library checks."""
    shape = tuple(getattr(out, "shape", ()))
    if len(shape) > 1 and shape != expected:
        raise Error(Code.INVALID_ARGUMENT, f"out has shape {shape}, expected {expected}")


def to_unsigned(name: str, value: Any, bit_count: int, *, minimum: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(Code.INVALID_ARGUMENT, f"{name} is {value!r}, expected an integer") from None
    if not minimum <= number < 1 << bit_count:
        raise Error(
            Code.INVALID_ARGUMENT, f"{name} is {number}, expected {minimum} to 2**{bit_count} - 1"
        )
    return number


def to_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    dims = shape if isinstance(shape, Iterable) else [shape]
    return tuple(to_unsigned("a dimension of shape", dim, 63) for dim in dims)
