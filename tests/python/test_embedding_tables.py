import collections
import concurrent.futures

import numpy as np
import pytest
import shoal
from python.clusters import open_client, open_servers
from python_jobs import assert_fails

EXTREME_KEYS = [0, 1, -1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
OPTIMIZERS = [shoal.Optimizer.sgd(0.5), shoal.Optimizer.adagrad(0.5), shoal.Optimizer.adam(0.5)]


@pytest.fixture(params=[1, 3])
def client(request):
    with open_client(request.param) as client:
        yield client


def test_every_key_has_its_own_row(client):
    table = client.embedding_table("t", dimension=2)
    assert table.created and len(table) == 0
    assert not table.lookup(EXTREME_KEYS).any() and len(table) == 0
    assert not table.gather(EXTREME_KEYS * 2).any() and len(table) == len(EXTREME_KEYS)

    random_keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 400_000)
    keys = np.concatenate([EXTREME_KEYS, random_keys])
    rows = np.arange(2 * len(keys), dtype="float32").reshape(-1, 2)
    table.scatter_add(keys, rows)
    assert len(table) == len(keys)
    assert np.array_equal(table.gather(keys[::-1]), rows[::-1])


def test_repeated_keys_and_shapes(client):
    table = client.embedding_table("t", 1, dtype="float64", initializer=10)
    table.scatter_add([[5, 6], [5, 5]], [[[1], [2]], [[3], [4]]])
    table.assign([7, 7], [[1], [2]])
    table.scatter_add([], np.empty((0, 1)))
    assert table.gather([[5], [6], [7]]).tolist() == [[[18]], [[12]], [[2]]]
    assert table.gather(8).tolist() == [10]
    assert table.gather([]).shape == (0, 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_steps_equal_those_of_a_variable(client, optimizer, dtype):
    generator = np.random.default_rng(0)
    table = client.embedding_table("t", 5, dtype=dtype, initializer=shoal.Initializer.normal())
    variable = client.variable("v", table.lookup(np.arange(40)))
    table.gather([1, 2, 3])  # These rows exist before the optimizer's state does.
    for id_count in 1, 60, 0, 2, 60:
        ids = generator.integers(0, 40, id_count)
        gradient = generator.normal(size=(id_count, 5)).astype(dtype)
        table.step(optimizer, gradient, ids=ids)
        variable.step(optimizer, gradient, ids=ids)
    np.testing.assert_allclose(table.gather(np.arange(40)), variable.read(), atol=1e-5)


@pytest.mark.parametrize(
    ("create", "mean", "stddev"),
    [
        (lambda seed: shoal.Initializer.normal(1, 2, seed=seed), 1, 2),
        (lambda seed: shoal.Initializer.uniform(2, 5, seed=seed), 3.5, 3 / 12**0.5),
    ],
)
def test_initial_values_depend_only_on_the_seed_and_the_key(create, mean, stddev):
    keys = np.arange(-1000, 1000)
    with open_client(1) as single, open_client(3) as sharded:
        rows = single.embedding_table("a", 67, initializer=create(7)).gather(keys)
        same = sharded.embedding_table("b", 67, initializer=create(7))
        assert np.array_equal(same.lookup(keys), rows)
        assert np.array_equal(same.gather(keys[::-1])[::-1], rows)
        other = sharded.embedding_table("c", 67, initializer=create(8)).gather(keys)
    assert abs(rows.mean() - mean) < 0.02 and abs(rows.std() - stddev) < 0.02
    assert len(np.unique(rows)) > 0.98 * rows.size
    assert abs(np.corrcoef(rows.flat, other.flat)[0, 1]) < 0.02


@pytest.mark.parametrize(("admit_after", "expire_after"), [(3, None), (None, 5), (2, 7)])
def test_admission_and_expiry_match_a_model(client, admit_after, expire_after):
    generator = np.random.default_rng(0)
    table = client.embedding_table("t", 1, admit_after=admit_after, expire_after=expire_after)
    values, counts, stamps = collections.Counter(), collections.Counter(), {}
    for update in range(60):
        ids = generator.integers(0, 20_000, generator.choice([1, 2000]))
        table.scatter_add(ids, np.ones((len(ids), 1), "float32"))
        for key, count in collections.Counter(ids.tolist()).items():
            stamps[key] = update
            counts[key] += count
            if counts[key] >= (admit_after or 1):
                values[key] += count
        for key in [key for key, stamp in stamps.items() if update - stamp == expire_after]:
            del values[key], counts[key], stamps[key]
        if update % 7 == 3:
            expected = [values[key] for key in range(20_000)]
            assert table.lookup(np.arange(20_000)).ravel().tolist() == expected
            assert len(table) == len(values)


def test_gathers_do_not_admit_and_assignments_do(client):
    table = client.embedding_table("t", 1, initializer=4, admit_after=2)
    assert table.gather([1, 1, 1]).tolist() == [[4]] * 3 and len(table) == 0
    table.assign([1], [[9]])
    assert table.gather([1]) == 9 and len(table) == 1


def test_an_expired_key_starts_again_with_its_optimizer_state(client):
    table = client.embedding_table("t", 1, expire_after=1)
    for key in 1, 2:
        table.step(OPTIMIZERS[1], [[1]], ids=[key])
    assert table.gather([1]) == 0
    first_step = table.lookup([2])
    table.step(OPTIMIZERS[1], [[1]], ids=[1])
    assert table.gather([1]) == first_step


def test_concurrent_clients_lose_no_update():
    def add_ones(seed):
        with shoal.Client(addresses) as client:
            table = client.embedding_table("t", 3)
            for ids in np.random.default_rng(seed).permutation(30_000).reshape(30, -1):
                table.gather(ids + 1)
                table.scatter_add(ids, np.ones((len(ids), 3), "float32"))
            return table.created

    with open_servers(2) as addresses, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(add_ones, range(4))) == 1
        with shoal.Client(addresses) as client:
            table = client.embedding_table("t", 3)
            assert (table.lookup(np.arange(30_000)) == 4).all() and len(table) == 30_001


