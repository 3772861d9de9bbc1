"""Shoal's client, while replicated servers are killed and frozen."""

import os
import random
import signal

import numpy as np
import pytest
import shoal
from polling import wait_until
from replication.random_failures import check_random_failures

MIB = 1 << 20


def create_counters(client):
    """Returns a variable that is large enough to have rows on every shard."""
    return client.variable("counters", np.zeros((3 * MIB // 8, 2), np.int64))


def increment(client, counters):
    counters.add(np.ones(counters.shape, np.int64))
    client.flush()


def test_totals_are_exact_after_random_failures(start_job, tmp_path):
    job = start_job(3, "--restarts=100", "--heartbeat-timeout=5s")
    check_random_failures(job, random.Random(4), 8, tmp_path / "saved")


def test_recovered_failures_do_not_use_up_restarts(start_job):
    job = start_job(2)
    with job.open_client() as client:
        counters = create_counters(client)
        for _ in range(5):
            job.wait_until_replicated()
            job.kill(0)
            increment(client, counters)
        assert (counters.read() == 5).all()
    job.wait_until_replicated()
    assert job.list_copies() == [[0, 1], [1, 0]]


def test_a_frozen_server_is_replaced(start_job):
    job = start_job(2, "--heartbeat-timeout=2s")
    with job.open_client() as client:
        counters = create_counters(client)
        pid = job.send_signal(0, signal.SIGSTOP)
        increment(client, counters)
        job.wait_for_exits(pid)
        assert (counters.read() == 1).all()
    assert "ps 0 sent no heartbeat" in job.process.err


def test_a_server_that_never_returns_is_replaced_by_the_others(start_job):
    job = start_job(3, "--restarts=0")
    with job.open_client() as client:
        counters = create_counters(client)
        for lost_count, index in enumerate([0, 1], 1):
            wait_until(lambda: all(len(copies) == 2 for copies in job.list_copies()), "new copies")
            job.kill(index)
            increment(client, counters)
            assert (counters.read() == lost_count).all()
    with job.open_client() as client:
        assert (create_counters(client).read() == 2).all()
    assert "the shard of ps 0 has 1 copy, and is served by ps 2" in job.user("status").out


def test_three_replicas_survive_two_simultaneous_kills(start_job):
    job = start_job(3, "--replicas=3")
    with job.open_client() as client:
        counters = create_counters(client)
        for count, pair in enumerate([(0, 1), (1, 2), (0, 2)], 1):
            job.wait_until_replicated()
            counters.add(np.ones(counters.shape, np.int64))
            job.kill(*pair)
            assert (counters.read() == count).all()


@pytest.mark.parametrize("replica_count, killed", [(2, (0, 1)), (1, (0,))])
def test_losing_every_copy_gives_data_loss_until_a_reset(start_job, replica_count, killed):
    job = start_job(2, f"--replicas={replica_count}")
    with job.open_client() as client, job.open_client() as other:
        counters, other_counters = create_counters(client), create_counters(other)
        increment(client, counters)
        job.kill(*killed)
        job.process.wait_for_output("serving /job:ps", 2 + len(killed))
        for variable in [counters, counters, other_counters]:
            with pytest.raises(shoal.Error) as failure:
                variable.read()
            assert failure.value.code == shoal.Code.DATA_LOSS
        client.reset()
        assert not create_counters(client).gather([0]).any()
    assert "ps 0 has lost its variables" in job.process.err


def test_optimizer_state_survives(start_job):
    def train(client, name, between_steps):
        weights = client.variable(name, np.ones((100, 8), np.float32))
        for step in range(4):
            gradient = np.full((3, 8), step + 1, np.float32)
            weights.step(shoal.Optimizer.adam(0.1), gradient, ids=[step, 50, 99])
            between_steps(step)
        return weights.read()

    def kill_server(step):
        job.wait_until_replicated()
        job.kill(step % 2)

    job = start_job(2)
    with job.open_client() as client:
        expected = train(client, "undisturbed", lambda _: None)
        np.testing.assert_array_equal(train(client, "disturbed", kill_server), expected)


def test_servers_continue_while_the_driver_is_stopped(start_job):
    job = start_job(2)
    job.wait_until_replicated()
    with job.open_client() as client:
        counters = create_counters(client)
        os.kill(job.process.popen.pid, signal.SIGSTOP)
        increment(client, counters)
        assert (counters.read() == 1).all()
        os.kill(job.process.popen.pid, signal.SIGCONT)


def test_a_new_driver_continues_replication(start_job, user):
    job = start_job(2, "--listen=127.0.0.1:0", "--here=3")
    with job.open_client() as client:
        counters = create_counters(client)
        job.kill(0)
        job.wait_until_replicated()
        job_id, pid = job.get_status()["id"], job.get_pid(1)
        job.process.popen.kill()
        job.process.popen.wait()
        increment(client, counters)

        os.kill(pid, signal.SIGKILL)
        job.process = user.start("resume", job_id)
        increment(client, counters)
        job.wait_for_exits(pid)
        job.wait_until_replicated()
        job.kill(0)
        assert (counters.read() == 2).all()


def test_a_variable_is_refused_unless_its_backups_fit_too(start_job):
    job = start_job(2, "--memory=ps=256M")
    with job.open_client() as client:
        client.variable("first", shape=(80 * MIB,), dtype="uint8")
        with pytest.raises(shoal.Error, match="--replicas 1") as failure:
            client.variable("second", shape=(200 * MIB,), dtype="uint8")
        assert failure.value.code == shoal.Code.RESOURCE_EXHAUSTED
        assert client.variable("second", shape=(80 * MIB,), dtype="uint8").created
    assert "has lost its copy" not in job.process.err


def test_the_memory_error_mentions_replication(start_job):
    job = start_job(2, "--memory=ps=128M")
    with job.open_client() as client:
        with pytest.raises(shoal.Error, match=r"doubles .* memory, and --replicas 1") as failure:
            client.variable("large", shape=(256 * MIB,), dtype="float32")
        assert failure.value.code == shoal.Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    "options, message",
    [
        ("--serve ps=2 --replicas 0", "expected 1 to 4, not 0"),
        ("--serve ps=2 --replicas 3", "needs at least 3 ps tasks"),
        ("--role ps=2 --replicas 2", "started with --serve"),
        ("--serve ps=2 --replicas 2 --engine tensorflow", "needs the native engine"),
    ],
)
def test_invalid_replica_counts_are_refused(user, options, message):
    assert message in user("run", *options.split(), "--", "true", status=2).err
