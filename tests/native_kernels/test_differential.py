"""Compares every native kernel with TensorFlow's on seeded random cases.

SHOAL_SEED selects other cases, and SHOAL_ROUNDS multiplies their number.
"""

import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from native_kernels import native_ops
from native_kernels.cases import find_case_generator, make_case
from native_kernels.engines import (
    Case,
    NativeEngine,
    Result,
    TensorFlowEngine,
    Variable,
    get_dtype,
    iterate_arrays,
)
from native_kernels.workloads import WORKLOADS
from tensorflow.python.framework import op_def_registry

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("SHOAL_BUILD_DIR", ROOT / "build/dev")) / "bin/run_kernels"
SANITIZED_PROGRAM = ROOT / "build/asan/bin/run_kernels"
KERNELS = native_ops.list_kernels(PROGRAM)
SEED = int(os.environ.get("SHOAL_SEED", "0"))
CASES_PER_OP = 48 * int(os.environ.get("SHOAL_ROUNDS", "1"))

# These kernels use files, and are compared with TensorFlow in tests/checkpoint.
CHECKPOINT_FAMILY = "Checkpoints"

# Shoal's own ops are compared with a reference implementation in tests/client.
TENSORFLOW_KERNELS = [kernel for kernel in KERNELS if not kernel.op.startswith("Shoal")]

# VariableV2 is covered by every case that has a reference input.
COMPARED_KERNELS = [
    kernel
    for kernel in TENSORFLOW_KERNELS
    if kernel.family != CHECKPOINT_FAMILY and kernel.op != "VariableV2"
]

# TensorFlow does not validate all input shapes of these ops, and may crash on invalid ones.
UNVALIDATED_OPS = re.compile(
    "ResourceGather|ResourceScatter[^N].*|.*Adadelta|.*Amsgrad|Stateless.*Int"
)
UNSUPPORTED_TYPE_ERROR = re.compile(
    "Could not find device|No (OpKernel|WhereOp)|list of allowed|type is not supported"
)

# Ops that round more than once, or whose functions differ from one math library to the next.
INEXACT_OPS = re.compile(
    ".*Apply.*|.*Scatter.*(Add|Sub|Mul|Div)|ScatterNd|.*Sum|.*Prod|Mean|L2Loss|AddN|Range|Pow|"
    "SquaredDifference|R?[sS]qrt|Reciprocal|Exp(m1)?|Log(1p)?|Sin|Cos|Tanh|Sigmoid|_Unary.*"
)
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-6, "float64": 1e-13}


@pytest.fixture(scope="module")
def native_engines():
    """One engine for each instruction set, and one built with sanitizers."""
    engines = [NativeEngine(PROGRAM, isa) for isa in "012"] + [NativeEngine(SANITIZED_PROGRAM)]
    yield engines
    for engine in engines:
        engine.close()


def mutate_input(case: Case, rng: np.random.Generator) -> None:
    """Changes the shape of one input, or one value of a small integer input."""
    slots = [(case.inputs, index) for index in range(len(case.inputs))]
    container, index = slots[rng.integers(len(slots))]
    if isinstance(container[index], list):
        container, index = container[index], rng.integers(len(container[index]))
    operand = container[index]
    array = operand.value if isinstance(operand, Variable) else operand
    if array is None or array.size == 0:
        return
    if array.dtype.kind == "i" and array.size <= 4 and rng.random() < 0.6:
        array = array.copy()
        array.flat[rng.integers(array.size)] = rng.choice([-7, -2, 6, 9])
    elif array.ndim > 0 and rng.random() < 0.6:
        array = np.concatenate([array, array], axis=rng.integers(array.ndim))
    else:
        array = np.stack([array, array])
    container[index] = Variable(array) if isinstance(operand, Variable) else array


def assert_close(case: Case, actual: np.ndarray, expected: np.ndarray) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    dtype = get_dtype(actual)
    if not (dtype.is_floating or dtype.is_complex):
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[dtype.real_dtype.name] if INEXACT_OPS.fullmatch(case.op) else 0
    if dtype.is_complex and "Mul" in case.op:
        tolerance = TOLERANCES[dtype.real_dtype.name]
    # The rounding error of a sum scales with its terms, which may be far larger than the result.
    terms = max([array.size for array in iterate_arrays(case)] + [1]) / max(actual.size, 1)
    tolerance *= max(terms, 1) ** 0.5
    is_sum = re.search("Apply|Scatter|Sum|Mean|AddN|Range", case.op) or dtype.is_complex
    wide = np.complex128 if dtype.is_complex else np.float64
    np.testing.assert_allclose(
        actual.astype(wide), expected.astype(wide), tolerance, tolerance * (10 if is_sum else 1e-2)
    )


def assert_same_result(case: Case, actual: Result, expected: Result) -> None:
    assert actual.code == expected.code, f"native: {actual.message}\nTensorFlow: {expected.message}"
    if actual.code == 0:
        assert len(actual.values) == len(expected.values)
        for pair in zip(actual.values, expected.values, strict=True):
            assert_close(case, *pair)


