"""Edge cases of the protocol. Tests that use `connection` also run against TensorFlow's server."""

import random

import numpy as np
from server.protocol import (
    BOOL,
    FLOAT,
    RESOURCE,
    WORKER,
    Connection,
    assert_fails,
    make_constant,
    make_function,
    make_node,
    make_tensor,
    unpack_tensor,
)

FLOAT_TYPE = {"type": FLOAT}


def generate_step_id():
    """Returns a negative id, which needs all ten bytes of a varint."""
    return -random.getrandbits(63) - 1


def test_the_device_is_the_same_in_status_and_context(connection):
    assert connection.device == f"/job:ps/replica:0/task:{connection.index}/device:CPU:0"
    created = connection.create_context(context_view_id=1).device_attributes[0]
    assert (created.name, created.incarnation) == (
        connection.device,
        connection.attributes.incarnation,
    )


def test_each_item_has_a_response_and_each_output_a_shape(connection):
    unique = connection.make_operation("Unique", make_tensor([1, 1, 2]), T=FLOAT)
    sent = {"op_id": 5, "tensors": [make_tensor(1)], "device_name": connection.device}
    responses = connection.enqueue(
        {"send_tensor": sent},
        {"operation": unique},
        {"handle_to_decref": {"op_id": unique["id"], "output_num": 1}},
        {"cleanup_function": {"step_id": generate_step_id()}},
    )
    shapes = [[[dim.size for dim in shape.dim] for shape in each.shape] for each in responses]
    assert shapes == [[], [[2], [3]], [], []]


def test_closing_an_older_view_does_nothing(connection):
    connection.create_context(context_view_id=1)
    variable = connection.create_variable(3)
    connection.call_eager("CloseContext", context_view_id=0)
    assert connection.read_variable(variable) == 3
    connection.call_eager("CloseContext", context_view_id=1)
    with assert_fails("ABORTED"):
        connection.call_eager("KeepAlive")
    connection.call_eager("CloseContext")


def test_a_context_is_replaced_unless_the_view_is_older(connection):
    variable = connection.create_variable(3)
    connection.create_context(context_view_id=2)
    with assert_fails("INVALID_ARGUMENT", "Unable to find the relevant tensor remote_handle"):
        connection.read_variable(variable)
    with assert_fails("INVALID_ARGUMENT"):
        connection.create_context(context_view_id=1)


def test_update_increments_the_view_id_and_keeps_variables(connection):
    variable = connection.create_variable(3)
    with assert_fails("INVALID_ARGUMENT"):
        connection.call_eager("UpdateContext", context_view_id=2)
    connection.call_eager("UpdateContext", context_view_id=1)
    assert connection.call_eager("KeepAlive").context_view_id == 1
    assert connection.read_variable(variable) == 3


def test_handles_are_shared_by_connections_and_names_by_contexts(connection):
    named, anonymous = connection.create_variable(1, b"shared"), connection.create_variable(2)
    with Connection(connection.cluster, connection.index, connection.context_id) as same:
        assert same.read_variable(anonymous) == 2
    with Connection(connection.cluster, connection.index) as other:
        other.create_variable(3, b"shared")
        other.create_variable(4)
    assert (connection.read_variable(named), connection.read_variable(anonymous)) == (3, 2)


def test_a_read_is_a_snapshot(connection):
    variable = connection.create_variable(np.ones(100_000))
    snapshot = connection.run_op("ReadVariableOp", variable, dtype=FLOAT)
    connection.run_op("AssignAddVariableOp", variable, snapshot, dtype=FLOAT)
    assert (connection.evaluate("Identity", snapshot, T=FLOAT)[0] == 1).all()
    assert (connection.read_variable(variable) == 2).all()


def test_unknown_op_function_handle_and_incarnation_are_errors(connection):
    with assert_fails("NOT_FOUND", "NoSuchOp"):
        connection.run_op("NoSuchOp")
    with assert_fails("NOT_FOUND", "no_such_function"):
        connection.evaluate("no_such_function", is_function=True)
    with assert_fails("INVALID_ARGUMENT"):
        connection.enqueue({"handle_to_decref": {"op_id": 404}})
    with assert_fails("ABORTED"):
        connection.start_recv(1, "edge", incarnation=2).result()


