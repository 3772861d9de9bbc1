import array
import concurrent.futures
import os
import signal
import socket
import threading

import numpy as np
import pytest
import shoal
from python_jobs import (
    BUILD_DIRECTORY,
    assert_fails,
    make_job_prefix,
    make_python_command,
    run_command,
)
from task_servers import TaskServer, make_cluster, reserve_address

TYPES = ["int8", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]


@pytest.fixture
def server():
    with shoal.Server({"ps": [reserve_address()]}) as server:
        yield server


@pytest.fixture
def client(server):
    with shoal.Client(server.target, connect_timeout=5) as client:
        yield client


@pytest.fixture
def table(client):
    return client.variable("table", np.zeros((4, 2), "float32"))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (300_000,)])
def test_values_of_every_type_and_shape(client, dtype, shape):
    value = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    variable = client.variable("v", value)
    variable.add(value)
    result = variable.read()
    assert (variable.shape, variable.dtype, result.shape, result.dtype) == (shape, dtype) * 2
    assert np.array_equal(result, value + value)


def test_variable_is_created_once_and_shared(server, table):
    with shoal.Client(server.target.removeprefix("grpc://")) as other:
        other.variable("table", np.ones((4, 2), "float32")).scatter_add([1], [[2, 3]])
        with assert_fails("INVALID_ARGUMENT", "float32"):
            other.variable("table", np.zeros((4, 2)))
    assert table.read().tolist() == [[0, 0], [2, 3], [0, 0], [0, 0]]


def test_updates_apply_in_order_and_do_not_retain_buffers(table):
    value = np.ones((4, 2), "float32")
    table.add(value)
    table.assign(value)
    value *= 2
    table.add(value)
    value[:] = -1
    table.scatter_add([3, 3, 0], value[:3])
    assert table.read()[:, 0].tolist() == [2, 3, 3, 1]


def test_a_result_is_a_snapshot_that_outlives_its_client(client, table):
    result = table.read()
    table.add(np.ones((4, 2), "float32"))
    client.close()
    result += 5
    assert (result == 5).all()
    with assert_fails("FAILED_PRECONDITION", "the client is closed"):
        table.read()


@pytest.mark.parametrize(
    "ids",
    [
        2,
        [],
        [[3, 0], [0, 1]],
        range(2),
        np.arange(4, dtype=">i8"),
        np.arange(4, dtype="uint8")[::-2],
        np.asfortranarray([[3, 0], [2, 1]]),
        array.array("i", [1, 1]),
    ],
    ids=repr,
)
def test_ids_of_any_shape_and_layout(table, ids):
    expected = np.arange(8, dtype="float32").reshape(4, 2)
    table.assign(expected)
    rows = table.gather(ids)
    index = np.asarray(ids, "int64")
    assert np.array_equal(rows, expected[index])
    table.scatter_add(ids, rows)
    np.add.at(expected, index, rows)
    assert np.array_equal(table.read(), expected)


@pytest.mark.parametrize(
    "value",
    [
        np.asfortranarray(np.arange(8, dtype="float32").reshape(4, 2)),
        np.arange(8, dtype="float32").repeat(2)[::2].reshape(4, 2),
        np.frombuffer(b"\0" + np.arange(8, dtype="float32").tobytes(), "float32", offset=1),
        array.array("f", range(8)),
        [[0, 1], [2, 3], [4, 5], [6, 7]],
    ],
    ids=["column-major", "strided", "read-only and unaligned", "array", "list"],
)
def test_values_in_any_layout(table, value):
    table.assign(value)
    assert table.read().ravel().tolist() == list(range(8))


