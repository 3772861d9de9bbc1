"""TensorFlow as the client. Each test runs against both TensorFlow's server and Shoal's."""

import numpy as np
import pytest
import tensorflow as tf
from polling import wait_until
from tensorflow.python.eager import context

SHOAL, STOCK = "/job:ps/task:0", "/job:ps/task:1"
NUMERIC_DTYPES = [
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
]
SHAPES = [(), (0,), (3, 0, 2), (7,), (130, 259)]


@pytest.fixture(scope="module", autouse=True)
def cluster_connection(cluster, servers):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), job_name="client")


@pytest.fixture
def device(task_index):
    return f"/job:ps/task:{task_index}"


def create_variable_on(device, value):
    with tf.device(device):
        return tf.Variable(value)


def make_sample(dtype, shape, seed=0):
    numbers = np.random.default_rng(seed).integers(0, 50, shape)
    if dtype == tf.string:
        return tf.constant(np.vectorize(lambda n: b"\0\xff" * 2 * n, [object])(numbers), tf.string)
    return tf.constant(
        np.asarray(numbers % 2 if dtype == tf.bool else numbers).astype(dtype.as_numpy_dtype)
    )


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(actual.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "dtype", [*NUMERIC_DTYPES, tf.bool, tf.string], ids=lambda dtype: dtype.name
)
def test_variables_of_every_type(device, dtype):
    for shape in SHAPES:
        first, second = make_sample(dtype, shape, 1), make_sample(dtype, shape, 2)
        remote, local = create_variable_on(device, first), tf.Variable(first)
        assert_same(remote, local)
        for method in (
            ["assign", "assign_add", "assign_sub"] if dtype in NUMERIC_DTYPES else ["assign"]
        ):
            for variable in (remote, local):
                getattr(variable, method)(second, read_value=False)
            assert_same(remote.read_value(), local)


def test_a_variable_of_256_mib(device):
    values = np.arange(64 << 20, dtype=np.int32)
    variable = create_variable_on(device, values)
    variable.assign_add(values, read_value=False)
    assert np.array_equal(variable.numpy(), 2 * values)


def test_gather_and_scatter(device):
    table, rows = make_sample(tf.float32, (50, 4)), make_sample(tf.float32, (3, 4), 1)
    remote, local = create_variable_on(device, table), tf.Variable(table)
    for method in ["scatter_add", "scatter_sub", "scatter_max", "scatter_update"]:
        ids = [7, 49, 0 if method == "scatter_update" else 7]
        for variable in (remote, local):
            getattr(variable, method)(tf.IndexedSlices(rows, ids))
        assert_same(tf.gather(remote, [[7, 0], [49, 1]]), tf.gather(local, [[7, 0], [49, 1]]))


def test_values_move_between_the_two_kinds_of_server():
    for dtype in (tf.float32, tf.string):
        value = make_sample(dtype, (300, 300))
        first = create_variable_on(SHOAL, value)
        second = create_variable_on(STOCK, first.read_value())
        assert_same(create_variable_on(SHOAL, second.read_value()), value)


INVALID_READS = {
    "type": lambda v: tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=tf.int32).numpy(),
    "gather": lambda v: tf.gather(v, [2]).numpy(),
    "in a function": lambda v: tf.function(lambda i: tf.gather(v, i))(tf.constant(2)).numpy(),
}
INVALID_UPDATES = {
    "shape": lambda v: tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=[1.0]),
    "scatter": lambda v: v.scatter_add(tf.IndexedSlices([1.0], [-1])),
}


def read_on_new_stream(variable, stream_error):
    """Reads `variable` once TensorFlow's client has replaced the stream that `stream_error` ended.

    Until then the client fails each op with the old stream's status, and poisons its outputs. Any
    other error propagates.
    """

    def try_read():
        try:
            return variable.numpy().tolist()
        except tf.errors.OpError as error:
            if stream_error.message in error.message or "found to be poisoned" in error.message:
                return None
            raise

    return wait_until(try_read, "the client has opened a new stream")


@pytest.mark.parametrize("case", INVALID_READS)
def test_invalid_read_raises_and_leaves_the_variable_usable(device, case):
    variable = create_variable_on(device, [1.0, 2.0])
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        INVALID_READS[case](variable)
    assert read_on_new_stream(variable, raised.value) == [1, 2]


@pytest.mark.parametrize("case", INVALID_UPDATES)
def test_failure_of_an_op_without_outputs_is_deferred_to_the_next_sync(device, case):
    """The client would lose a failure that arrived while it was not waiting."""
    variable = create_variable_on(device, [1.0, 2.0])
    INVALID_UPDATES[case](variable)
    context.context().executor.wait()  # Waits for the op's response, and sends no request.
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        context.async_wait()
    assert read_on_new_stream(variable, raised.value) == [1, 2]


def test_failure_of_an_op_without_outputs_outlasts_the_next_such_op():
    variable = create_variable_on(SHOAL, [1.0, 2.0])
    INVALID_UPDATES["shape"](variable)
    with tf.device(SHOAL):
        tf.raw_ops.SyncDevice()  # What tf.test.experimental.sync_devices() runs before it waits.
    context.context().executor.wait()
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        context.async_wait()
    assert read_on_new_stream(variable, raised.value) == [1, 2]


def test_seeded_op_continues_its_random_sequence():
    def draw_samples(device):
        with tf.device(device):
            draw = tf.raw_ops.RandomUniform
            return [draw(shape=[3], dtype=tf.float32, seed=s, seed2=9).numpy() for s in (1, 2, 1)]

    np.testing.assert_array_equal(draw_samples(SHOAL), draw_samples(STOCK))


def run_nested_loops(total, n):
    for i in tf.range(n):
        for j in tf.range(i):
            if (i + j) % 2 == 0:
                total.assign_add(j)
            else:
                total.assign(total * 2 % 1001)
    return total + 0


def run_loop_in_branch(total, n):
    if n > 3:
        while total < 40:
            total.assign_add(n)
    else:
        total.assign_sub(1)
    return total + 0


def run_cases_and_calls(total, n):
    increment = tf.function(lambda delta: total.assign_add(delta) + 0)
    return increment(
        tf.switch_case(
            n - 1, [lambda: increment(10), lambda: increment(20), lambda: increment(n) * 3]
        )
    )


@pytest.mark.parametrize("is_placed_on_server", [False, True], ids=["split", "unsplit"])
@pytest.mark.parametrize("program", [run_nested_loops, run_loop_in_branch, run_cases_and_calls])
def test_control_flow(device, program, is_placed_on_server):
    remote, local = create_variable_on(device, 1), tf.Variable(1)
    function = tf.function(lambda n: program(remote, n))
    reference = tf.function(lambda n: program(local, n))
    for n in map(tf.constant, [0, 1, 2, 14]):
        with tf.device(device if is_placed_on_server else None):
            result = function(n)
        assert int(result) == int(reference(n))
        assert int(remote) == int(local)


def test_unsplit_function_with_a_remote_input_is_rejected():
    on_shoal, on_stock = create_variable_on(SHOAL, 1), create_variable_on(STOCK, 2)
    function = tf.function(lambda: on_shoal + on_stock)
    assert int(function()) == 3
    with pytest.raises(tf.errors.UnimplementedError, match="--engine tensorflow"), tf.device(SHOAL):
        function().numpy()
