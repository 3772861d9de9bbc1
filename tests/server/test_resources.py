"""The scope and lifetime of lookup tables and of seeded random sequences in eager contexts."""

import numpy as np
import pytest
from server.protocol import (
    FLOAT,
    INT32,
    WORKER,
    Connection,
    assert_fails,
    make_tensor,
)

INT32_TYPE = {"type": INT32}
KEY, MISSING = make_tensor([1], np.int32), -1


def open_table(connection, name, **attributes):
    types = {"key_dtype": INT32_TYPE, "value_dtype": INT32_TYPE}
    return connection.run_op("MutableHashTableV2", shared_name=name, **types, **attributes)


def create_table(connection, name, **attributes):
    """Returns a handle to a table that maps KEY to 5."""
    table = open_table(connection, name, **attributes)
    values = make_tensor([5], np.int32)
    connection.run_op("LookupTableInsertV2", table, KEY, values, Tin=INT32_TYPE, Tout=INT32_TYPE)
    return table


def look_up_key(connection, table):
    default = make_tensor(MISSING, np.int32)
    types = {"Tin": INT32_TYPE, "Tout": INT32_TYPE}
    return connection.evaluate("LookupTableFindV2", table, KEY, default, **types)[0].item()


@pytest.fixture
def second_connection(cluster, task_index):
    with Connection(cluster, task_index) as connection:
        yield connection


def test_reset_destroys_only_the_named_containers(connection):
    containers = [b"", b"first", b"second"]
    tables = [create_table(connection, b"reset", container=name) for name in containers]

    def reopen_tables():
        handles = [open_table(connection, b"reset", container=name) for name in containers]
        return [look_up_key(connection, handle) for handle in handles]

    connection.call(WORKER + "CleanupAll", container=["first"])
    with assert_fails("NOT_FOUND"):
        look_up_key(connection, tables[1])
    assert reopen_tables() == [5, MISSING, 5]
    connection.call(WORKER + "CleanupAll")
    assert reopen_tables() == [MISSING, MISSING, 5]


def test_handle_does_not_keep_a_variable_alive_after_a_reset(connection):
    variable = connection.create_variable(3, b"reset")
    connection.call(WORKER + "CleanupAll")
    with assert_fails("FAILED_PRECONDITION"):
        connection.read_variable(variable)
    connection.create_variable(4, b"reset")
    assert connection.read_variable(variable) == 4


def test_destroyed_table_is_created_empty(connection):
    connection.run_op("DestroyResourceOp", create_table(connection, b"destroyed"))
    assert look_up_key(connection, open_table(connection, b"destroyed")) == MISSING


def test_only_a_named_table_is_shared_and_outlives_its_context(connection, second_connection):
    for name in (b"shared", b""):
        create_table(connection, name)
        assert look_up_key(connection, open_table(connection, name)) == 5
    connection.call_eager("CloseContext")
    assert look_up_key(second_connection, open_table(second_connection, b"shared")) == 5
    assert look_up_key(second_connection, open_table(second_connection, b"")) == MISSING


def test_isolated_context_shares_nothing(connection, second_connection):
    create_table(connection, b"isolated")
    variable = connection.create_variable(1, b"isolated")
    config = {"default_session_config": {"isolate_session_state": True}}
    server_def = second_connection.make_server_def() | config
    second_connection.create_context(server_def=server_def, context_view_id=1)
    assert look_up_key(second_connection, open_table(second_connection, b"isolated")) == MISSING
    second_connection.create_variable(2, b"isolated")
    assert connection.read_variable(variable) == 1


def test_clearing_existing_contexts_destroys_their_tables(native):
    create_table(native, b"cleared", container=b"any")
    native.create_context(clear_existing_contexts=True)
    assert look_up_key(native, open_table(native, b"cleared", container=b"any")) == MISSING


def test_seeded_op_in_libtensorflow_has_a_sequence_for_each_context(connection, second_connection):
    def shuffle_range(client):
        values = make_tensor(np.arange(20))
        return client.evaluate("RandomShuffle", values, T=FLOAT, seed=3, seed2=4)[0].tolist()

    expected = [shuffle_range(connection), shuffle_range(connection)]
    assert expected[0] != expected[1]
    assert [shuffle_range(second_connection), shuffle_range(second_connection)] == expected


def test_seeded_op_continues_after_many_other_seeds(native):
    def make_draw(seed):
        shape = make_tensor([4], np.int32)
        operation = native.make_operation("RandomUniform", shape, T=INT32, dtype=FLOAT, seed=seed)
        return {"operation": operation | {"id": -1}}

    first, *_, last = native.enqueue(*map(make_draw, [1, *range(2, 5000), 1]))
    native.create_context(context_view_id=1)
    expected = native.enqueue(make_draw(1), make_draw(1))
    assert [first, last] == list(expected) and first != last
