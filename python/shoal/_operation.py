"""Converts the inputs, attributes and outputs of Client.run to and from the extension's format."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._arrays import to_contiguous
from shoal._native import get_dtype_number
from shoal._results import Code, Error

type Array = tuple[Any, tuple[int, ...]]  # (elements, shape)


class _Kind(enum.IntEnum):
    """Mirrors shoal_attribute_kind."""

    INT = 0
    FLOAT = 1
    BOOL = 2
    TYPE = 3
    STRING = 4
    SHAPE = 5
    TENSOR = 6


_ATTRIBUTE_DTYPES = {
    _Kind.INT: "int64",
    _Kind.FLOAT: "float32",
    _Kind.BOOL: "bool",
    _Kind.TYPE: "int32",
}


def pack_array(value: Any) -> Array:
    # The object dtype preserves trailing NUL bytes, which NumPy's string dtypes strip.
    array = np.array(value, object) if _contains_strings(value) else to_contiguous(value, None)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        return tuple(map(_encode_string, array.flat)), array.shape
    return array, tuple(array.shape)


def unpack_array(elements: Any, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    if dtype == "string":
        return np.array(elements, object).reshape(shape)
    if dtype == "bfloat16":
        raise Error(
            Code.INVALID_ARGUMENT, "the op has run, but NumPy has no bfloat16 for its output"
        )
    return np.ndarray(shape, dtype, elements)


def pack_attribute(name: str, value: Any) -> tuple[str, int, bool, int, tuple[Array, ...]]:
    is_list = isinstance(value, list)
    values = value if is_list else [value]
    kinds = set(map(_get_kind, values)) or {_Kind.INT}
    if kinds == {_Kind.INT, _Kind.FLOAT}:
        kinds = {_Kind.FLOAT}
    try:
        if len(kinds) > 1:
            raise TypeError("its values are of several kinds")
        (kind,) = kinds
        return name, kind, is_list, len(values), _pack_values(kind, values)
    except (TypeError, OverflowError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"invalid attribute {name}: {error}") from None


def resolve_dtype(dtype: Any) -> tuple[str, int]:
    """Returns the name and shoal_dtype of a dtype of NumPy or PyTorch, or of its name."""
    try:
        name = _get_dtype_name(dtype)
        return name, get_dtype_number(name)
    except TypeError as error:
        raise Error(Code.INVALID_ARGUMENT, f"invalid dtype: {error}") from None


def _pack_values(kind: _Kind, values: list[Any]) -> tuple[Array, ...]:
    if kind == _Kind.TENSOR:
        return tuple(map(pack_array, values))
    if kind == _Kind.SHAPE:
        return tuple((b"", tuple(-1 if n is None else n for n in shape)) for shape in values)
    if kind == _Kind.TYPE:
        values = [get_dtype_number(_get_dtype_name(dtype)) for dtype in values]
    return (
        pack_array(values if kind == _Kind.STRING else np.array(values, _ATTRIBUTE_DTYPES[kind])),
    )


def _get_kind(value: Any) -> _Kind:
    match value:
        case bool() | np.bool_():
            return _Kind.BOOL
        case int() | np.integer():
            return _Kind.INT
        case float() | np.floating():
            return _Kind.FLOAT
        case str() | bytes():
            return _Kind.STRING
        case tuple():
            return _Kind.SHAPE
    # The name comparison matches torch.dtype without importing PyTorch.
    is_type = isinstance(value, type | np.dtype) or type(value).__name__ == "dtype"
    return _Kind.TYPE if is_type else _Kind.TENSOR


def _get_dtype_name(dtype: Any) -> str:
    if not isinstance(dtype, type | np.dtype):
        return str(dtype).removeprefix("torch.")
    return "string" if np.dtype(dtype).kind in "OSU" else str(np.dtype(dtype))


def _contains_strings(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _contains_strings(value[0])
    return isinstance(value, str | bytes)


def _encode_string(text: object) -> bytes:
    if not isinstance(text, str | bytes):
        raise Error(Code.INVALID_ARGUMENT, f"{text!r} is neither a number nor a string")
    return text.encode() if isinstance(text, str) else text
