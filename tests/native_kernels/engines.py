"""Runs one op on TensorFlow or on the native kernels."""

import inspect
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2, op_def_pb2, tensor_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

# The shared_name that makes VarHandleOp create an anonymous variable.
ANONYMOUS_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"

PHILOX_STATE_LENGTH = 3  # In int64 elements: two for the counter and one for the key.


@dataclass
class Variable:
    """A variable input. `value` is None if the variable is uninitialized."""

    value: np.ndarray | None
    dtype: tf.DType | None = None

    def __post_init__(self) -> None:
        self.dtype = self.dtype or get_dtype(self.value)


@dataclass
class Case:
    op: str
    inputs: list[Any]  # For each argument of the op: an array, a Variable or a list of arrays.
    attributes: dict[str, Any] = field(default_factory=dict)  # Those not inferred from `inputs`.
    run_count: int = 1

    @property
    def definition(self) -> op_def_pb2.OpDef:
        return op_def_registry.get(self.op)

    @property
    def arguments(self) -> list[tuple[op_def_pb2.OpDef.ArgDef, Any]]:
        return list(zip(self.definition.input_arg, self.inputs, strict=True))


@dataclass
class Result:
    code: int = 0
    message: str = ""
    values: list[np.ndarray] = field(default_factory=list)  # Outputs, then final variable values.
    wall_ns: int = 0
    cpu_ns: int = 0


def get_dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype == object else tf.as_dtype(array.dtype)


def iterate_arrays(case: Case) -> Iterator[np.ndarray]:
    for operand in case.inputs:
        for item in operand if isinstance(operand, list) else [operand]:
            array = item.value if isinstance(item, Variable) else item
            if array is not None:
                yield array


def get_attributes(case: Case) -> dict[str, Any]:
    """Returns the explicit attributes of `case` and those inferred from its inputs."""
    attributes = {}
    for argument, operand in case.arguments:
        if argument.number_attr:
            attributes[argument.number_attr] = len(operand)
            attributes[argument.type_attr or "_"] = get_dtype(operand[0])
        elif argument.type_list_attr:
            attributes[argument.type_list_attr] = [get_dtype(array) for array in operand]
        elif argument.type_attr:
            is_variable = isinstance(operand, Variable)
            attributes[argument.type_attr] = operand.dtype if is_variable else get_dtype(operand)
    attributes.pop("_", None)
    return attributes | case.attributes


def store_tensor(proto: tensor_pb2.TensorProto, array: np.ndarray) -> None:
    proto.dtype = get_dtype(array).as_datatype_enum
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    if array.dtype == object:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = array.tobytes()


def load_tensor(proto: tensor_pb2.TensorProto) -> np.ndarray | tf.Tensor | None:
    shape = [dim.size for dim in proto.tensor_shape.dim]
    dtype = tf.as_dtype(proto.dtype)
    if dtype == tf.resource:
        return None
    if dtype == tf.string:
        return tf.io.parse_tensor(proto.SerializeToString(), dtype)
    return np.frombuffer(proto.tensor_content, dtype.as_numpy_dtype).reshape(shape)


def store_attribute(proto: attr_value_pb2.AttrValue, kind: str, value: Any) -> None:
    if kind == "tensor":
        proto.tensor.CopyFrom(value)
    elif kind == "shape":
        proto.shape.CopyFrom(tf.TensorShape(value).as_proto())
    elif kind == "list(type)":
        proto.list.type.extend(dtype.as_datatype_enum for dtype in value)
    elif kind == "list(int)":
        proto.list.SetInParent()
        proto.list.i.extend(value)
    elif kind == "list(string)":
        proto.list.s.extend(text.encode() for text in value)
    elif kind == "type":
        proto.type = value.as_datatype_enum
    elif kind == "string":
        proto.s = value.encode()
    else:
        setattr(proto, kind[0], value)


def to_array(value: Any) -> np.ndarray | None:
    if isinstance(value, tf.Tensor):
        if value.dtype == tf.resource:
            return None
        value = value.numpy()
    return np.array(value, dtype=object) if isinstance(value, bytes) else np.asarray(value)