def test_a_failure_ends_the_stream_and_not_the_context(native):
    """TensorFlow's server may leave this stream open, so test_tensorflow.py compares the two."""
    variable = native.create_variable([1, 2])
    valid, invalid = (
        {
            "operation": native.make_operation(
                "AssignAddVariableOp", variable, make_tensor(delta), dtype=FLOAT
            )
        }
        for delta in ([1, 1], [1, 1, 1])
    )
    replies = native.stream_enqueue([valid, invalid, valid])
    with assert_fails("INVALID_ARGUMENT"):
        list(replies)
    assert len(list(native.stream_enqueue([valid]))) == 1
    assert native.read_variable(variable).tolist() == [3, 4]

    # The failure of an op without outputs is deferred to the next op with outputs, sync or end of
    # stream. Ops without outputs are acknowledged until then, but not executed.
    cleanup, sync = {"cleanup_function": {"step_id": 1}}, {"sync_remote_executor_for_stream": {}}
    read = {"operation": native.make_operation("ReadVariableOp", variable, dtype=FLOAT)}
    unknown = {"operation": native.make_operation("AssignVariableOp", -5, -5, dtype=FLOAT)}
    for last_items in ([read], [unknown], [sync], []):
        replies = native.stream_enqueue([invalid, cleanup, valid, *last_items])
        assert all(next(replies).queue_response for _ in range(3))
        with assert_fails("INVALID_ARGUMENT", "shape"):
            next(replies)
    with assert_fails("INVALID_ARGUMENT", "shape"):
        native.enqueue(invalid)
    assert native.read_variable(variable).tolist() == [3, 4]


def test_a_short_list_is_padded_and_an_empty_one_is_zeros(connection):
    shape = {"dtype": FLOAT, "tensor_shape": {"dim": [{"size": 5}]}}
    (total,) = connection.evaluate("AddV2", shape | {"float_val": [1, 2]}, shape, T=FLOAT)
    assert total.tolist() == [1, 2, 2, 2, 2]
    with assert_fails("INVALID_ARGUMENT"):
        connection.run_op("Identity", shape | {"tensor_content": b"1234"}, T=FLOAT)


def test_function_registrations_are_reference_counted(connection):
    def make_answer_function(value):
        return make_function("answer", [make_constant("c", value)], results=[("c:output:0", FLOAT)])

    remove = {"remove_function": {"function_name": "answer"}}
    connection.register_function(make_answer_function(42))
    connection.register_function(make_answer_function(42))
    with assert_fails("INVALID_ARGUMENT"):
        connection.register_function(make_answer_function(43))
    connection.enqueue(remove)
    assert connection.evaluate("answer", is_function=True) == [42]
    connection.enqueue(remove)
    with assert_fails("INVALID_ARGUMENT"):
        connection.enqueue(remove)


def test_send_and_recv_match_in_either_order(connection):
    send = make_node("send", "_Send", "x", T=FLOAT, **connection.make_edge_attributes("out"))
    connection.register_function(make_function("sender", [send], [("x", FLOAT)]), is_component=True)
    early, late = generate_step_id(), generate_step_id()
    pending_recv = connection.start_recv(early, "out")
    connection.start_component("sender", late, make_tensor(2)).result()
    connection.start_component("sender", early, make_tensor(1)).result()
    assert unpack_tensor(pending_recv.result().tensor) == 1
    assert unpack_tensor(connection.start_recv(late, "out").result().tensor) == 2


