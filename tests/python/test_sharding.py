"""A client of several servers, and variables that are split over them."""

import concurrent.futures
import json

import numpy as np
import pytest
import shoal
from python.clusters import open_client, open_servers
from python_jobs import BUILD_DIRECTORY, assert_fails
from task_servers import TaskServer, make_cluster

SHAPE = (50_002, 4)  # Split over three servers, unevenly.
OPTIMIZERS = [shoal.Optimizer.sgd(0.5), shoal.Optimizer.adagrad(0.5), shoal.Optimizer.adam(0.5)]


@pytest.fixture
def addresses():
    with open_servers(3) as addresses:
        yield addresses


@pytest.fixture
def client(addresses):
    with shoal.Client(addresses) as client:
        yield client


def test_the_default_is_all_ps_tasks(addresses, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"ps": addresses, "worker": ["w:1"]}}))
    with shoal.Client() as client:
        assert client.shard_count == 3
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {}}')
    with assert_fails("FAILED_PRECONDITION", "no ps task"):
        shoal.Client()
    monkeypatch.delenv("TF_CONFIG")
    with assert_fails("FAILED_PRECONDITION", "TF_CONFIG is not set"):
        shoal.Client()
    with assert_fails("INVALID_ARGUMENT", "1 to 1024 servers, not 0"):
        shoal.Client([])
    with assert_fails("INVALID_ARGUMENT", "listed twice"):
        shoal.Client(addresses[:1] * 2)


def check_split_variable(client):
    generator = np.random.default_rng(0)
    expected = generator.integers(0, 9, SHAPE)
    variable = client.variable("v", expected)
    assert (variable.created, variable.shard_count) == (True, client.shard_count)
    ids = np.concatenate([generator.integers(0, SHAPE[0], 500), np.arange(SHAPE[0])[::-1]])
    assert np.array_equal(variable.gather(ids), expected[ids])
    rows = generator.integers(0, 9, (len(ids), 4))
    variable.scatter_add(ids, rows)
    np.add.at(expected, ids, rows)
    variable.add(expected)
    assert np.array_equal(variable.read(), 2 * expected)
    variable.assign(expected)
    assert np.array_equal(variable.read(np.empty_like(expected)), expected)
    assert variable.gather([]).shape == (0, 4)
    assert not client.variable("v", shape=SHAPE, dtype="int64").created


def test_a_split_variable_behaves_as_one(client):
    check_split_variable(client)


@pytest.mark.tensorflow
def test_a_variable_is_split_over_tensorflows_server_too():
    cluster = make_cluster(ps=2)
    with (
        TaskServer("stock", cluster, index=0) as stock,
        TaskServer("shoal", cluster, index=1, bin_dir=BUILD_DIRECTORY / "bin"),
        shoal.Client([stock.wait_until_ready().address, cluster["ps"][1]]) as client,
    ):
        check_split_variable(client)
        with assert_fails("UNIMPLEMENTED", "table requires Shoal's native engine"):
            client.embedding_table("t", 1)
        with assert_fails("UNIMPLEMENTED", "checkpoint requires Shoal's native engine"):
            client.save("unused")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_do_not_depend_on_the_sharding(optimizer):
    results = []
    for server_count in 1, 3:
        with open_client(server_count) as client:
            variable = client.variable("v", shape=SHAPE)
            for ids in [0, 0, 1], [50_001], [30_000, 0]:
                variable.step(optimizer, np.ones((len(ids), 4), "float32"), ids=ids)
            variable.step(optimizer, np.ones(SHAPE, "float32"))
            results.append(variable.read())
    np.testing.assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize("optimizer", [None, "adam"])
@pytest.mark.parametrize("ids", [None, [0]])
def test_a_step_requires_an_optimizer(client, optimizer, ids):
    with assert_fails("INVALID_ARGUMENT", "expected a shoal.Optimizer"):
        client.variable("scalars", shape=1).step(optimizer, [1.0], ids=ids)


def test_a_variable_from_a_shape(client):
    variable = client.variable("v", shape=3, dtype=np.int16)
    assert (variable.shape, variable.dtype, variable.shard_count) == ((3,), "int16", 1)
    assert variable.read().tolist() == [0, 0, 0]
    assert client.variable("scalar", 2, dtype="float32").read() == np.float32(2)
    with assert_fails("INVALID_ARGUMENT", "requires initial or shape"):
        client.variable("w")
    with assert_fails("INVALID_ARGUMENT", "dimension of shape is -1"):
        client.variable("w", shape=(-1, 2))
    with assert_fails("INVALID_ARGUMENT", "invalid dtype"):
        client.variable("w", shape=1, dtype="real")
    with assert_fails("INVALID_ARGUMENT", r"shape \(2,\), but"):
        client.variable("w", [1, 2], shape=3)


def test_a_variable_that_does_not_fit_leaves_its_name_free(client):
    with assert_fails("RESOURCE_EXHAUSTED", "memory|limit"):
        client.variable("v", shape=(2**45, 4))
    assert client.variable("v", shape=SHAPE).created


def test_one_of_racing_clients_creates_all_parts(addresses):
    def open_variable(index):
        with shoal.Client(addresses) as client:
            variable = client.variable("v", np.full(SHAPE, index))
            return variable.created, set(np.unique(variable.read()))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(open_variable, range(4)))
    (creator,) = (index for index, (created, _) in enumerate(results) if created)
    assert all(values == {creator} for _, values in results)


def test_a_mismatch_is_refused(addresses, client):
    split = client.variable("v", shape=SHAPE)
    client.variable("small", shape=2)
    for shape in (2,), (), (SHAPE[0] + 1, 4):
        with assert_fails("INVALID_ARGUMENT", "exists with 50002 rows"):
            client.variable("v", shape=shape)
    with assert_fails("INVALID_ARGUMENT", "a part of shape"):
        client.variable("v", shape=(SHAPE[0], 5))
    with assert_fails("INVALID_ARGUMENT", "a type other than float64"):
        client.variable("v", shape=SHAPE, dtype="float64")
    with assert_fails("INVALID_ARGUMENT", r"exists with the shape \[2\]"):
        client.variable("small", shape=SHAPE)
    with assert_fails("INVALID_ARGUMENT", "split over 3"):
        client.run("ReadVariableOp", split, dtype=np.float32)
    for targets in addresses[0], addresses[:2], addresses[::-1], [addresses[0], *addresses[:0:-1]]:
        with shoal.Client(targets) as other, assert_fails("INVALID_ARGUMENT", "same order"):
            other.variable("v", shape=SHAPE)
    assert not split.read().any()


def test_the_variables_of_single_servers_are_found(addresses, client):
    for index, address in enumerate(addresses):
        with shoal.Client(address) as single:
            single.variable(f"v{index}", np.full(SHAPE, index))
        found = client.variable(f"v{index}", shape=SHAPE, dtype="int64")
        assert (found.created, found.shard_count, found.read()[-1, -1]) == (False, 1, index)
