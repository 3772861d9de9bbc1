"""Functions on a task server: fused arithmetic, and the memory limits of one request."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from server.protocol import (
    FLOAT,
    INT32,
    RESOURCE,
    Connection,
    assert_fails,
    make_function,
    make_node,
    make_tensor,
)
from task_servers import TaskServer, make_cluster

UNARY = {"Neg": np.negative, "Abs": np.abs, "Square": np.square, "Sqrt": np.sqrt}
BINARY = {"AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide}
ARGUMENTS = [("a", FLOAT), ("b", FLOAT), ("c", FLOAT)]
unique_names = (f"n{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def connection(bin_dir):
    cluster = make_cluster(ps=1)
    flags = ["--libtensorflow", "/nonexistent"]
    with TaskServer("shoal", cluster, bin_dir=bin_dir, flags=flags) as server:
        server.wait_until_ready()
        with Connection(cluster, 0) as client:
            client.server = server
            yield client


def add_random_tree(rng, size, leaves, nodes):
    """Adds a tree of `size` ops over `leaves`, and returns its name and its value.

    With probability 0.1 each, a node is reused as a leaf or has a control dependency.
    """
    if size == 0:
        return list(leaves.items())[rng.integers(len(leaves))]
    if rng.random() < 0.3:
        op, output, sizes = rng.choice(list(UNARY)), "y", [size - 1]
    else:
        left = rng.integers(size)
        op, output, sizes = rng.choice(list(BINARY)), "z", [left, size - 1 - left]
    inputs, values = zip(
        *(add_random_tree(rng, each, leaves, nodes) for each in sizes), strict=True
    )
    control_inputs = [f"^{rng.choice(nodes)['name']}"] if nodes and rng.random() < 0.1 else []
    nodes.append(make_node(next(unique_names), op, *inputs, *control_inputs, T=FLOAT))
    with np.errstate(all="ignore"):
        value = np.asarray((UNARY | BINARY)[op](*values))
    value[np.abs(value) < np.finfo(np.float32).tiny] *= 0  # TensorFlow flushes subnormals to zero.
    name = f"{nodes[-1]['name']}:{output}:0"
    if rng.random() < 0.1:
        leaves[name] = value
    return name, value


def draw_arguments(rng, shapes):
    return {
        name: rng.uniform(0.5, 2, shapes[rng.integers(len(shapes))]).astype(np.float32)
        for name, _ in ARGUMENTS
    }


def call_function(connection, definition, *inputs):
    connection.register_function(definition)
    return connection.evaluate(definition["signature"]["name"], *inputs, is_function=True)


@pytest.mark.parametrize(
    "shapes",
    [[(3, 333), ()], [(), (0,)], [(4, 1), (5,), (1,), ()]],
    ids=["same_shape", "empty", "mixed"],
)
def test_fused_expression_is_bit_identical_to_unfused(connection, shapes):
    rng = np.random.default_rng(1)
    for size in range(1, 40):
        arguments, nodes = draw_arguments(rng, shapes), []
        result, expected = add_random_tree(rng, size, dict(arguments), nodes)
        rng.shuffle(nodes)
        definition = make_function(next(unique_names), nodes, ARGUMENTS, [(result, FLOAT)])
        [actual] = call_function(connection, definition, *map(make_tensor, arguments.values()))
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("length", [1, 1000, 3_000_001])
def test_fused_update_can_read_the_updated_variable(connection, length):
    rng = np.random.default_rng(2)
    start, gradient = rng.random((2, length), np.float32)
    variable = connection.create_variable(start)
    nodes = [
        make_node("read", "ReadVariableOp", "v", dtype=FLOAT),
        make_node("difference", "Sub", "g", "read:value:0", T=FLOAT),
        make_node("step", "Mul", "difference:z:0", "rate", T=FLOAT),
        make_node("update", "AssignSubVariableOp", "v", "step:z:0", dtype=FLOAT),
    ]
    step = make_function(
        next(unique_names), nodes, [("v", RESOURCE), ("g", FLOAT), ("rate", FLOAT)]
    )
    snapshot = connection.run_op("ReadVariableOp", variable, dtype=FLOAT)
    expected = start
    for rate in (0.1, 0.2, [0.3]):  # Copy-on-write, in place, and with broadcasting.
        call_function(connection, step, variable, make_tensor(gradient), make_tensor(rate))
        expected = expected - (gradient - expected) * np.float32(rate)
    with assert_fails("INVALID_ARGUMENT", "shape"):
        call_function(connection, step, variable, make_tensor([[1]]), make_tensor(1))
    with assert_fails("INVALID_ARGUMENT", "type"):
        call_function(connection, step, variable, make_tensor(1, np.int32), make_tensor(1))
    np.testing.assert_array_equal(connection.read_variable(variable), expected)
    np.testing.assert_array_equal(connection.evaluate("Identity", snapshot)[0], start)


def test_exponential_call_tree_exceeds_memory_limit(connection):
    connection.register_function(
        make_function(
            "level0", [make_node("wait", "_Recv", **connection.make_edge_attributes("never"))]
        )
    )
    for level in range(1, 60):
        connection.register_function(
            make_function(f"level{level}", [make_node(n, f"level{level - 1}") for n in "ab"])
        )
    with assert_fails("RESOURCE_EXHAUSTED", "limit of 128 MiB"):
        connection.start_component("level59", 1).result()


def test_unreceived_sends_exceed_memory_limit(connection):
    nodes = [
        make_node("enter", "Enter", "x", frame_name=b"loop", parallel_iterations=2**62),
        make_node("merge", "Merge", "enter:output:0", "next:output:0"),
        make_node(
            "send", "_Send", "merge:output:0", **connection.make_edge_attributes("unneeded" * 1000)
        ),
        make_node("next", "NextIteration", "merge:output:0"),
    ]
    connection.register_function(make_function("flood", nodes, [("x", INT32)]))
    with assert_fails("RESOURCE_EXHAUSTED", "limit of 256 MiB"):
        connection.start_component("flood", 2, make_tensor(1, np.int32)).result()


def test_all_workers_start_before_libtensorflow_loads(connection):
    """Otherwise an I/O thread that starts a worker would block on the dynamic loader's lock."""

    def count_worker_threads():
        threads = Path(f"/proc/{connection.server.process.pid}/task").iterdir()
        return sum((thread / "comm").read_text() == "shoal-worker\n" for thread in threads)

    with assert_fails("NOT_FOUND", "--libtensorflow"):
        connection.run_op("Qr", make_tensor([[1]]), T=FLOAT)
    before = count_worker_threads()
    operation = connection.make_operation(
        "RandomUniform", make_tensor([2**20], np.int32), dtype=FLOAT
    )
    operation["id"] = -1
    path = "/tensorflow.eager.EagerService/Enqueue"
    calls = [
        connection.start_call(
            path, context_id=connection.context_id, queue=[{"operation": operation}]
        )
        for _ in range(8)
    ]
    assert all(each.result() for each in calls)
    assert count_worker_threads() == before >= 4