class GraphBuilder:
    """Builds a request for run_kernels, which returns the outputs of nodes added with `fetch`."""

    def __init__(self) -> None:
        self.proto = graph_pb2.GraphDef()

    def add_node(
        self,
        op: str,
        inputs: Sequence[str] = (),
        attributes: dict[str, Any] | None = None,
        fetch: bool = False,
    ) -> int:
        """Returns the node's index. Omits attributes with default values, as TensorFlow does."""
        index = len(self.proto.node)
        node = self.proto.node.add(name=f"{'n' if fetch else '_'}{index}", op=op, input=inputs)
        for attribute in op_def_registry.get(op).attr:
            if attribute.name in (attributes or {}):
                value = node.attr[attribute.name]
                store_attribute(value, attribute.type, attributes[attribute.name])
                if value == attribute.default_value:
                    del node.attr[attribute.name]
        return index

    def add_constant(self, array: np.ndarray, fetch: bool = False) -> int:
        index = self.add_node("Const", fetch=fetch)
        store_tensor(self.proto.node[index].attr["value"].tensor, array)
        return index

    def add_variable(self, operand: Variable, is_reference: bool, prefix: str) -> str:
        attributes = {"dtype": operand.dtype, "shape": None}
        if is_reference:
            handle = f"{self.add_node('VariableV2', [], attributes)}:ref:0"
        else:
            name = ANONYMOUS_NAME if operand.value is not None else f"v{len(self.proto.node)}"
            handle = (
                f"{self.add_node('VarHandleOp', [], attributes | {'shared_name': name})}:resource:0"
            )
        if operand.value is not None:
            value = f"{prefix}{self.add_constant(operand.value)}:output:0"
            self.add_node("Assign" if is_reference else "AssignVariableOp", [handle, value])
        return handle


class NativeEngine:
    """Runs cases in a run_kernels subprocess."""

    def __init__(self, *command: str | Path) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0

    def run_graph(self, graph: GraphBuilder) -> list[attr_value_pb2.AttrValue.ListValue]:
        request = graph.proto.SerializeToString()
        self.process.stdin.write(struct.pack("<Q", len(request)) + request)
        self.process.stdin.flush()
        replies = []
        for _ in graph.proto.node:
            header = self.process.stdout.read(8)
            assert header, f"run_kernels exited while running {str(graph.proto)[:4000]}"
            body = self.process.stdout.read(*struct.unpack("<Q", header))
            replies.append(attr_value_pb2.AttrValue.ListValue.FromString(body))
        return replies

    def run(self, case: Case, donate_inputs: bool = False, fetch: bool = True) -> Result:
        """With `donate_inputs`, the kernel may overwrite its inputs; otherwise it must not."""
        graph = GraphBuilder()
        prefix = "!" if donate_inputs else ""
        inputs, handles, shared = [], [], {}
        for argument, operand in case.arguments:
            if isinstance(operand, Variable):
                handles.append(graph.add_variable(operand, argument.is_ref, prefix))
                inputs.append(handles[-1])
                if fetch and not donate_inputs and operand.value is not None:
                    shared[graph.add_node("ReadVariableOp", inputs[-1:], fetch=True)] = (
                        operand.value
                    )
                continue
            for array in operand if isinstance(operand, list) else [operand]:
                index = graph.add_constant(array, fetch)
                inputs.append(f"{prefix}{index}:output:0")
                shared[index] = array
        op_index = graph.add_node(case.op, inputs, get_attributes(case), fetch)
        graph.proto.node[op_index].attr["_runs"].i = case.run_count
        for handle in handles if fetch else []:
            graph.add_node("ReadVariableOp", [handle], fetch=True)

        replies = self.run_graph(graph)
        for index, array in shared.items() if fetch else []:
            after = to_array(load_tensor(replies[index].tensor[0]))
            same = np.array_equal(after, array) or after.tobytes() == array.tobytes()
            assert same, f"{case} modified a shared input tensor"
        code, wall_ns, cpu_ns = replies[op_index].i
        tensors = [load_tensor(tensor) for reply in replies[op_index:] for tensor in reply.tensor]
        values = [to_array(tensor) for tensor in tensors if tensor is not None]
        return Result(
            code, replies[op_index].s[0].decode(errors="replace"), values, wall_ns, cpu_ns
        )


def call_op(case: Case, inputs: list[Any]) -> Any:
    """Calls the op through tf.raw_ops, which renames some arguments and omits internal ops."""
    if case.op == "_UnaryOpsComposition":
        dtype, names = inputs[0].dtype.as_datatype_enum, case.attributes["op_names"]
        attributes = ("T", dtype, "op_names", names)
        return execute.execute(case.op, 1, inputs, attributes, context.context())
    function = getattr(tf.raw_ops, case.op.removeprefix("_Mkl"))
    arguments = dict(zip(inspect.signature(function).parameters, inputs, strict=False))
    renamed = {"squeeze_dims": "axis"}
    return function(**arguments, **{renamed.get(k, k): v for k, v in case.attributes.items()})


