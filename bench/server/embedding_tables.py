"""Compares Shoal's embedding table with its dense variable, and with TensorFlow's hash tables.

Each has one server. A gather returns the rows to the client. Steps are queued, and the time
includes waiting for the last.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import shoal
from compare import ID_COUNT, ROW_COUNT, print_heading, print_row, run_server
from numpy.typing import NDArray

LEARNING_RATE, INITIAL_ACCUMULATOR, EPSILON = 0.01, 0.1, 1e-7
FILL_BATCH_LENGTH, BATCH_COUNT, ROUND_COUNT = 250_000, 200, 7

type Ids = NDArray[np.int64]
type Action = Callable[[Any], object]


def get_keys(indices: Ids) -> Ids:
    """Scatters `indices` over 63 bits, without collisions."""
    return (indices * 0x1E3779B97F4A7C15) & (2**63 - 1)


def time_round(action: Action, wait: Callable[[], object], batches: list[Any]) -> float:
    start = time.perf_counter()
    for batch in batches:
        action(batch)
    wait()
    return (time.perf_counter() - start) / len(batches)


def measure_shoal(indices: list[Ids], gradient: Any, row_count: int) -> dict[str, list[float]]:
    """Returns the seconds of a gather and of a step, and the memory, for both kinds of table."""
    adagrad = shoal.Optimizer.adagrad(LEARNING_RATE)
    out = np.empty_like(gradient)
    with (
        run_server("shoal") as server,
        run_server("shoal") as dense_server,
        shoal.Client(server.address) as client,
        shoal.Client(dense_server.address) as dense_client,
    ):
        table = client.embedding_table("table", gradient.shape[1])
        table.step(adagrad, gradient, ids=get_keys(indices[0]))
        fill_seconds = []
        for start in range(0, row_count, ID_COUNT):
            keys = get_keys(np.arange(start, min(start + ID_COUNT, row_count)))
            fill_seconds.append(time_round(table.gather, lambda: None, [keys]))
        assert len(table) == row_count
        print(
            f"Inserting {ID_COUNT} keys while the table grows: "
            f"median {statistics.median(fill_seconds) * 1e3:.1f} ms, "
            f"at most {max(fill_seconds) * 1e3:.1f} ms"
        )
        variable = dense_client.variable("variable", shape=(row_count, gradient.shape[1]))
        variable.step(adagrad, gradient, ids=indices[0])

        def time_both(target: Any, wait: Callable[[], object], batches: list[Ids]) -> list[float]:
            return [
                time_round(lambda ids: target.gather(ids, out), wait, batches),
                time_round(lambda ids: target.step(adagrad, gradient, ids=ids), wait, batches),
            ]

        key_batches = [get_keys(batch) for batch in indices]
        rounds = [
            time_both(table, client.flush, key_batches)
            + time_both(variable, dense_client.flush, indices)
            for _ in range(ROUND_COUNT)
        ]
        medians = np.median(rounds, axis=0).tolist()
        return {
            "Shoal's embedding table": [*medians[:2], server.get_peak_resident_bytes()],
            "Shoal's dense variable": [*medians[2:], dense_server.get_peak_resident_bytes()],
        }


def measure_tensorflow(kind: str, indices: list[Ids], gradient: Any, row_count: int) -> list[float]:
    """Every step is one function on the server, with the accumulators in a second table."""
    import tensorflow as tf

    def create_table(fill_value: float) -> Any:
        default = tf.fill([gradient.shape[1]], fill_value)
        if kind == "MutableHashTable":
            return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, default)
        bucket_count = 2 ** int(row_count / 0.8).bit_length()
        return tf.lookup.experimental.DenseHashTable(
            tf.int64, tf.float32, default, -1, -2, bucket_count
        )

    with run_server("stock") as server:
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec(server.cluster),
            job_name="client",
            make_master_device_default=False,
        )
        with tf.device("/job:client/task:0"):
            batches = [tf.constant(get_keys(batch)) for batch in indices]
            gradient = tf.constant(gradient)
        with tf.device("/job:ps/task:0"):
            values, accumulators = create_table(0.0), create_table(INITIAL_ACCUMULATOR)

            @tf.function
            def fill(keys: Any) -> None:
                for table in values, accumulators:
                    table.insert(keys, table.lookup(keys))

            @tf.function
            def step(keys: Any, gradient: Any) -> None:
                keys, positions = tf.unique(keys)
                summed = tf.math.unsorted_segment_sum(gradient, positions, tf.size(keys))
                accumulated = accumulators.lookup(keys) + tf.square(summed)
                accumulators.insert(keys, accumulated)
                change = LEARNING_RATE * summed / (tf.sqrt(accumulated) + EPSILON)
                values.insert(keys, values.lookup(keys) - change)

            def wait() -> int:
                return int(values.size())

            for start in range(0, row_count, FILL_BATCH_LENGTH):
                fill(get_keys(np.arange(start, min(start + FILL_BATCH_LENGTH, row_count))))
            assert wait() == row_count

            gather = tf.function(values.lookup)
            actions: list[Action] = [
                lambda keys: values.lookup(keys).numpy(),
                lambda keys: gather(keys).numpy(),
                lambda keys: step(keys, gradient),
            ]
            eager, compiled, step_seconds = (
                min(time_round(action, wait, batches) for _ in range(2)) for action in actions
            )
            return [min(eager, compiled), step_seconds, server.get_peak_resident_bytes()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROW_COUNT)
    parser.add_argument("--dimension", type=int, default=32)
    parser.add_argument("--shoal-only", action="store_true")
    options = parser.parse_args()

    generator = np.random.default_rng(0)
    indices = list(generator.integers(0, options.rows, (BATCH_COUNT, ID_COUNT)))
    gradient = generator.normal(size=(ID_COUNT, options.dimension)).astype("float32")
    results = measure_shoal(indices, gradient, options.rows)
    for kind in [] if options.shoal_only else ["MutableHashTable", "DenseHashTable"]:
        # A process can connect to only one cluster.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(measure_tensorflow, kind, indices, gradient, options.rows)
            results[f"TensorFlow's {kind}"] = result.result()

    print_heading(
        f"{ID_COUNT:,} random keys of {options.rows:,}, with {options.dimension} floats each",
        *["", "Gather, µs", "Ratio", "Adagrad step, µs", "Ratio", "Peak memory / rows' memory"],
    )
    rows_bytes = 2 * options.rows * gradient[0].nbytes  # With the accumulators.
    table_gather, table_step, _ = next(iter(results.values()))
    for name, (gather, step, memory_bytes) in results.items():
        print_row(
            name,
            *[f"{gather * 1e6:,.0f}", f"{gather / table_gather:.2f}"],
            *[f"{step * 1e6:,.0f}", f"{step / table_step:.2f}", f"{memory_bytes / rows_bytes:.2f}"],
        )


if __name__ == "__main__":
    main()