def test_pending_recv_does_not_block_a_send(connection):
    consumer = [
        make_node(
            "recv", "_Recv", tensor_type=FLOAT_TYPE, **connection.make_edge_attributes("reply")
        ),
        make_node("add", "AssignAddVariableOp", "v", "recv:tensor:0", dtype=FLOAT),
        make_constant("request", 5),
        make_node(
            "send",
            "_Send",
            "request:output:0",
            T=FLOAT,
            **connection.make_edge_attributes("request"),
        ),
    ]
    producer = [
        make_node("send", "_Send", "x", T=FLOAT, **connection.make_edge_attributes("reply"))
    ]
    connection.register_function(
        make_function("consumer", consumer, [("v", RESOURCE)]), is_component=True
    )
    connection.register_function(
        make_function("producer", producer, [("x", FLOAT)]), is_component=True
    )
    variable, step = connection.create_variable(1), generate_step_id()
    consumer_call = connection.start_component("consumer", step, variable)
    request = unpack_tensor(connection.start_recv(step, "request").result().tensor)
    assert not consumer_call.done()
    connection.start_component("producer", step, make_tensor(request * 2)).result()
    consumer_call.result()
    assert connection.read_variable(variable) == 11


def test_untaken_switch_output_is_sent_as_dead(connection):
    nodes = [
        make_node("switch", "Switch", "x", "p", T=FLOAT),
        make_node(
            "no", "_Send", "switch:output_false:0", T=FLOAT, **connection.make_edge_attributes("no")
        ),
        make_node(
            "yes",
            "_Send",
            "switch:output_true:0",
            T=FLOAT,
            **connection.make_edge_attributes("yes"),
        ),
    ]
    connection.register_function(
        make_function("choose", nodes, [("x", FLOAT), ("p", BOOL)]), is_component=True
    )
    step = generate_step_id()
    connection.start_component("choose", step, make_tensor(7), make_tensor(True, bool)).result()
    assert connection.start_recv(step, "no").result().is_dead
    assert unpack_tensor(connection.start_recv(step, "yes").result().tensor) == 7


def test_a_failed_component_fails_its_receivers(connection):
    nodes = [
        make_node("add", "AddV2", "x", "y", T=FLOAT),
        make_node("send", "_Send", "add:z:0", T=FLOAT, **connection.make_edge_attributes("sum")),
    ]
    connection.register_function(
        make_function("add", nodes, [("x", FLOAT), ("y", FLOAT)]), is_component=True
    )
    step = generate_step_id()
    pending_recv = connection.start_recv(step, "sum")
    with assert_fails("INVALID_ARGUMENT"):
        connection.start_component(
            "add", step, make_tensor([1, 2]), make_tensor([1, 2, 3])
        ).result()
    assert pending_recv.exception() is not None


def test_a_graph_is_fed_and_fetched(connection):
    def make_key(name):
        device, incarnation = connection.device, connection.attributes.incarnation
        return f"{device};{incarnation:016x};{device};{name};0:0"

    nodes = [
        make_node(
            "x",
            "_Recv",
            tensor_type=FLOAT_TYPE,
            client_terminated=True,
            **connection.make_edge_attributes("x"),
        ),
        make_node("square", "Square", "x", T=FLOAT),
        make_node(
            "y",
            "_Send",
            "square:0",
            T=FLOAT,
            client_terminated=True,
            **connection.make_edge_attributes("y"),
        ),
    ]
    graph = {"node": [each | {"device": connection.device} for each in nodes]}
    session = {"session_handle": f"session {connection.context_id}"}
    connection.call(
        WORKER + "CreateWorkerSession", server_def=connection.make_server_def(), **session
    )
    session_fields = session | {"create_worker_session_called": True}
    handle = connection.call(
        WORKER + "RegisterGraph", graph_def=graph, **session_fields
    ).graph_handle

    def run_graph():
        feeds = [{"name": make_key("x"), "tensor": make_tensor([3, 4])}]
        step = {"graph_handle": handle, "step_id": generate_step_id(), "recv_key": [make_key("y")]}
        return (
            connection.call(WORKER + "RunGraph", send=feeds, **step, **session_fields)
            .recv[0]
            .tensor
        )

    assert unpack_tensor(run_graph()).tolist() == [9, 16]
    connection.call(WORKER + "DeregisterGraph", graph_handle=handle, **session_fields)
    with assert_fails("ABORTED"):
        run_graph()
    connection.call(WORKER + "DeleteWorkerSession", **session)
    with assert_fails("ABORTED"):
        connection.call(WORKER + "RegisterGraph", graph_def=graph, **session_fields)