def is_documented_difference(case: Case, actual: Result, expected: Result) -> bool:
    """Whether docs/native-ops.md lists this difference from TensorFlow."""
    if expected.code == tf.errors.INTERNAL:
        return actual.code != 0
    if (actual.code, expected.code) == (0, tf.errors.INVALID_ARGUMENT):
        return any(array.size == 0 for array in iterate_arrays(case))
    return False


def run_widened(reference_engine: TensorFlowEngine, case: Case, name: str) -> Result:
    """Runs TensorFlow in a wider type, for a type that only the native kernel supports."""
    dtype = tf.as_dtype(name)
    narrow, wide = dtype.as_numpy_dtype, np.float32 if dtype.is_floating else np.int64

    def widen(operand):
        if isinstance(operand, Variable):
            return Variable(widen(operand.value))
        return operand.astype(wide) if operand.dtype == narrow else operand

    result = reference_engine.run(
        Case(case.op, [widen(operand) for operand in case.inputs], case.attributes)
    )
    result.values = [
        array.astype(narrow) if array.dtype == wide and case.op != "Where" else array
        for array in result.values
    ]
    return result


def describe_case(case: Case) -> str:
    inputs = [
        f"{array.dtype}{list(array.shape)}{array.tolist() if 0 < array.size <= 4 else ''}"
        for array in iterate_arrays(case)
    ]
    return f"{case.op}({', '.join(inputs)}) {case.attributes}"


def get_dtypes(kernel: native_ops.Kernel) -> list[str]:
    types = [name for name in kernel.types if name != "resource"]
    return types or ["float32", "int64", "bool" if kernel.op == "Snapshot" else "string"]


def check_case(
    reference_engine: TensorFlowEngine,
    native_engines: list[NativeEngine],
    kernel: native_ops.Kernel,
    case_index: int,
) -> str | None:
    """Returns the case's dtype if both engines succeeded. Each dtype's first case is basic."""
    types = get_dtypes(kernel)
    dtype, is_basic = types[case_index % len(types)], case_index < len(types)
    seed = [SEED, zlib.crc32(kernel.op.encode()), case_index]
    case = make_case(seed, kernel.op, dtype, is_basic)
    rng = np.random.default_rng([*seed, 1])
    is_mutated = not is_basic and case.inputs and rng.random() < 0.25
    if is_mutated:
        mutate_input(case, rng)

    actual = native_engines[rng.integers(len(native_engines))].run(
        case, donate_inputs=rng.random() < 0.5
    )
    if (
        is_mutated
        and actual.code == tf.errors.INVALID_ARGUMENT
        and UNVALIDATED_OPS.fullmatch(case.op)
    ):
        return None
    expected = reference_engine.run(case)
    if UNSUPPORTED_TYPE_ERROR.search(expected.message):
        if not is_basic:
            return None
        expected = run_widened(reference_engine, case, dtype)
    if is_documented_difference(case, actual, expected):
        return None
    try:
        assert_same_result(case, actual, expected)
    except AssertionError as error:
        raise AssertionError(f"case {case_index}: {describe_case(case)}\n{error}") from None
    return dtype if actual.code == 0 else None


@pytest.mark.parametrize("kernel", COMPARED_KERNELS, ids=lambda kernel: kernel.op)
def test_kernel_matches_tensorflow(kernel, native_engines):
    assert find_case_generator(kernel.op), f"cases.py has no generator for {kernel.op}"
    reference_engine = TensorFlowEngine()
    succeeded = {
        check_case(reference_engine, native_engines, kernel, case_index)
        for case_index in range(CASES_PER_OP)
    }
    assert succeeded >= set(get_dtypes(kernel))


@pytest.mark.parametrize("name", WORKLOADS)
def test_multithreaded_kernel_matches_tensorflow(name, native_engines):
    case = WORKLOADS[name](3 * 2**20)
    assert_same_result(
        case, native_engines[2].run(case, donate_inputs=True), TensorFlowEngine().run(case)
    )


@pytest.mark.parametrize("state_length", [3, 4, 64])
def test_rng_read_and_skip_ignores_extra_state_elements(state_length, native_engines):
    state = np.arange(1000, 1000 + state_length, dtype=np.int64)
    algorithm, delta = np.array(1, np.int32), np.array(5, np.uint64)
    case = Case("RngReadAndSkip", [Variable(state), algorithm, delta])
    expected = TensorFlowEngine().run(case)
    assert [value.tolist() for value in expected.values] == [
        [1000, 1001, 1002],
        [1000 + 5 * 256, *state[1:]],
    ]
    for engine in native_engines:
        assert_same_result(case, engine.run(case), expected)


def test_checkpoint_kernels_are_tested_separately():
    tests = "".join(path.read_text() for path in (ROOT / "tests/checkpoint").glob("*.py"))
    assert [k.op for k in KERNELS if k.family == CHECKPOINT_FAMILY and k.op not in tests] == []


def test_output_names_match_tensorflow():
    for kernel in TENSORFLOW_KERNELS:
        assert kernel.outputs == tuple(
            out.name for out in op_def_registry.get(kernel.op).output_arg
        )
    assert len({kernel.op for kernel in KERNELS}) == len(KERNELS)


def test_native_ops_page_is_up_to_date():
    assert (ROOT / "docs/native-ops.md").read_text() == native_ops.format_page(KERNELS), (
        native_ops.__doc__
    )