def test_an_existing_table_must_match_the_given_options():
    with open_servers(2) as addresses, shoal.Client(addresses) as client:
        client.embedding_table("t", 2, dtype="float64", initializer=3, admit_after=2)
        found = client.embedding_table("t", 2)
        assert (found.created, found.dtype, found.gather([1])[0, 0]) == (False, "float64", 3)
        with assert_fails("INVALID_ARGUMENT", "dimension 2, not 3"):
            client.embedding_table("t", 3)
        for option, value in {"dtype": "float32", "initializer": 1, "expire_after": 1}.items():
            with assert_fails("INVALID_ARGUMENT", f"another {option}"):
                client.embedding_table("t", 2, **{option: value})
        for targets in addresses[0], addresses[::-1]:
            with shoal.Client(targets) as other, assert_fails("INVALID_ARGUMENT", "same order"):
                other.embedding_table("t", 2)


def test_invalid_arguments_are_refused(client):
    for message, options in {
        "dimension is 0": {"dimension": 0},
        "dimension is 70000": {"dimension": 70_000},
        "not int32": {"dimension": 1, "dtype": "int32"},
        "initializer is 'normal'": {"dimension": 1, "initializer": "normal"},
        "must not be negative": {"dimension": 1, "initializer": shoal.Initializer.normal(0, -1)},
        "expire_after is -1": {"dimension": 1, "expire_after": -1},
    }.items():
        with assert_fails("INVALID_ARGUMENT", message):
            client.embedding_table("t", **options)
    table = client.embedding_table("t", 2)
    with assert_fails("INVALID_ARGUMENT", r"requires float32 of shape \[1,2\]"):
        table.scatter_add([1], [[1, 2, 3]])
    with assert_fails("INVALID_ARGUMENT", "ids must be integers"):
        table.gather([0.5])
    with assert_fails("INVALID_ARGUMENT", "buffer of 8 bytes"):
        table.gather([1], np.empty(3, "float32"))
    with assert_fails("INVALID_ARGUMENT", "out has dtype int32"):
        table.gather([1], np.empty(2, "int32"))
    with assert_fails("INVALID_ARGUMENT", "learning_rate is nan"):
        table.step(shoal.Optimizer.sgd(np.nan), [[1, 2]], ids=[1])
    assert len(table) == 0
