"""Times benchmark cases with TensorFlow as the client: tensorflow_client.py CLUSTER PID CASES.

CLUSTER and CASES are JSON, and a case is bench_client's arguments. For each it prints a line of
JSON: the seconds per op, and the CPU seconds per op of the server, whose process is PID.
"""

import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from task_servers import get_cpu_seconds
from tensorflow.python.eager import context

SERVER = "/job:ps/task:0"
ROUND_COUNT = 3
ROUND_SECONDS = 0.1
ID_SET_COUNT = 64


@functools.lru_cache(maxsize=1)
def get_variable(*shape: int) -> tf.Variable:
    with tf.device(SERVER):
        return tf.Variable(tf.zeros(shape))


def make_alias(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a new tensor that shares the memory of `tensor`, so that it is sent again."""
    return tf.raw_ops.Identity(input=tensor)


def make_op(op: str, size: int, width: int = 1, id_count: int = 0) -> Callable[[], object]:
    if not id_count:
        dense, delta = get_variable(size // 4), tf.ones(size // 4)
        if op == "read":
            return lambda: dense.read_value().numpy()
        return lambda: dense.assign_add(make_alias(delta), read_value=False)

    table, rows = get_variable(size, width), tf.ones((id_count, width))
    id_sets = np.random.default_rng(0).integers(size, size=(ID_SET_COUNT, id_count))
    ids = itertools.cycle([tf.constant(id_set) for id_set in id_sets])
    if op == "gather":
        return lambda: table.sparse_read(make_alias(next(ids))).numpy()
    return lambda: tf.raw_ops.ResourceScatterAdd(
        resource=table.handle, indices=make_alias(next(ids)), updates=make_alias(rows)
    )


def measure_case(server_pid: int, op: str, *sizes: int) -> tuple[float, float]:
    """Returns the median wall and CPU seconds per op. Calibrating `count` is the warm-up."""
    run_once = make_op(op, *sizes)

    def time_ops(count: int) -> tuple[float, float]:
        start, start_cpu = time.perf_counter(), get_cpu_seconds(server_pid)
        for remaining_count in reversed(range(count)):
            run_once()
            if op in ("add", "scatter") or (op == "queue" and remaining_count == 0):
                context.async_wait()
        return (time.perf_counter() - start) / count, (
            get_cpu_seconds(server_pid) - start_cpu
        ) / count

    count = 2
    time_ops(1)
    while time_ops(count)[0] * count < ROUND_SECONDS / 2:
        count *= 2
    seconds, cpu = zip(*(time_ops(count) for _ in range(ROUND_COUNT)), strict=True)
    return statistics.median(seconds), statistics.median(cpu)


def main() -> None:
    cluster, server_pid, cases = map(json.loads, sys.argv[1:])
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), job_name="client")
    for case in cases:
        print(json.dumps(measure_case(server_pid, *case)), flush=True)


if __name__ == "__main__":
    main()
