"""A chief that puts each kind of state on ps 0, and checks it after each failover.

It prints "waiting N", and continues when the file "continue-N" exists. ps 0 is killed in between.
"""

import itertools
import time
from pathlib import Path

import tensorflow as tf

PAUSE_NUMBERS = itertools.count()


def wait_for_failover():
    tf.experimental.async_clear_error()
    number = next(PAUSE_NUMBERS)
    print("waiting", number)
    while not Path(f"continue-{number}").exists():
        time.sleep(0.01)


def open_session(resolver):
    """Returns a TF1 session, and ops that increment a resource and a reference variable."""
    with tf.Graph().as_default() as graph, tf.device("/job:ps/task:0"):
        counters = [tf.compat.v1.Variable(0, use_resource=flag) for flag in [True, False]]
        increments = [counter.assign_add(1) for counter in counters]
    target = "grpc://" + resolver.cluster_spec().task_address("worker", 0)
    session = tf.compat.v1.Session(target, graph)
    session.run([counter.initializer for counter in counters])
    return session, increments


def main():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.ParameterServerStrategy(resolver)
    with tf.device("/job:ps/task:0"):
        weights, words = tf.Variable([1.0, 2.0]), tf.Variable(["a", "bc"])
        tensor = weights * 10
        vocabulary = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["x", "y"], tf.constant([5, 6], tf.int64)), -1
        )
        squares = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        keys = tf.range(100_000, dtype=tf.int64)
        for part in tf.split(keys, 4):  # Enough to compact the table's journal.
            squares.insert(part, part * part)
        tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, seed=1, seed2=2).numpy()

    @tf.function
    def increment():
        return weights.assign_add([1.0, 1.0])

    assert increment().numpy().tolist() == [2, 3]
    session, session_increments = open_session(resolver)
    assert session.run(session_increments) == [1, 1]
    for count in [1, 2]:
        wait_for_failover()
        assert session.run(session_increments) == [1 + count, 1 + count]
        assert increment().numpy().tolist() == [2 + count, 3 + count]
        with tf.device("/job:ps/task:0"):
            assert words.numpy().tolist() == [b"a", b"bc"]
            assert (tensor + 1).numpy().tolist() == [11, 21]
            assert vocabulary.lookup(tf.constant(["y", "z"])).numpy().tolist() == [6, -1]
            assert squares.lookup(keys[-1]).numpy() == 99_999**2
            assert squares.size().numpy() == 100_001 - count
            squares.remove(keys[count : count + 1])
    session.close()

    try:
        with tf.device("/job:ps/task:0"):
            tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, seed=1, seed2=2).numpy()
    except tf.errors.DataLossError as error:
        print("seeded op:", error.message)

    wait_for_failover()
    try:
        weights.numpy()
    except tf.errors.DataLossError:
        print("both copies are lost")


if __name__ == "__main__":
    main()