class TensorFlowEngine:
    """Runs cases on TensorFlow's kernels in this process, as the reference."""

    def __init__(self) -> None:
        self.sessions = {}
        self.variable_count = 0

    def run(self, case: Case) -> Result:
        if case.op == "RngReadAndSkip":
            return self.run_rng_read_and_skip(case)
        return self.run_op(case)

    def run_rng_read_and_skip(self, case: Case) -> Result:
        """Passes TensorFlow only the Philox state, and appends the other elements afterward.

        TensorFlow 2.22 accepts a longer state variable, but RngSkipOp::Compute then copies all of
        it into an output of three elements, which overflows the heap buffer. The op does not
        otherwise read or write the extra elements.
        """
        state, *other_inputs = case.inputs
        if state.value.ndim != 1:  # Rejected before the copy.
            return self.run_op(case)
        philox_state, extra_elements = np.split(state.value, [PHILOX_STATE_LENGTH])
        result = self.run_op(replace(case, inputs=[Variable(philox_state), *other_inputs]))
        if result.code == 0:
            result.values[-1] = np.concatenate([result.values[-1], extra_elements])
        return result

    def run_op(self, case: Case) -> Result:
        definition = case.definition
        has_reference = any(item.is_ref for item in [*definition.input_arg, *definition.output_arg])
        try:
            values = self.run_in_session(case) if has_reference else self.run_eagerly(case)
        except tf.errors.OpError as error:
            return Result(error.error_code, error.message)
        except TypeError as error:  # Graph construction raises this for an unsupported type.
            return Result(tf.errors.NOT_FOUND, str(error))
        return Result(values=[array for array in map(to_array, values) if array is not None])

    def make_eager_input(self, operand: Any) -> Any:
        if isinstance(operand, list):
            return [self.make_eager_input(array) for array in operand]
        if not isinstance(operand, Variable):
            return tf.constant(operand, get_dtype(operand))
        self.variable_count += 1
        name = ANONYMOUS_NAME if operand.value is not None else f"v{self.variable_count}"
        handle = tf.raw_ops.VarHandleOp(dtype=operand.dtype, shape=None, shared_name=name)
        if operand.value is not None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=self.make_eager_input(operand.value))
        return handle

    def run_eagerly(self, case: Case) -> list[Any]:
        if case.op == "Const":  # It exists only in graphs.
            return [tf.make_ndarray(case.attributes["value"])]
        inputs = [self.make_eager_input(operand) for operand in case.inputs]
        for _ in range(case.run_count):
            outputs = call_op(case, inputs)
        values = [output for output in tf.nest.flatten(outputs) if output is not None]
        for handle, operand in zip(inputs, case.inputs, strict=True):
            if isinstance(operand, Variable) and tf.raw_ops.VarIsInitializedOp(resource=handle):
                values.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=operand.dtype))
        return values

    def run_in_session(self, case: Case) -> list[Any]:
        """Reference variables exist only in graphs. A graph is reused for all shapes."""
        dtypes = [
            item.dtype if isinstance(item, Variable) else get_dtype(item) for item in case.inputs
        ]
        unassigned = [isinstance(item, Variable) and item.value is None for item in case.inputs]
        key = repr((case.op, dtypes, unassigned, case.attributes))
        if key not in self.sessions:
            self.sessions[key] = build_session(case, dtypes)
        run, fed_indices = self.sessions[key]
        arrays = [item.value if isinstance(item, Variable) else item for item in case.inputs]
        return run(*[arrays[index] for index in fed_indices])


def build_session(case: Case, dtypes: list[tf.DType]) -> tuple[Callable[..., list[Any]], list[int]]:
    """Returns a function that runs the op, and the indices of the inputs that it takes."""
    with tf.Graph().as_default() as graph:
        feeds, inputs, assignments, variables = {}, [], [], []
        for index, (operand, dtype) in enumerate(zip(case.inputs, dtypes, strict=True)):
            if not isinstance(operand, Variable) or operand.value is not None:
                feeds[index] = tf.raw_ops.Placeholder(dtype=dtype)
            if not isinstance(operand, Variable):
                inputs.append(feeds[index])
                continue
            inputs.append(tf.raw_ops.VariableV2(shape=None, dtype=dtype))
            if operand.value is not None:
                value = tf.raw_ops.DeepCopy(x=feeds[index])
                assignments.append(
                    tf.raw_ops.Assign(ref=inputs[-1], value=value, validate_shape=False)
                )
                variables.append(inputs[-1])
        with tf.control_dependencies(assignments):
            output = call_op(case, inputs)
        with tf.control_dependencies([output]):
            fetches = [] if case.definition.output_arg[0].is_ref else [output]
            fetches += [tf.raw_ops.DeepCopy(x=variable) for variable in variables]
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = -1
    session = tf.compat.v1.Session(graph=graph, config=config)

    def run(*arrays: np.ndarray) -> list[Any]:
        feed_dict = dict(zip(feeds.values(), arrays, strict=True))
        return session.run([output.op, *fetches], feed_dict)[1:]

    return run, list(feeds)