def test_reading_into_the_callers_buffer(table):
    table.assign(np.arange(8, dtype="float32"))
    out = array.array("f", [0, 0])
    assert table.gather([3], out) is out and list(out) == [6, 7]
    assert table.read(np.empty(8, "float32")).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add", [np.ones((4, 2), ">f4")], "byte-swapped"),
        ("add", [np.ones((4, 2))], "float64"),
        ("add", [np.ones((2, 4), "float32")], r"2, ?4"),
        ("add", [np.ones((4, 2), object)], "objects"),
        ("add", ["text"], "invalid value"),
        ("add", [[[1], [1, 2]]], "invalid value"),
        ("scatter_add", [[4], [[1, 1]]], "4"),
        ("scatter_add", [[0, 1], [[1, 1]]], "shape"),
        ("gather", [[-1]], "-1"),
        ("gather", [[0.5]], "ids must be integers"),
        ("gather", [[True]], "ids must be integers"),
        ("gather", [[[1], [1, 2]]], "invalid ids"),
        ("read", [np.empty(9, "float32")], "bytes"),
        ("read", [np.empty(8, "int32")], "out has dtype int32"),
        ("read", [np.empty((2, 4), "float32").T], "not contiguous"),
        ("read", [np.empty((2, 4), "float32")], r"\(2, 4\)"),
        ("read", [bytes(32)], "read-only"),
    ],
)
def test_invalid_arguments_leave_the_variable_unchanged(table, method, arguments, message):
    with assert_fails("INVALID_ARGUMENT", message):
        getattr(table, method)(*arguments)
    assert not table.read().any()


@pytest.mark.parametrize("value", [0.5, 300])
def test_python_numbers_are_not_truncated(client, value):
    with assert_fails("INVALID_ARGUMENT", "invalid value"):
        client.variable("count", np.int8(0)).add(value)


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (shoal.Optimizer.sgd(0.5), -1.5),
        (shoal.Optimizer.adagrad(0.5, initial_accumulator=7), -0.5 * 3 / 4),
        (shoal.Optimizer.adam(0.5, beta1=0.5, beta2=0.75, epsilon=1.5), -0.5 * 1.5 / (1.5 + 1.5)),
    ],
)
def test_optimizer_steps(client, table, optimizer, change):
    table.step(optimizer, [[1, 1], [2, 2]], ids=[2, 2])
    np.testing.assert_allclose(table.read()[:, 0], [0, 0, change, 0], rtol=1e-5)
    dense = client.variable("dense", np.zeros(2))
    dense.step(optimizer, [3, 3])
    np.testing.assert_allclose(dense.read(), change, rtol=1e-5)


def test_any_op_can_be_run(client, table):
    table.assign([[7, 3], [7, 0], [0, 0], [0, 0]])
    assert client.run("AssignSubVariableOp", table, np.ones((4, 2), "f"), dtype=np.float32) == []
    (value,) = client.run("ReadVariableOp", table, dtype=np.dtype(table.dtype))
    assert value[:2].tolist() == [[6, 2], [6, -1]] and value.dtype == np.float32
    values, indices = client.run("Unique", [7, 3, 7], T=int)
    assert (values.tolist(), indices.tolist()) == ([7, 3], [0, 1, 0])
    (squeezed,) = client.run("Squeeze", value.T[None, :1], T=np.float32, squeeze_dims=[0])
    assert squeezed.shape == (1, 4)
    assert client.run("Const", dtype=int, value=np.arange(2))[0].tolist() == [0, 1]
    assert client.run("Identity", [["é", b"a\0"]], T=str)[0].tolist() == [[b"\xc3\xa9", b"a\0"]]


@pytest.mark.parametrize(
    ("value", "attributes", "message"),
    [
        (np.ones(1, ">f4"), {}, "byte-swapped"),
        ([None], {}, "neither a number nor a string"),
        (1, {"T": np.longdouble}, "attribute T: float128 is not a supported type"),
        (1, {"T": [1, "a"]}, "several kinds"),
    ],
)
def test_run_rejects_invalid_arguments(client, value, attributes, message):
    with assert_fails("INVALID_ARGUMENT", message):
        client.run("Identity", value, **attributes)


def test_run_rejects_a_variable_of_another_client(server, table):
    with shoal.Client(server.target) as other, assert_fails("INVALID_ARGUMENT", "another client"):
        other.run("ReadVariableOp", table, dtype=np.float32)


