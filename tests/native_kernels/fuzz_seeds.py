"""Writes the seed corpus of the fuzz target `function`:

cd tests && python -m native_kernels.fuzz_seeds ../build/dev/bin/run_kernels fuzz/seeds/function
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from native_kernels import native_ops
from native_kernels.cases import find_case_generator, make_case
from native_kernels.engines import GraphBuilder, Variable, get_attributes, iterate_arrays
from tensorflow.core.framework import graph_pb2

VALUE_FIELDS = {
    tf.float32: "float_val",
    tf.int32: "int_val",
    tf.int64: "int64_val",
    tf.bool: "bool_val",
}
DEVICE = b"/job:ps/replica:0/task:0/device:CPU:0"


def build_kernel_graph(kernel: native_ops.Kernel) -> graph_pb2.GraphDef:
    dtype = "float32" if "float32" in kernel.types or not kernel.types else kernel.types[0]
    cases = [make_case(seed, kernel.op, dtype, is_basic=True) for seed in range(20)]
    case = min(cases, key=lambda case: abs(sum(array.size for array in iterate_arrays(case)) - 24))
    graph, inputs = GraphBuilder(), []
    for argument, operand in case.arguments:
        if isinstance(operand, Variable):
            inputs.append(graph.add_variable(operand, argument.is_ref, ""))
        else:
            arrays = operand if isinstance(operand, list) else [operand]
            inputs += [f"{graph.add_constant(array)}:output:0" for array in arrays]
    control_inputs = [f"^{node.name}" for node in graph.proto.node if node.op.startswith("Assign")]
    graph.add_node(case.op, inputs + control_inputs, get_attributes(case))
    for node in graph.proto.node:
        node.input[:] = [re.sub(r"(\d+):\w+:0", r"_\1", name) for name in node.input]
    return graph.proto


def build_control_flow() -> None:
    total = tf.Variable(0.0)

    def outer(i):
        (j,) = tf.while_loop(lambda j: j < i, lambda j: [j + 1], [0])
        with tf.control_dependencies([total.initializer]):
            added = tf.cond(j > 0, lambda: total.assign_add(1.0), lambda: tf.constant(0.0))
        return [i + 1 + tf.cast(added * 0, tf.int32)]

    (last,) = tf.while_loop(lambda i: i < 2, outer, [0])
    tf.switch_case(last, [lambda: tf.constant(1), lambda: last])


def build_fused_step() -> None:
    mean = tf.Variable([1.0, 2.0, 3.0])
    with tf.control_dependencies([mean.initializer]):
        gradient = tf.sqrt(tf.fill([3], 2.0) + 1) / -tf.constant(2.0)
        mean.assign_add((tf.square(gradient) - gradient * mean.read_value()) * 0.1)


def build_transfers() -> None:
    edge = {"send_device": DEVICE, "recv_device": DEVICE, "send_device_incarnation": 1}

    def send_and_receive(i):
        with tf.control_dependencies([tf.raw_ops.Send(tensor=i, tensor_name="i", **edge)]):
            return [tf.raw_ops.Recv(tensor_type=tf.int32, tensor_name="i", **edge) + 1]

    tf.while_loop(lambda i: i < 3, send_and_receive, [0], [tf.TensorShape(None)])


def build_calls() -> None:
    duplicate = tf.function(lambda x: (x + x, x))
    tf.function(lambda x: duplicate(duplicate(x)[0]))(tf.constant([1.0, 2.0]))


def build_program_graph(program: Callable[[], None], functional: bool) -> graph_pb2.GraphDef:
    v1 = tf.compat.v1
    (v1.enable_control_flow_v2 if functional else v1.disable_control_flow_v2)()
    with tf.Graph().as_default() as graph:
        program()
    proto = graph.as_graph_def()
    for node in proto.node:
        node.op = f"_{node.op}" if node.op in ("Send", "Recv") else node.op
    return proto


def write_seed(path: Path, proto: graph_pb2.GraphDef) -> None:
    """Drops internal attributes, and moves constants to the repeated fields that are mutated."""
    for node in [*proto.node, *(n for f in proto.library.function for n in f.node_def)]:
        for name in [name for name in node.attr if name.startswith("_")]:
            del node.attr[name]
        tensor = node.attr["value"].tensor if node.op == "Const" else None
        if tensor and tensor.tensor_content and tf.as_dtype(tensor.dtype) in VALUE_FIELDS:
            values = tf.make_ndarray(tensor).ravel().tolist()
            tensor.ClearField("tensor_content")
            getattr(tensor, VALUE_FIELDS[tf.as_dtype(tensor.dtype)]).extend(values)
    path.write_bytes(proto.SerializeToString(deterministic=True))


def main(run_kernels: str, output_directory: str) -> None:
    """The mutator substitutes similar ops, so one seed for each signature is enough."""
    seeds_by_signature = {}
    for kernel in native_ops.list_kernels(run_kernels):
        if find_case_generator(kernel.op):
            graph = build_kernel_graph(kernel)
            signature = find_case_generator(kernel.op), kernel.family, len(graph.node[-1].input)
            seeds_by_signature.setdefault(signature, (kernel.op, graph))
    for op, graph in seeds_by_signature.values():
        write_seed(Path(output_directory, op), graph)
    for program in (build_control_flow, build_transfers):
        name = program.__name__.removeprefix("build_")
        write_seed(
            Path(output_directory, f"{name}_lowered"),
            build_program_graph(program, functional=False),
        )
    for program in (build_control_flow, build_calls, build_fused_step):
        name = program.__name__.removeprefix("build_")
        write_seed(Path(output_directory, name), build_program_graph(program, functional=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
