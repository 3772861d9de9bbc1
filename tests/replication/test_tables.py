"""Embedding tables, optimizer state and restored checkpoints survive the loss of a server."""

import concurrent.futures
import threading

import pytest
from python.clusters import open_client, repeat_until_set
from python.test_cluster_checkpoints import Model
from python_jobs import assert_fails


def train_without_failures(seeds):
    with open_client(1) as client:
        model = Model(client)
        for seed in seeds:
            model.train(seed)
        return model.read()


@pytest.fixture
def job(start_job, tmp_path):
    return start_job(2, "--allow-dir", tmp_path)


def test_training_through_kills_equals_an_undisturbed_run(job):
    with job.open_client() as client:
        model = Model(client)
        for seed in range(4):
            job.wait_until_replicated()
            model.train(seed)
            job.kill(seed % 2)
        assert model.read() == train_without_failures(range(4))


def test_restores_through_kills_reach_the_backups(job, tmp_path):
    stop = threading.Event()
    with job.open_client() as client, concurrent.futures.ThreadPoolExecutor(1) as pool:
        model = Model(client)
        model.train(0)
        client.save(tmp_path / "saved")
        model.train(5)
        client.restore(tmp_path / "saved")
        restores = pool.submit(repeat_until_set, stop, lambda _: client.restore(tmp_path / "saved"))
        try:
            for index in 0, 1, 0:
                job.wait_until_replicated()
                job.kill(index)
        finally:
            stop.set()
        restores.result()
        job.wait_until_replicated()
        job.kill(1)
        model.train(1)
        assert model.read() == train_without_failures([0, 1])


def test_a_restore_ends_the_loss_of_all_copies(job, tmp_path):
    with job.open_client() as client:
        model = Model(client)
        model.train(0)
        client.save(tmp_path / "saved")
        job.kill(0, 1)
        with assert_fails("DATA_LOSS", "lost"):
            model.read()
        with assert_fails("NOT_FOUND", "no checkpoint"):
            client.restore(tmp_path / "missing")
        client.restore(tmp_path / "saved")
        job.wait_until_replicated()
        job.kill(0)
        model.train(1)
        assert model.read() == train_without_failures([0, 1])


def test_a_new_client_trains_after_the_restore_of_a_checkpoint_without_optimizer_state(
    start_job, tmp_path
):
    job = start_job(3, "--replicas=1", "--allow-dir", tmp_path)
    with job.open_client() as client:
        model = Model(client)
        client.save(tmp_path / "saved")
        model.train(5)
        job.kill(0)
        client.restore(tmp_path / "saved")
    # The surviving servers still have optimizer state. A wait for its creator would not end.
    with job.open_client(connect_timeout=86400) as client:
        model = Model(client)
        model.train(0)
        assert model.read() == train_without_failures([0])


@pytest.mark.parametrize(("replica_count", "killed"), [(1, [0]), (2, [0, 1])])
def test_a_client_that_connects_after_a_loss_cannot_overwrite_the_checkpoint(
    start_job, tmp_path, replica_count, killed
):
    job = start_job(2, f"--replicas={replica_count}", "--allow-dir", tmp_path)
    with job.open_client() as client:
        Model(client).train(0)
        client.save(tmp_path / "saved")
    job.kill(*killed)
    with job.open_client() as client:
        with assert_fails("DATA_LOSS", "lost"):
            client.embedding_table("t0", 4)
        with assert_fails("DATA_LOSS", "lost"):
            client.save(tmp_path / "saved")
        client.restore(tmp_path / "saved")
    with job.open_client() as client:
        assert Model(client).read() == train_without_failures([0])
