"""Guarantees of the native engine that TensorFlow's server does not give."""

import concurrent.futures
import itertools
import signal

import grpc
import numpy as np
import pytest
from polling import wait_until
from server.protocol import (
    BOOL,
    EAGER,
    FLOAT,
    INT32,
    RESOURCE,
    WORKER,
    Connection,
    assert_fails,
    make_constant,
    make_function,
    make_node,
    make_tensor,
)

MIB = 1 << 20
FLOAT_TYPE = {"type": FLOAT}
ENGINE_HINT = "--engine tensorflow"


def create_filled_tensor(connection, size_bytes):
    return connection.run_op(
        "Fill", make_tensor([size_bytes // 4], np.int32), make_tensor(1), T=FLOAT
    )


def start_endless_loop(connection):
    """Returns the call and its counter variable, after at least 10,000 iterations."""
    frame = {"frame_name": b"loop"}
    nodes = [
        make_node("enter", "Enter", "one", T=FLOAT, **frame),
        make_node("counter", "Enter", "v", T=RESOURCE, is_constant=True, **frame),
        make_node("merge", "Merge", "enter:output:0", "next:output:0", T=FLOAT),
        make_node("add", "AssignAddVariableOp", "counter:output:0", "merge:output:0", dtype=FLOAT),
        make_node("next", "NextIteration", "merge:output:0", "^add", T=FLOAT),
    ]
    connection.register_function(make_function("endless", nodes, [("one", FLOAT), ("v", RESOURCE)]))
    counter = connection.create_variable(0)
    call = connection.start_component("endless", 1, make_tensor(1), counter)
    wait_until(
        lambda: connection.read_variable(counter) > 10_000, "the loop has run 10,000 iterations"
    )
    return call, counter


def test_health_service_reports_serving(native):
    check = native.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"") == b"\x08\x01"
    with assert_fails("NOT_FOUND"):
        check(b"\x0a\x05other")
    assert next(native.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")) == b"\x08\x01"


def test_endless_loop_blocks_no_calls_and_can_be_cancelled(native):
    call, counter = start_endless_loop(native)
    call.cancel()
    wait_until(
        lambda: native.read_variable(counter) == native.read_variable(counter) < 1 << 24,
        "the counter stops",
    )
    with assert_fails("CANCELLED"):
        native.start_recv(1, "anything").result()


def test_long_op_blocks_no_calls(native):
    shape, seed = make_tensor([32 * MIB], np.int32), make_tensor([1, 2], np.int32)
    long_op = native.make_operation("StatelessTruncatedNormal", shape, seed, Tseed={"type": INT32})
    call = native.start_call(
        EAGER + "Enqueue", context_id=native.context_id, queue=[{"operation": long_op}]
    )
    reply_count = 0
    while not call.done():
        native.call_eager("KeepAlive")
        reply_count += 1
    call.result()
    assert reply_count > 3


def test_stopping_ends_the_calls_in_flight(native):
    receiving = native.start_recv(2, "never")
    looping, _ = start_endless_loop(native)
    native.server.process.send_signal(signal.SIGTERM)
    for call in (receiving, looping):
        with assert_fails("UNAVAILABLE"):
            call.result()
    assert native.server.process.wait() == 0


def test_updates_from_many_connections_are_neither_lost_nor_torn(native):
    variables = [native.create_variable(np.zeros(size)) for size in (3, MIB)]

    def apply_updates(_):
        with Connection(native.cluster, 0, native.context_id) as connection:
            for variable, size in zip(variables, (3, MIB), strict=True):
                ones = create_filled_tensor(connection, 4 * size)
                step = connection.make_operation("AssignAddVariableOp", variable, ones, dtype=FLOAT)
                replies = connection.stream_enqueue([{"operation": step}] * 50)
                assert np.ptp(connection.read_variable(variable)) == 0
                assert len(list(replies)) == 50

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(apply_updates, range(4)))
    assert all((native.read_variable(variable) == 200).all() for variable in variables)


def test_flow_control_blocks_a_stream_until_its_pending_op_completes(native):
    window_mib, message_count = 16, 100
    edge = native.make_edge_attributes("unblock")
    blocking_op = native.make_operation("_Recv", tensor_type=FLOAT_TYPE, **edge)
    one_mib_item = {"send_tensor": {"op_id": 1, "tensors": [make_tensor(np.zeros(MIB // 4))]}}
    started_count = 0

    def generate_items():
        """gRPC requests each item only after it has written the previous one."""
        nonlocal started_count
        yield {"operation": blocking_op}
        for _ in range(message_count):
            started_count += 1
            yield one_mib_item

    replies = native.stream_enqueue(generate_items())
    wait_until(lambda: started_count >= window_mib, "the stream has filled its window")

    # The streams of a connection share it fairly, so without flow control the blocked stream would
    # advance about as far as these calls do.
    for _ in range(message_count):
        native.enqueue(one_mib_item)
    assert started_count <= window_mib + 2

    native.run_op("_Send", make_tensor(1), T=FLOAT, **edge)
    assert len(list(replies)) == 1 + message_count


def test_tensors_of_an_expired_context_are_freed(native):
    idle_bytes = native.server.get_resident_bytes()
    native.create_context(keep_alive_secs=1, context_view_id=1)
    create_filled_tensor(native, 256 * MIB)
    wait_until(
        lambda: native.server.get_resident_bytes() < idle_bytes + 32 * MIB, "the tensor is freed"
    )
    with assert_fails("ABORTED"):
        native.call_eager("KeepAlive")


def test_tensors_sent_to_a_restarted_worker_are_freed(native):
    def update_cluster(view, incarnation):
        devices = [native.attributes, {"name": worker, "incarnation": incarnation}]
        native.call_eager("UpdateContext", context_view_id=view, cluster_device_attributes=devices)

    worker = "/job:worker/replica:0/task:0/device:CPU:0"
    edge = native.make_edge_attributes("weights") | {"recv_device": worker.encode()}
    native.register_function(
        make_function("send", [make_node("s", "_Send", "x", T=FLOAT, **edge)], [("x", FLOAT)])
    )
    update_cluster(1, incarnation=1)
    idle_bytes = native.server.get_resident_bytes()
    weights = create_filled_tensor(native, 256 * MIB)
    native.start_component("send", 1, weights).result()
    native.enqueue({"handle_to_decref": {"op_id": weights}})
    assert native.server.get_resident_bytes() > idle_bytes + 200 * MIB
    update_cluster(2, incarnation=2)
    wait_until(
        lambda: native.server.get_resident_bytes() < idle_bytes + 32 * MIB,
        "the sent tensor is freed",
    )


def test_successful_failed_and_cancelled_steps_leak_no_memory(native):
    consumer = [
        make_node("read", "ReadVariableOp", "v", dtype=FLOAT),
        make_node("twice", "AddV2", "read:value:0", "read:value:0", T=FLOAT),
        make_node("send", "_Send", "twice:z:0", T=FLOAT, **native.make_edge_attributes("weights")),
        make_node(
            "recv", "_Recv", tensor_type=FLOAT_TYPE, **native.make_edge_attributes("gradient")
        ),
        make_node("add", "AssignAddVariableOp", "v", "recv:tensor:0", dtype=FLOAT),
    ]
    producer = [make_node("send", "_Send", "x", T=FLOAT, **native.make_edge_attributes("gradient"))]
    native.register_function(make_function("consumer", consumer, [("v", RESOURCE)]))
    native.register_function(make_function("producer", producer, [("x", FLOAT)]))
    variable = native.create_variable(np.zeros(1024))
    gradients = {
        "ok": create_filled_tensor(native, 4096),
        "failed": create_filled_tensor(native, 8),
    }
    steps = itertools.count(1)

    def run_batch():
        batch = {next(steps): outcome for outcome in ["ok"] * 40 + ["failed", "cancelled"] * 5}
        consumer_calls = {
            step: native.start_component("consumer", step, variable) for step in batch
        }
        producer_calls = [
            native.start_component("producer", step, gradients[outcome])
            for step, outcome in batch.items()
            if outcome in gradients
        ]
        for step, outcome in batch.items():
            if outcome == "cancelled":
                native.start_recv(step, "weights").result()
                consumer_calls[step].cancel()
            else:
                assert (consumer_calls[step].exception() is None) == (outcome == "ok")
        for call in producer_calls:
            call.result()
        native.enqueue(*({"cleanup_function": {"step_id": step}} for step in batch))

    for _ in range(20):
        run_batch()
    warm_bytes = native.server.get_resident_bytes()
    for _ in range(80):
        run_batch()
    assert native.server.get_resident_bytes() - warm_bytes < MIB // 2
    assert (native.read_variable(variable) == 100 * 40).all()


def test_unsupported_features_fail_with_a_hint_at_the_tensorflow_engine(native):
    with assert_fails("UNIMPLEMENTED", ENGINE_HINT):
        native.channel.unary_unary("/tensorflow.MasterService/CreateSession")(b"")
    with assert_fails("UNIMPLEMENTED", ENGINE_HINT):
        native.call(WORKER + "CompleteGroup")

    coordinated = {"experimental": {"coordination_config": {"service_type": "standalone"}}}
    with assert_fails("UNIMPLEMENTED", ENGINE_HINT):
        native.create_context(
            server_def=native.make_server_def() | {"default_session_config": coordinated}
        )

    native.register_function(
        make_function("split", [make_constant("c", 1) | {"device": "/job:worker/task:0"}])
    )
    with assert_fails("UNIMPLEMENTED", ENGINE_HINT):
        native.evaluate("split", is_function=True)


def make_call_node(name):
    return make_node("call", "PartitionedCall", "x", f={"func": {"name": name}})


LOOP_NODES = [
    make_node("enter", "Enter", "x", frame_name=b"loop"),
    make_node("merge", "Merge", "enter:output:0", "next:output:0"),
    make_node("next", "NextIteration", "merge:output:0"),
]
INVALID_FUNCTIONS = {
    "is not defined": [make_node("a", "Identity", "b:output:0")],
    "defined twice": [make_node("a", "NoOp"), make_node("a", "NoOp")],
    "cycle": [make_node("a", "Identity", "b:output:0"), make_node("b", "Identity", "a:output:0")],
    "not in a loop": [make_node("exit", "Exit", "x")],
    "different frames": [*LOOP_NODES, make_node("add", "AddV2", "x", "merge:output:0")],
    "more than once": [*LOOP_NODES, make_node("exit", "Exit", "merge:output:0")],
    "scalar bool": [make_node("switch", "Switch", "x", "x")],
    "cannot have 1 inputs": [make_node("switch", "Switch", "x")],
    "tensor_name": [make_node("send", "_Send", "x", send_device=b"a", recv_device=b"b")],
    "not registered": [make_call_node("absent")],
    "nested deeper": [make_call_node("invalid")],
}


@pytest.mark.parametrize("expected_error", INVALID_FUNCTIONS)
def test_invalid_function_fails_with_its_cause(native, expected_error):
    native.register_function(
        make_function("invalid", INVALID_FUNCTIONS[expected_error], [("x", FLOAT)])
    )
    with pytest.raises(grpc.RpcError, match=expected_error):
        native.evaluate("invalid", make_tensor(1), is_function=True)


def test_a_dead_result_is_an_error(native):
    nodes = [make_node("switch", "Switch", "p", "p", T=BOOL)]
    native.register_function(
        make_function("half", nodes, [("p", BOOL)], [("switch:output_true:0", BOOL)])
    )
    assert native.evaluate("half", make_tensor(True, bool), is_function=True) == [True]
    with assert_fails("INVALID_ARGUMENT", "has no value"):
        native.evaluate("half", make_tensor(False, bool), is_function=True)