def test_threads_share_a_client(client):
    count = client.variable("count", 0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert min(pool.map(lambda _: count.add(1) or count.read(), range(400))) > 0
    assert count.read() == 400


def test_lost_update_is_reported_once(server):
    client = shoal.Client(server.target, connect_timeout=1)
    count = client.variable("count", 0)
    server.stop()
    with assert_fails("UNAVAILABLE", "not confirmed|127.0.0.1"):
        count.add(1)
        client.flush()
    client.close()


@pytest.mark.parametrize("kind", ["shoal", pytest.param("stock", marks=pytest.mark.tensorflow)])
def test_every_call_of_every_client_reports_a_restart_until_reset(kind):
    adam = shoal.Optimizer.adam(0.5)
    with (
        TaskServer(kind, make_cluster(ps=1), bin_dir=BUILD_DIRECTORY / "bin") as server,
        shoal.Client(server.wait_until_ready().address) as first,
        shoal.Client(server.address) as second,
    ):
        weights = second.variable("weights", [1000.0])
        weights.step(adam, [1.0])
        second.flush()
        server.kill()
        server.start()
        server.wait_until_ready()

        with assert_fails("DATA_LOSS", f"{server.address} has restarted"):
            first.variable("weights", [0.0])
        first.reset()
        first.variable("weights", [7.0])
        for call in (
            weights.read,
            second.flush,
            lambda: weights.gather([0]),
            lambda: weights.assign([1.0]),
            lambda: weights.add([1.0]),
            lambda: weights.scatter_add([0], [1.0]),
            lambda: weights.step(adam, [1.0]),
            lambda: second.variable("other", 0),
            lambda: second.run("Identity", 1, T=int),
        ):
            with assert_fails("DATA_LOSS", "has restarted"):
                call()

        second.reset()
        weights.step(adam, [1.0])
        np.testing.assert_allclose(weights.read(), [6.5], rtol=1e-5)
        assert second.variable("weights/adam/step", 0).read() == 1


def test_restart_in_one_process_affects_only_earlier_clients(server, table):
    server.stop()
    server.start()
    with assert_fails("DATA_LOSS", "has restarted"):
        table.read()
    with shoal.Client(server.target) as later:
        assert later.variable("table", 3).read() == 3


def test_restarted_worker_reports_the_restart_of_its_ps(tmp_path):
    program = """
    import json, os, pathlib, shoal, signal
    from polling import wait_until
    from python_jobs import assert_fails

    def find_ps_pid():
        text = pathlib.Path(os.environ["JOB_DIRECTORY"], "events.jsonl").read_text()
        events = map(json.loads, text.split("\\n")[:-1])
        return next((event.get("pid") for event in events if event.get("role") == "ps"), None)

    def has_data_loss():
        try:
            count.read()
        except shoal.Error as error:
            return error.code == shoal.Code.DATA_LOSS

    address = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0]
    client = shoal.Client(address)
    if os.environ["SHOAL_ATTEMPT"] == "0":
        count = client.variable("count", 1000)
        os.kill(wait_until(find_ps_pid, "the start event of the ps"), signal.SIGKILL)
        wait_until(has_data_loss, "the restart of the ps")
        os._exit(1)
    with assert_fails("DATA_LOSS", "has restarted"):
        client.variable("count", 0)
    client.reset()
    client.variable("count", 900)
    print("count is", shoal.Client(address).variable("count", 0).read())
    """
    directory = str(tmp_path / "job")
    prefix = make_job_prefix(1, "--serve", "ps=1", "--restarts", "1", "--dir", directory)
    output = run_command([*prefix, *make_python_command(program)], env={"JOB_DIRECTORY": directory})
    assert "count is 900" in output
    assert "ps 0 has lost its variables and optimizer state" in output


def test_connect_to_an_absent_server_times_out():
    with assert_fails("UNAVAILABLE", "127.0.0.1"):
        shoal.Client(reserve_address(), connect_timeout=0.05)


@pytest.mark.parametrize("listens", [False, True])
def test_sigint_interrupts_a_client(listens):
    address = reserve_address()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        pytest.raises(KeyboardInterrupt),
    ):
        address = f"127.0.0.1:{unresponsive_server.getsockname()[1]}" if listens else address
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        shoal.Client(address, connect_timeout=600).variable("count", 0)
    signal.signal(signal.SIGINT, previous)


def test_exit_flushes_updates_once_despite_a_fork(server, client):
    program = f"""
    import os, shoal, sys, warnings
    # Python warns about any fork() while another thread exists, such as the client's.
    warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
    count = shoal.Client({server.target!r}).variable("count", 0)
    for _ in range(1000):
        count.add(1)
    if os.fork() == 0:
        sys.exit()
    os.wait()
    """
    assert run_command(make_python_command(program)) == ""
    assert client.variable("count", 0).read() == 1000
