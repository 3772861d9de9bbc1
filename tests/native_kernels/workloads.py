"""Typical cases for each kernel family, as functions of the approximate element count."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from native_kernels.engines import Case, Variable

ROW_LENGTH = 64


@functools.cache
def make_floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32) + np.float32(0.5)


def make_scalars(*values: float) -> list[np.ndarray]:
    return [np.array(value, np.float32) for value in values]


def make_ints(values: int | list[int]) -> np.ndarray:
    return np.array(values, np.int32)


def make_ids(count: int, end: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, end, count)


def make_rows(count: int) -> np.ndarray:
    return make_floats(count // ROW_LENGTH, ROW_LENGTH)


def make_pair(count: int) -> list[np.ndarray]:
    return [make_floats(count), make_floats(count)[::-1].copy()]


def make_variables(variable_count: int, count: int) -> list[Variable]:
    return [Variable(make_rows(count)) for _ in range(variable_count)]


def make_row_indices(count: int) -> np.ndarray:
    return make_ids(count // ROW_LENGTH, count // ROW_LENGTH)


def make_unique_row_indices(count: int) -> np.ndarray:
    """TensorFlow's sparse optimizer kernels have a data race on duplicate indices."""
    return np.random.default_rng(count).permutation(count // ROW_LENGTH)


def make_square_matrix(count: int) -> np.ndarray:
    side = int(count**0.5) + 1
    return make_floats(side, side)


def make_random_case(op: str, count: int) -> Case:
    stream = [np.array([1], np.uint64), np.array([2, 3], np.uint64), make_ints(1)]
    return Case(op, [make_ints([count]), *stream])


WORKLOADS: dict[str, Callable[[int], Case]] = {
    "AssignAddVariableOp": lambda n: Case(
        "AssignAddVariableOp", [*make_variables(1, n), make_rows(n)]
    ),
    "ResourceGather": lambda n: Case(
        "ResourceGather", [*make_variables(1, n), make_row_indices(n)], {"dtype": tf.float32}
    ),
    "GatherV2, single elements": lambda n: Case(
        "GatherV2", [make_floats(n), make_ids(n, n), make_ints(0)]
    ),
    "ResourceScatterAdd": lambda n: Case(
        "ResourceScatterAdd", [*make_variables(1, n), make_row_indices(n), make_rows(n)]
    ),
    "ResourceApplyAdam": lambda n: Case(
        "ResourceApplyAdam",
        [*make_variables(3, n), *make_scalars(0.9, 0.99, 0.01, 0.9, 0.99, 1e-7), make_rows(n)],
    ),
    "ResourceApplyFtrl": lambda n: Case(
        "ResourceApplyFtrl",
        [*make_variables(3, n), make_rows(n), *make_scalars(0.5, 0.1, 0.1, -0.5)],
    ),
    "ResourceSparseApplyAdagradV2": lambda n: Case(
        "ResourceSparseApplyAdagradV2",
        [
            *make_variables(2, n),
            *make_scalars(0.01, 1e-7),
            make_rows(n),
            make_unique_row_indices(n),
        ],
    ),
    "Mul": lambda n: Case("Mul", make_pair(n)),
    "Mul by a scalar": lambda n: Case("Mul", [make_floats(n), *make_scalars(3)]),
    "AddV2 of a row": lambda n: Case("AddV2", [make_rows(n), make_floats(ROW_LENGTH)]),
    "Sqrt": lambda n: Case("Sqrt", [make_floats(n)]),
    "Exp": lambda n: Case("Exp", [make_floats(n)]),
    "Log": lambda n: Case("Log", [make_floats(n)]),
    "Tanh": lambda n: Case("Tanh", [make_floats(n)]),
    "Less": lambda n: Case("Less", make_pair(n)),
    "Cast to float16": lambda n: Case("Cast", [make_floats(n)], {"DstT": tf.float16}),
    "Sum of all": lambda n: Case("Sum", [make_floats(n), make_ints([0])]),
    "Sum of each row": lambda n: Case("Sum", [make_rows(n), make_ints([1])]),
    "Max of each column": lambda n: Case("Max", [make_rows(n), make_ints([0])]),
    "UnsortedSegmentSum": lambda n: Case(
        "UnsortedSegmentSum", [make_rows(n), make_row_indices(n), make_ints(n // ROW_LENGTH)]
    ),
    "Unique": lambda n: Case("Unique", [make_ids(n // 4, n // 4)]),
    "SelectV2": lambda n: Case("SelectV2", [make_floats(n) < 1, *make_pair(n)]),
    "Fill": lambda n: Case("Fill", [make_ints([n]), *make_scalars(3)]),
    "Slice of columns": lambda n: Case(
        "Slice", [make_rows(2 * n), make_ints([0, 8]), make_ints([-1, ROW_LENGTH // 2])]
    ),
    "ConcatV2": lambda n: Case("ConcatV2", [[make_rows(n // 2)] * 2, make_ints(1)]),
    "Transpose": lambda n: Case("Transpose", [make_square_matrix(n), make_ints([1, 0])]),
    "StatelessRandomUniformV2": lambda n: make_random_case("StatelessRandomUniformV2", n),
    "StatelessTruncatedNormalV2": lambda n: make_random_case("StatelessTruncatedNormalV2", n),
}
