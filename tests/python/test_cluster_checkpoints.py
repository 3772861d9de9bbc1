"""Client.save and Client.restore."""

import concurrent.futures
import os
import threading

import numpy as np
import pytest
import shoal
from python.clusters import open_client, open_servers, repeat_until_set
from python_jobs import BUILD_DIRECTORY, assert_fails
from task_servers import TaskServer, make_cluster

SHAPE = (50_002, 4)
KEYS = np.arange(-500, 500) * (2**53 + 1)
ADAGRAD, ADAM = shoal.Optimizer.adagrad(0.5, initial_accumulator=2), shoal.Optimizer.adam(0.1)


class Model:
    """Whole and split variables, and tables, each with Adagrad or Adam."""

    def __init__(self, client):
        initializer = shoal.Initializer.normal(seed=1)
        self.variables = [
            client.variable(f"v{index}", shape=shape)
            for index, shape in enumerate([SHAPE, SHAPE, (1000, 4), (1000, 4)])
        ]
        self.tables = [
            client.embedding_table("t0", 4, initializer=initializer),
            client.embedding_table("t1", 4, initializer=initializer, admit_after=2, expire_after=4),
        ]

    def train(self, seed):
        generator = np.random.default_rng(seed)
        for _ in range(3):
            indices = generator.integers(0, 1000, 300)
            gradient = generator.normal(size=(300, 4)).astype("float32")
            for variable, optimizer in zip(self.variables, [ADAGRAD, ADAM] * 2, strict=True):
                variable.step(optimizer, gradient, ids=indices * (variable.shape[0] // 1000))
            for table, optimizer in zip(self.tables, [ADAGRAD, ADAM], strict=True):
                table.step(optimizer, gradient, ids=KEYS[indices])

    def read(self):
        return [
            *(variable.read().tobytes() for variable in self.variables),
            *((len(table), table.lookup(KEYS).tobytes()) for table in self.tables),
        ]


@pytest.mark.parametrize(("saving_count", "restoring_count"), [(1, 3), (3, 1), (3, 2), (2, 2)])
def test_training_continues_exactly_on_any_number_of_servers(
    tmp_path, saving_count, restoring_count
):
    with open_client(saving_count, tmp_path) as client:
        model = Model(client)
        client.embedding_table("empty", 3)
        model.train(0)
        client.save(tmp_path / "new" / "directory")
        model.train(1)
        expected = model.read()
    with open_client(restoring_count, tmp_path) as client:
        client.restore(tmp_path / "new" / "directory")
        model = Model(client)
        assert not any(item.created for item in model.variables + model.tables)
        assert not client.embedding_table("empty", 3).created
        model.train(1)
        assert model.read() == expected


def test_a_restore_also_resets_optimizer_state_that_was_not_saved(tmp_path):
    with (
        open_servers(3, tmp_path) as addresses,
        shoal.Client(addresses) as client,
        shoal.Client(addresses) as other,
    ):
        model = Model(other)
        client.save(tmp_path)
        unsaved = client.variable("unsaved", 7)
        model.train(0)
        expected = model.read()
        client.restore(tmp_path)
        model.train(0)
        assert model.read() == expected and unsaved.read() == 7


def test_running_servers_are_resharded(tmp_path):
    with open_servers(3, tmp_path) as addresses:
        with shoal.Client(addresses[:2]) as client:
            model = Model(client)
            model.train(0)
            expected = model.read()
            client.save(tmp_path)
        with shoal.Client(addresses) as client:
            with assert_fails("FAILED_PRECONDITION", "same servers"):
                client.save(tmp_path)
            client.restore(tmp_path)
            assert Model(client).read() == expected
            client.save(tmp_path)


@pytest.mark.tensorflow
def test_tensorflow_reads_a_checkpoint_and_its_own_is_restored(tmp_path):
    import tensorflow as tf

    dtypes = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint16", "bool"]
    values = {
        dtype: np.arange(900_000).reshape(-1, 3).astype("uint8").astype(dtype) for dtype in dtypes
    }
    values |= {"scalar": np.float32(3), "sliced": np.arange(9_000_000, dtype="int32")}
    with open_client(3, tmp_path) as client:
        for name, value in values.items():
            client.variable(name, value)
        table = client.embedding_table("users", 2, initializer=shoal.Initializer.normal())
        rows = table.gather(KEYS)
        table.step(ADAGRAD, [[0, 1]], ids=KEYS[:1])  # The other shards have no accumulators yet.
        rows[0] = table.gather(KEYS[0])
        client.save(tmp_path / "shoal")

        reader = tf.train.load_checkpoint(str(tmp_path / "shoal"))
        for name, value in values.items():
            assert np.array_equal(reader.get_tensor(name), value), name
        order = reader.get_tensor("users-keys").argsort()
        assert np.array_equal(reader.get_tensor("users-keys")[order], KEYS)
        assert np.array_equal(reader.get_tensor("users-values")[order], rows)
        accumulators = reader.get_tensor("users-adagrad-accumulators")[order]
        assert accumulators.tolist() == [[2, 3]] + [[2, 2]] * 999

        tf.train.Checkpoint(w=tf.Variable(values["float32"])).save(tmp_path / "tf" / "ckpt")
        client.restore(tmp_path / "tf")
        restored = client.variable("w/.ATTRIBUTES/VARIABLE_VALUE", shape=(300_000, 3))
        assert np.array_equal(restored.read(), values["float32"])


def test_a_save_during_training_holds_whole_updates(tmp_path):
    keys = np.arange(20_000)
    ones = np.ones((len(keys), 16), "float32")
    stop = threading.Event()

    def train(step):
        variable.step(ADAGRAD, ones)
        # The same keys each time, and others that are inserted and soon expire.
        table.scatter_add([*keys, *range(-100 * step - 100, -100 * step)], [*ones, *ones[:100]])

    with (
        open_client(1, tmp_path) as client,
        open_client(1, tmp_path) as reader,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        variable = client.variable("v", shape=ones.shape)
        table = client.embedding_table("t", 16, expire_after=2)
        train(0)
        train(1)
        training = pool.submit(repeat_until_set, stop, lambda step: train(step + 2))
        try:
            for index in range(8):
                client.save(tmp_path / str(index))
        finally:
            stop.set()
        training.result()

        for index in range(8):
            reader.restore(tmp_path / str(index))
            saved = reader.embedding_table("t", 16)
            assert len(np.unique(saved.lookup(keys))) == 1 and len(saved) == len(keys) + 200
            (accumulator,) = np.unique(
                reader.variable("v/adagrad/accumulator", shape=ones.shape).read()
            )
            (value,) = np.unique(reader.variable("v", shape=ones.shape).read())
            assert value == pytest.approx(
                -0.5 * (np.arange(3, accumulator + 1) ** -0.5).sum(), 1e-4
            )


def test_concurrent_saves_leave_one_checkpoint(tmp_path):
    def add_and_save(_):
        with shoal.Client(addresses) as client:
            for _ in range(3):
                client.variable("count", 0).add(1)
                client.save(tmp_path)

    (tmp_path / "shoal-1.tempstate0").write_text("left by a killed server")
    (tmp_path / "shoal-1.txt").write_text("the user's")
    with open_servers(2, tmp_path) as addresses, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_save, range(4)))
    with open_client(1, tmp_path) as client:
        client.restore(tmp_path)
        assert client.variable("count", 0).read() == 12
    assert len(os.listdir(tmp_path)) == len(["checkpoint", "index", "txt"]) + 3


def test_a_failed_restore_changes_nothing(tmp_path):
    with open_client(3, tmp_path) as client:
        with assert_fails("NOT_FOUND", "there is no checkpoint"):
            client.restore(tmp_path / "missing")
        for action in client.save, client.restore:
            with assert_fails("PERMISSION_DENIED", "allow-dir"):
                action(tmp_path.parent / "other")
        model = Model(client)
        model.train(0)
        client.save(tmp_path)
        model.train(1)
        expected = model.read()
        (data_file,) = tmp_path.glob("*.data-00002-*")
        data_file.write_bytes(bytes(data_file.stat().st_size))
        with assert_fails("DATA_LOSS", "checksum"):
            client.restore(tmp_path)
        assert model.read() == expected


def test_a_restore_ends_a_data_loss(tmp_path):
    cluster = make_cluster(ps=2)
    options = {"bin_dir": BUILD_DIRECTORY / "bin", "flags": ["--allow-dir", tmp_path]}
    with (
        TaskServer("shoal", cluster, index=0, **options),
        TaskServer("shoal", cluster, index=1, **options) as server,
        shoal.Client(cluster["ps"]) as client,
    ):
        model = Model(client)
        model.train(0)
        client.save(tmp_path)
        model.train(1)
        expected = model.read()
        server.kill()
        server.start()
        server.wait_until_ready()
        with assert_fails("DATA_LOSS", "restarted"):
            client.save(tmp_path)
        with assert_fails("NOT_FOUND", "no checkpoint"):
            client.restore(tmp_path / "missing")
        with assert_fails("DATA_LOSS", "restarted"):
            model.read()
        client.restore(tmp_path)
        model.train(1)
        assert model.read() == expected
