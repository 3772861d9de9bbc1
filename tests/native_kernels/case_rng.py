"""Seeded random shapes, values and indices for kernel test cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from native_kernels.engines import Variable
from tensorflow.python.framework import op_def_registry


class CaseRng:
    """Draws the inputs of one test case. As in NumPy, a method is named after what it returns.

    If `is_basic`, the case has no empty tensor, special value or invalid input.
    """

    def __init__(self, seed: int | list[int], op: str, dtype: str, is_basic: bool) -> None:
        self.generator = np.random.default_rng(seed)
        self.op = op
        self.dtype = tf.as_dtype(dtype)
        self.is_basic = is_basic
        self.index_type = np.int32 if self.bernoulli(0.5) else np.int64

    def bernoulli(self, probability: float) -> bool:
        return bool(self.generator.random() < probability)

    def edge_case(self, probability: float) -> bool:
        """Whether to generate an edge case. Always false for a basic case."""
        return not self.is_basic and self.bernoulli(probability)

    def integer(self, low: int, high: int) -> int:
        """Both bounds are inclusive."""
        return int(self.generator.integers(low, high + 1))

    def choice(self, *choices: Any) -> Any:
        return choices[self.integer(0, len(choices) - 1)]

    def dim(self) -> int:
        return 0 if self.edge_case(0.06) else self.integer(1, 5)

    def shape(self, min_rank: int = 0, max_rank: int = 4) -> list[int]:
        """With probability 0.4, one axis is long enough to fill SIMD vectors, tiles and blocks."""
        shape = [self.dim() for _ in range(self.integer(min_rank, max_rank))]
        if shape and self.bernoulli(0.4):
            length = self.integer(30, 70) if len(shape) > 2 else self.choice(33, 70, 131, 1100)
            shape[self.integer(0, len(shape) - 1)] = length
        return shape

    def broadcastable_shape(self, shape: list[int]) -> list[int]:
        kept = shape[self.integer(0, len(shape)) :] if self.bernoulli(0.4) else shape
        return [1 if self.bernoulli(0.25) else dim for dim in kept]

    def axis(self, rank: int) -> int:
        return self.integer(-rank, max(rank - 1, 0))

    def values(
        self,
        shape: Sequence[int],
        special: bool = True,
        low: int | None = None,
        dtype: tf.DType | None = None,
    ) -> np.ndarray:
        """`special` allows NaN, infinity and the limits of the type. `low` is a lower bound."""
        dtype = dtype or self.dtype
        if dtype == tf.string:
            strings = np.array([b"", b"a", b"\0b", b"word" * 9, b"\xff"], dtype=object)
            return np.array(strings[self.generator.integers(0, 5, shape)], dtype=object)
        if dtype == tf.bool:
            return np.asarray(self.generator.random(shape) < self.choice(0.02, 0.5, 0.98))
        if dtype.is_integer:
            low = low if low is not None else 0 if dtype.is_unsigned else -9
            array = np.array(
                self.generator.integers(int(np.ceil(low)), 10, shape), dtype.as_numpy_dtype
            )
            special_values = [dtype.max, dtype.min + 1, dtype.max - 1, 0]
        else:
            array = self.generator.uniform(-3 if low is None else low, 3, shape)
            if dtype.is_complex:
                array = array + 1j * self.generator.uniform(-3, 3, shape)
            array = np.array(array, dtype.as_numpy_dtype)
            special_values = [
                np.nan,
                np.inf,
                -np.inf,
                0.0,
                -0.0,
                0.5,
                2.5,
                -1.0,
                100.0,
                -100.0,
                1e-3,
            ]
        if special and array.size and not dtype.is_complex and self.edge_case(0.5):
            for index in self.generator.integers(0, array.size, 4):
                array.flat[index] = self.choice(*special_values)
        return array

    def typed_array(self, value: Any) -> np.ndarray:
        return np.array(value, self.dtype.as_numpy_dtype)

    def index_array(self, values: Any) -> np.ndarray:
        return np.array(values, self.index_type)

    def indices(self, shape: list[int], end: int) -> np.ndarray:
        """Values in [0, `end`), except for one out-of-range index in an edge case."""
        array = self.index_array(self.generator.integers(0, max(end, 1), shape))
        if array.size and self.edge_case(0.15):
            array.flat[self.integer(0, array.size - 1)] = self.choice(-1, end, 2**31 - 1, -(2**31))
        return array

    def coordinates(self, shape: list[int]) -> tuple[np.ndarray, list[int]]:
        """Returns coordinates into the leading axes of `shape`, and the shape that they select."""
        outer = self.shape(1, 2)
        depth = self.integer(1, len(shape))
        columns = [self.indices(outer, dim) for dim in shape[:depth]]
        return np.stack(columns, axis=-1), outer + shape[depth:]

    def variable(self, shape: list[int], **options: Any) -> Variable:
        return (
            Variable(None, self.dtype)
            if self.edge_case(0.03)
            else Variable(self.values(shape, **options))
        )

    def flags(self, *names: str) -> dict[str, bool]:
        """Random values for those boolean attributes in `names` that the op has."""
        op_attributes = {attribute.name for attribute in op_def_registry.get(self.op).attr}
        return {name: self.bernoulli(0.5) for name in names if name in op_attributes}
