"""Kills and freezes servers at random while clients update them, and checks every total."""

import concurrent.futures
import os
import signal
import threading

import numpy as np
import shoal
from polling import wait_until

CLIENT_COUNT = 3
ROW_COUNT = 1 << 18  # 32 MiB, so that a copy has many pieces, and failures interrupt some.
ROW_LENGTH = 32
KEY_COUNT = 5000


def open_state(client):
    return (
        client.variable("counts", np.zeros(CLIENT_COUNT, np.int64)),
        client.variable("rows", shape=(ROW_COUNT, ROW_LENGTH), dtype="float32"),
        client.embedding_table("table", dimension=4),
    )


def run_updates(job, index, seed, stop, progress):
    """Returns how often it has incremented each row, and each key of the table."""
    rng = np.random.default_rng([seed, index])
    row_totals, key_totals = np.zeros(ROW_COUNT), np.zeros(KEY_COUNT)
    with job.open_client() as client:
        counts, rows, table = open_state(client)
        while not stop.is_set():
            for _ in range(update_count := int(rng.integers(1, 8))):
                ids, keys = rng.integers(ROW_COUNT, size=64), rng.integers(KEY_COUNT, size=16)
                rows.step(shoal.Optimizer.sgd(1), np.full((64, ROW_LENGTH), -1, np.float32), ids)
                table.scatter_add(keys, np.ones((16, 4), np.float32))
                counts.scatter_add([index], np.ones(1, np.int64))
                np.add.at(row_totals, ids, 1)
                np.add.at(key_totals, keys, 1)
            assert counts.read()[index] == progress[index] + update_count
            progress[index] += update_count
    return row_totals, key_totals


def run_saves(job, directory, stop):
    with job.open_client() as client:
        while not stop.is_set():
            client.save(directory)


def inject_failure(job, rng):
    """Fails a server that holds no shard's only complete copy. It may be receiving a copy."""

    def list_candidates():
        last_holders = {copies[0] for copies in job.list_copies() if len(copies) == 1}
        return sorted(set(range(len(job.addresses))) - last_holders)

    if rng.random() < 0.5:
        job.wait_until_replicated()
    index = rng.choice(wait_until(list_candidates, "a server that may fail"))
    kind = rng.choices(["kill", "pause", "freeze"], [16, 3, 1])[0]
    pid = job.send_signal(index, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
    if kind == "pause":
        job.get_status()
        os.kill(pid, signal.SIGCONT)
    else:
        job.wait_for_exits(pid)
    return kind


def check_random_failures(job, rng, failure_count, directory):
    """Returns the kinds of the failures."""
    stop, progress, kinds = threading.Event(), [0] * CLIENT_COUNT, []
    seed = rng.getrandbits(32)
    with job.open_client() as client, concurrent.futures.ThreadPoolExecutor() as pool:
        counts, rows, table = open_state(client)
        updaters = [
            pool.submit(run_updates, job, index, seed, stop, progress)
            for index in range(CLIENT_COUNT)
        ]
        saver = pool.submit(run_saves, job, directory, stop)
        try:
            while len(kinds) < failure_count and not any(f.done() for f in [*updaters, saver]):
                kinds.append(inject_failure(job, rng))
        finally:
            stop.set()
        saver.result()
        row_totals, key_totals = map(sum, zip(*(f.result() for f in updaters), strict=True))

        # Each shard's backup must have the totals too.
        for index in [None, *range(len(job.addresses))]:
            job.wait_until_replicated()
            if index is not None:
                job.kill(index)
            assert counts.read().tolist() == progress
            assert (rows.read() == row_totals[:, None]).all()
            assert (table.gather(np.arange(KEY_COUNT)) == key_totals[:, None]).all()

        # The last save holds each update whole or not at all, so its rows are uniform.
        client.restore(directory)
        saved_rows = rows.read()
        assert (saved_rows == saved_rows[:, :1]).all()
        assert (saved_rows[:, 0] <= row_totals).all()
    assert "lost its variables" not in job.process.err
    return kinds
