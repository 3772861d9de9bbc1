"""Random test cases for every native op.

A case generator returns the op's inputs, or a tuple of the Case fields that follow `op`.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from native_kernels.case_rng import CaseRng
from native_kernels.engines import Case, Variable
from tensorflow.python.framework import op_def_registry

type CaseFields = list[Any] | tuple[Any, ...]
type CaseGenerator = Callable[[CaseRng], CaseFields]

CASE_GENERATORS: dict[str, CaseGenerator] = {}


def generate_cases_for(pattern: str) -> Callable[[CaseGenerator], CaseGenerator]:
    """Registers a case generator for the ops that match `pattern`. The first match is used."""

    def register(function: CaseGenerator) -> CaseGenerator:
        CASE_GENERATORS[pattern] = function
        return function

    return register


def find_case_generator(op: str) -> CaseGenerator | None:
    return next(
        (generator for pattern, generator in CASE_GENERATORS.items() if re.fullmatch(pattern, op)),
        None,
    )


def make_case(seed: int | list[int], op: str, dtype: str, is_basic: bool) -> Case:
    fields = find_case_generator(op)(CaseRng(seed, op, dtype, is_basic))
    return Case(op, *fields) if isinstance(fields, tuple) else Case(op, fields)


@generate_cases_for("VarHandleOp")
def _(rng: CaseRng) -> CaseFields:
    return [], {"dtype": rng.dtype, "shape": rng.shape(), "shared_name": "name"}


@generate_cases_for("ReadVariableOp")
def _(rng: CaseRng) -> CaseFields:
    return [rng.variable(rng.shape())], {"dtype": tf.int8 if rng.edge_case(0.2) else rng.dtype}


@generate_cases_for("VarIsInitializedOp|IsVariableInitialized")
def _(rng: CaseRng) -> CaseFields:
    return [Variable(None, rng.dtype) if rng.bernoulli(0.5) else Variable(rng.values([2]))]


@generate_cases_for("DestroyResourceOp")
def _(rng: CaseRng) -> CaseFields:
    return [Variable(None, rng.dtype)], {"ignore_lookup_error": not rng.edge_case(0.5)}


@generate_cases_for("DisableCopyOnRead")
def _(rng: CaseRng) -> CaseFields:
    return [Variable(rng.values(rng.shape()))]


@generate_cases_for("VariableShape")
def _(rng: CaseRng) -> CaseFields:
    return [rng.variable(rng.shape())], {"out_type": tf.as_dtype(rng.index_type)}


@generate_cases_for("Assign(VariableOp)?")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    value = rng.values(rng.shape() if rng.edge_case(0.4) else shape)
    return [Variable(rng.values(shape)), value], rng.flags("validate_shape")


@generate_cases_for("Assign(Add|Sub)(VariableOp)?")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    return [rng.variable(shape), rng.values(shape)]


@generate_cases_for("(Resource)?CountUpTo")
def _(rng: CaseRng) -> CaseFields:
    attributes = {"limit": 0 if rng.edge_case(0.5) else 10}
    typed = {"T": rng.dtype} if rng.op.startswith("Resource") else {}
    return [Variable(rng.values([], special=False))], attributes | typed


@generate_cases_for("(Resource)?Gather(V2)?")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    batch = 0 if rng.op == "Gather" or rng.bernoulli(0.6) else rng.integer(0, len(shape) - 1)
    axis = rng.integer(batch, len(shape) - 1) if rng.op == "GatherV2" else batch
    indices = rng.indices(shape[:batch] + rng.shape(0, 2), shape[axis])
    if rng.op == "ResourceGather":
        if batch:  # TensorFlow does not check each batch's indices, and reads from the next batch.
            indices = indices % max(shape[axis], 1)
        return [rng.variable(shape), indices], {"batch_dims": batch, "dtype": rng.dtype}
    if rng.op == "Gather":
        return [rng.values(shape), indices]
    axis = rng.index_array(axis - len(shape) * rng.bernoulli(0.5))
    return [rng.values(shape), indices, axis], {"batch_dims": batch}


def draw_bad_indices_policy(rng: CaseRng) -> dict[str, str]:
    return {"bad_indices_policy": "IGNORE"} if rng.edge_case(0.3) else {}


@generate_cases_for("(Resource)?GatherNd")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    coordinates, _ = rng.coordinates(shape)
    if rng.op == "GatherNd":
        return [rng.values(shape), coordinates], draw_bad_indices_policy(rng)
    return [rng.variable(shape), coordinates], {"dtype": rng.dtype}


def draw_factors(rng: CaseRng, shape: list[int]) -> np.ndarray:
    """Returns values whose products neither overflow nor underflow."""
    if rng.dtype.is_integer:
        return rng.values(shape, special=False, low=1)
    return rng.typed_array(rng.generator.choice([1, -1, 1, -1, 1.25, 0.8], shape))


@generate_cases_for("(Resource)?Scatter(Update|Add|Sub|Mul|Div|Min|Max)")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1, 3)
    indices = rng.indices([rng.dim() for _ in range(rng.integer(0, 2))], shape[0])
    update_shape = [] if rng.bernoulli(0.2) else [*indices.shape, *shape[1:]]
    # The Min or Max of a NaN and a number is unspecified.
    special = rng.op.endswith(("Update", "Add", "Sub"))
    updates = rng.values(update_shape, special)
    if rng.op.endswith(("Mul", "Div")):
        updates = draw_factors(rng, update_shape)
    return [rng.variable(shape, special=special), indices, updates]


@generate_cases_for("(ResourceScatterNd|ScatterNd|TensorScatter)(Update|Add|Sub|Min|Max)|ScatterNd")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1, 3)
    coordinates, update_shape = rng.coordinates(shape)
    updates = rng.values(update_shape, special=False)
    if rng.op == "ScatterNd":
        return [coordinates, updates, rng.index_array(shape)], draw_bad_indices_policy(rng)
    target = rng.values if rng.op.startswith("Tensor") else rng.variable
    return [target(shape, special=False), coordinates, updates], draw_bad_indices_policy(rng)


@generate_cases_for("(Resource)?(Sparse)?Apply.*")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1 if "Sparse" in rng.op else 0, 3)
    rows = [rng.dim()] if "Sparse" in rng.op else shape[:1]
    validates_ranges = re.search("ProximalAdagrad|SparseApplyFtrl", rng.op)
    inputs = []
    for argument in op_def_registry.get(rng.op).input_arg:
        if argument.name in ("accum", "accum_update", "ms", "v", "vhat"):
            inputs.append(rng.variable(shape, special=False, low=2))
        elif argument.name == "mg":
            inputs.append(Variable(rng.typed_array(rng.generator.uniform(-0.5, 0.5, shape))))
        elif argument.name in ("var", "m", "mom", "linear"):
            inputs.append(rng.variable(shape, special=False))
        elif argument.name in ("grad", "delta"):
            inputs.append(rng.values(rows + shape[1:], special=False))
            if (
                inputs[-1].size
                and not re.search("Ftrl|Proximal|Max|Amsgrad", rng.op)
                and rng.edge_case(0.3)
            ):
                inputs[-1].flat[0] = np.nan
        elif argument.name == "indices":
            inputs.append(rng.indices(rows, shape[0]))
        elif argument.name == "lr_power":
            inputs.append(
                rng.typed_array(
                    0.5
                    if validates_ranges and rng.edge_case(0.1)
                    else rng.choice(-0.5, -0.5, -0.25, 0)
                )
            )
        elif argument.name in ("l1", "l2", "l2_shrinkage"):
            inputs.append(
                rng.typed_array(
                    -1 if validates_ranges and rng.edge_case(0.05) else rng.choice(0, 0.125, 0.5)
                )
            )
        else:
            inputs.append(rng.typed_array(rng.generator.uniform(0.3, 0.9)))
    return inputs, rng.flags("use_nesterov", "update_slots", "multiply_linear_by_lr")


@generate_cases_for(
    "Add(V2)?|Sub|Mul|(Real|Truncate|Floor)?Div|(Truncate|Floor)?Mod|(Div|Mul)NoNan|Pow|"
    "SquaredDifference|M(in|ax)imum|Bitwise.*|Logical(And|Or)|(Not)?Equal|(Less|Greater)(Equal)?"
)
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    left = rng.values(rng.broadcastable_shape(shape))
    needs_positive = rng.dtype.is_integer and re.search("Div|Mod|Pow", rng.op)
    right = rng.values(rng.broadcastable_shape(shape), low=1 if needs_positive else None)
    if needs_positive and not rng.dtype.is_unsigned and rng.op != "Pow" and rng.bernoulli(0.5):
        right = np.asarray(-right)
    if rng.op == "Pow" and rng.bernoulli(0.4):
        right = rng.typed_array(rng.choice(2, 0.5))
    return [left, right], rng.flags("incompatible_shape_error")


@generate_cases_for(
    "LogicalNot|Neg|Abs|Sign|Square|R?[sS]qrt|Reciprocal|Floor|Ceil|Round|Rint|Exp(m1)?|Log(1p)?|"
    "Sin|Cos|Tanh|Sigmoid|Is(Nan|Inf|Finite)|Relu|L2Loss|Where|(Zeros|Ones)Like|Rank|"
    "Identity|Snapshot|DeepCopy|(Stop|Prevent)Gradient"
)
def _(rng: CaseRng) -> CaseFields:
    return [rng.values(rng.shape(1 if rng.op == "Where" else 0))]


@generate_cases_for("_UnaryOpsComposition")
def _(rng: CaseRng) -> CaseFields:
    names = [rng.choice("Neg", "Abs", "Square", "Floor") for _ in range(rng.integer(1, 3))]
    return [rng.values(rng.shape())], {"op_names": [*names, rng.choice("Sqrt", "Rsqrt", "Tanh")]}


@generate_cases_for("RefIdentity")
def _(rng: CaseRng) -> CaseFields:
    return [Variable(rng.values(rng.shape()))]


@generate_cases_for("ClipByValue")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    low = rng.values(rng.choice(shape, []), special=False)
    high = rng.typed_array(rng.values(rng.choice(shape, []), special=False, low=0) + 9)
    return [rng.values(shape, special=rng.dtype.is_integer), low, high]


@generate_cases_for("AddN")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    return [[rng.values(shape) for _ in range(rng.integer(1, 11))]]


REAL_TYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"


@generate_cases_for("Cast")
def _(rng: CaseRng) -> CaseFields:
    target_dtype = tf.as_dtype(rng.choice("bool", *REAL_TYPES.split()))
    # In C, converting an out-of-range float to an integer is undefined.
    is_float_to_integer = rng.dtype.is_floating and target_dtype.is_integer
    low = 0 if is_float_to_integer and target_dtype.is_unsigned else None
    return [rng.values(rng.shape(), special=not is_float_to_integer, low=low)], {
        "DstT": target_dtype
    }


@generate_cases_for("Sum|Mean|Prod|Min|Max|All|Any")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    axes = rng.generator.permutation(len(shape))[: rng.integer(0, len(shape))]
    axes = [axis - len(shape) * rng.bernoulli(0.5) for axis in axes]
    special = rng.op != "Mean" or rng.dtype.is_floating
    values = draw_factors(rng, shape) if rng.op == "Prod" else rng.values(shape, special)
    return [values, rng.index_array(axes)], rng.flags("keep_dims")


@generate_cases_for("UnsortedSegment(Sum|Prod|Min|Max)")
def _(rng: CaseRng) -> CaseFields:
    ids_shape = [rng.dim() for _ in range(rng.integer(1, 2))]
    shape = ids_shape + rng.shape(0, 2)
    count = rng.integer(1, 9)
    data = draw_factors(rng, shape) if "Prod" in rng.op else rng.values(shape, "Sum" in rng.op)
    return [data, rng.indices(ids_shape, count), rng.index_array(count)]


@generate_cases_for("Unique(WithCounts)?")
def _(rng: CaseRng) -> CaseFields:
    keys = rng.typed_array(rng.generator.integers(-3, rng.choice(5, 500, 2**31), rng.shape(1, 1)))
    return [keys], {"out_idx": tf.as_dtype(rng.index_type)}


@generate_cases_for("DynamicPartition")
def _(rng: CaseRng) -> CaseFields:
    ids_shape, count = rng.shape(0, 2), rng.integer(1, 4)
    data = rng.values(ids_shape + [rng.dim() for _ in range(rng.integer(0, 2))])
    return [data, rng.indices(ids_shape, count).astype(np.int32)], {"num_partitions": count}


@generate_cases_for("(Parallel)?DynamicStitch")
def _(rng: CaseRng) -> CaseFields:
    """The indices cover every row, since TensorFlow leaves the other rows undefined."""
    count, row = rng.integer(1, 40), rng.shape(0, 2)
    order = rng.generator.permutation(count).astype(np.int32)
    indices = np.split(order, np.sort(rng.generator.integers(0, count, rng.integer(0, 3))))
    if rng.op == "DynamicStitch":
        indices.append(rng.indices([2, 2], count).astype(np.int32).clip(-1, count - 1))
    return [indices, [rng.values([*part.shape, *row]) for part in indices]]


@generate_cases_for("Select")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    condition = rng.values(rng.choice(shape, shape[:1], []), dtype=tf.bool)
    return [condition, rng.values(shape), rng.values(shape)]


@generate_cases_for("SelectV2")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    dtypes = [tf.bool, rng.dtype, rng.dtype]
    return [rng.values(rng.broadcastable_shape(shape), dtype=dtype) for dtype in dtypes]


@generate_cases_for("Assert")
def _(rng: CaseRng) -> CaseFields:
    return [
        np.array(not rng.edge_case(0.5)),
        [rng.values([3], dtype=tf.float32), np.array(b"message", object)],
    ]


@generate_cases_for("CheckNumerics")
def _(rng: CaseRng) -> CaseFields:
    return [rng.values(rng.shape())], {"message": "checked"}


@generate_cases_for("Const")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    return [], {"value": tf.make_tensor_proto(rng.values(shape), rng.dtype), "dtype": rng.dtype}


@generate_cases_for("NoOp|SyncDevice|StatelessRandomGetAlg")
def _(rng: CaseRng) -> CaseFields:
    return []


@generate_cases_for("PlaceholderWithDefault")
def _(rng: CaseRng) -> CaseFields:
    return [rng.values(rng.shape())], {"shape": None}


@generate_cases_for("IdentityN")
def _(rng: CaseRng) -> CaseFields:
    return [[rng.values(rng.shape()), rng.values([2], dtype=tf.int32)]]


@generate_cases_for("Fill")
def _(rng: CaseRng) -> CaseFields:
    return [rng.index_array(rng.shape()), rng.values([])]


@generate_cases_for("Range")
def _(rng: CaseRng) -> CaseFields:
    start, delta = rng.values([], special=False), rng.choice(1, 3, -2, 7)
    delta = rng.typed_array(
        0 if rng.edge_case(0.1) else delta if rng.dtype.is_integer else delta / 10
    )
    distance = delta * rng.generator.uniform(-5 if rng.edge_case(0.2) else 1, 40)
    return [start, rng.typed_array(start + distance), delta]


@generate_cases_for("Shape|Size|ShapeN")
def _(rng: CaseRng) -> CaseFields:
    arrays = [rng.values(rng.shape()) for _ in range(rng.integer(1, 3))]
    return [arrays if rng.op == "ShapeN" else arrays[0]], {"out_type": tf.as_dtype(rng.index_type)}


@generate_cases_for("Reshape")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    target = list(rng.generator.permutation([*shape, 1]))
    if rng.bernoulli(0.5):
        target[0:2] = [np.prod(target[0:2])]
    for _ in range(rng.bernoulli(0.5) + rng.edge_case(0.1)):
        target[rng.integer(0, len(target) - 1)] = -1
    return [rng.values(shape), rng.index_array(target)]


@generate_cases_for("ExpandDims")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    return [rng.values(shape), rng.index_array(rng.axis(len(shape) + 1))]


@generate_cases_for("Squeeze")
def _(rng: CaseRng) -> CaseFields:
    shape = [rng.choice(1, dim) for dim in rng.shape()]
    axes = [
        axis
        for axis, dim in enumerate(shape)
        if rng.bernoulli(0.5) and (dim == 1 or rng.edge_case(0.2))
    ]
    return [rng.values(shape)], {
        "squeeze_dims": [axis - len(shape) * rng.bernoulli(0.5) for axis in axes]
    }


@generate_cases_for("EnsureShape")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    known = [rng.choice(None, dim) for dim in (rng.shape() if rng.edge_case(0.3) else shape)]
    return [rng.values(shape)], {"shape": None if rng.bernoulli(0.1) else known}


@generate_cases_for("Bitcast")
def _(rng: CaseRng) -> CaseFields:
    target_dtype = tf.as_dtype(rng.choice("int8", "uint16", "int32", "int64", "uint64"))
    joined = [target_dtype.size // rng.dtype.size] if target_dtype.size > rng.dtype.size else []
    return [rng.values(rng.shape() + joined)], {"type": target_dtype}


@generate_cases_for("Slice")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    begin = [rng.choice(0, rng.integer(0, dim)) for dim in shape]
    size = [
        rng.choice(-1, rng.integer(0, dim - start)) for dim, start in zip(shape, begin, strict=True)
    ]
    return [rng.values(shape), rng.index_array(begin), rng.index_array(size)]


def draw_strided_slice(
    rng: CaseRng, shape: list[int]
) -> tuple[list[np.ndarray], dict[str, int], tuple[Any, ...]]:
    """Returns begin, end and strides, the masks, and the same slice as a NumPy index."""
    terms = []
    skipped = rng.integer(0, len(shape)) if rng.bernoulli(0.3) else None
    for axis, dim in enumerate(shape):
        terms += [None] * rng.bernoulli(0.15)
        if axis == skipped:
            terms.append(...)
        elif dim > 0 and rng.bernoulli(0.25):
            terms.append(rng.integer(-dim, dim - 1))
        else:
            ends = [rng.choice(None, rng.integer(-dim - 2, dim + 2)) for _ in range(2)]
            terms.append(slice(*ends, rng.choice(1, 1, 1, 2, -1, -3, 2**31 - 1)))
    terms = terms[: len(terms) - (... not in terms and rng.bernoulli(0.3))] or [...]
    ranges = [term if isinstance(term, slice) else slice(0, 0, 1) for term in terms]
    begin = [t if isinstance(t, int) else r.start or 0 for t, r in zip(terms, ranges, strict=True)]
    lists = [begin, [each.stop or 0 for each in ranges], [each.step for each in ranges]]

    def make_mask(flags: Iterable[bool]) -> int:
        return sum(flag << index for index, flag in enumerate(flags))

    masks = {
        "begin_mask": make_mask(each.start is None for each in ranges),
        "end_mask": make_mask(each.stop is None for each in ranges),
        "ellipsis_mask": make_mask(term is ... for term in terms),
        "new_axis_mask": make_mask(term is None for term in terms),
        "shrink_axis_mask": make_mask(isinstance(term, int) for term in terms),
    }
    return [rng.index_array(values) for values in lists], masks, tuple(terms)


@generate_cases_for("StridedSlice")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    lists, masks, _ = draw_strided_slice(rng, shape)
    return [rng.values(shape), *lists], masks


@generate_cases_for("(Resource)?StridedSliceAssign")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    lists, masks, terms = draw_strided_slice(rng, shape)
    value = rng.values(rng.broadcastable_shape(list(np.empty(shape)[terms].shape)))
    return [rng.variable(shape), *lists, value], masks


@generate_cases_for("Split")
def _(rng: CaseRng) -> CaseFields:
    shape, count = rng.shape(1), rng.integer(1, 4)
    axis = rng.axis(len(shape))
    shape[axis] *= count
    return [np.array(axis, np.int32), rng.values(shape)], {"num_split": count}


@generate_cases_for("SplitV")
def _(rng: CaseRng) -> CaseFields:
    shape, sizes = rng.shape(1), [rng.dim() for _ in range(rng.integer(1, 4))]
    axis = rng.axis(len(shape))
    shape[axis] = sum(sizes)
    if len(sizes) > 1 and rng.bernoulli(0.5):
        sizes[rng.integer(0, len(sizes) - 1)] = -1
    inputs = [rng.values(shape), rng.index_array(sizes), np.array(axis, np.int32)]
    return inputs, {"num_split": len(sizes)}


@generate_cases_for("Unpack")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    axis = rng.axis(len(shape))
    shape[axis] = rng.integer(1, 5)
    return [rng.values(shape)], {"axis": axis, "num": shape[axis]}


@generate_cases_for("Concat(V2)?")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    axis = rng.axis(len(shape))
    parts = []
    for _ in range(rng.integer(2, 4)):
        parts.append(rng.values(shape))
        shape[axis] = rng.dim()
    return (
        [np.array(axis, np.int32), parts] if rng.op == "Concat" else [parts, rng.index_array(axis)]
    )


@generate_cases_for("Pack")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    parts = [rng.values(shape) for _ in range(rng.integer(1, 4))]
    return [parts], {"axis": rng.axis(len(shape) + 1)}


@generate_cases_for("Tile")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(0, 3)
    return [rng.values(shape), rng.index_array([rng.choice(1, rng.dim()) for _ in shape])]


@generate_cases_for("BroadcastTo")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape()
    return [rng.values(rng.broadcastable_shape(shape)), rng.index_array(shape)]


@generate_cases_for("(_Mkl)?Transpose")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape() if rng.bernoulli(0.7) else [rng.integer(33, 99), 2, rng.integer(33, 99)]
    return [rng.values(shape), rng.index_array(rng.generator.permutation(len(shape)))]


@generate_cases_for("ReverseV2")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    axes = {rng.axis(len(shape)) for _ in range(1 if rng.is_basic else rng.integer(0, 3))}
    return [rng.values(shape), rng.index_array(sorted(axes))]


@generate_cases_for("Pad(V2)?")
def _(rng: CaseRng) -> CaseFields:
    shape = rng.shape(1)
    paddings = rng.index_array(rng.generator.integers(0, 3, [len(shape), 2]))
    return [rng.values(shape), paddings] + [rng.values([])] * (rng.op == "PadV2")


@generate_cases_for("Diag(Part)?")
def _(rng: CaseRng) -> CaseFields:
    shape = [rng.dim() for _ in range(rng.integer(1, 3))]
    return [rng.values(shape * 2 if rng.op == "DiagPart" else shape)]


def draw_seeds(rng: CaseRng) -> np.ndarray:
    return rng.index_array(rng.generator.integers(-(2**31), 2**31, 2))


def draw_bounds(rng: CaseRng) -> list[np.ndarray]:
    low = rng.choice(-5, 0, rng.dtype.min)
    return [
        rng.typed_array(low),
        rng.typed_array(low if rng.edge_case(0.2) else rng.choice(7, rng.dtype.max)),
    ]


@generate_cases_for("RandomUniform(Int)?|RandomStandardNormal|TruncatedNormal")
def _(rng: CaseRng) -> CaseFields:
    """Runs the op up to three times, since each run advances the random stream."""
    attributes = {"seed": rng.integer(-(2**62), 2**62), "seed2": rng.integer(-9, 9)}
    if rng.op == "RandomUniformInt":
        return [rng.index_array(rng.shape()), *draw_bounds(rng)], attributes, rng.integer(1, 3)
    return [rng.index_array(rng.shape())], attributes | {"dtype": rng.dtype}, rng.integer(1, 3)


@generate_cases_for("StatelessRandomGetKeyCounter(Alg)?")
def _(rng: CaseRng) -> CaseFields:
    return [draw_seeds(rng)]


@generate_cases_for("Stateless.*")
def _(rng: CaseRng) -> CaseFields:
    stream = [draw_seeds(rng)]
    if rng.op.endswith("V2"):
        words = rng.generator.integers(0, 2**64, 3, np.uint64)
        if rng.bernoulli(0.3):  # The counter's low half is about to wrap.
            words[1] = 2**64 - 3
        stream = [
            words[:1],
            words[1:],
            np.array(7 if rng.edge_case(0.1) else rng.choice(1, 3), np.int32),
        ]
    if "UniformInt" in rng.op:
        return [rng.index_array(rng.shape()), *stream, *draw_bounds(rng)]
    return [rng.index_array(rng.shape()), *stream], {"dtype": rng.dtype}


@generate_cases_for("RngReadAndSkip")
def _(rng: CaseRng) -> CaseFields:
    state = rng.generator.integers(-(2**63), 2**63, rng.integer(2 if rng.edge_case(0.2) else 3, 4))
    state[0] = rng.choice(state[0], -2)
    return [Variable(state), np.array(1, np.int32), np.array(rng.integer(0, 2**40), np.uint64)]
