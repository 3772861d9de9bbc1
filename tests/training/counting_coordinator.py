"""A coordinator that counts steps on the cluster in argv[1], with checkpoints in argv[2].

Reads one command per line from stdin, and replies with its result or error class as JSON.
"""

import json
import sys

import tensorflow as tf


def main():
    cluster = tf.train.ClusterSpec(json.loads(sys.argv[1]))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        dense, table = tf.Variable(tf.zeros(50_000)), tf.Variable(tf.zeros((10, 4)))
    checkpoint = tf.train.Checkpoint(dense=dense, table=table)
    manager = tf.train.CheckpointManager(checkpoint, sys.argv[2], max_to_keep=1)
    manager.restore_or_initialize()

    @tf.function
    def step():
        one = tf.exp(0 * tf.random.uniform(()))  # Random, so that the worker computes and sends it.
        dense.assign_add(tf.fill(dense.shape, one))
        table.scatter_add(tf.IndexedSlices(tf.fill((2, 4), one / 2), [3, 3]))

    def schedule(count):
        for _ in range(int(count)):
            coordinator.schedule(step)

    def join():
        coordinator.join()
        return sorted({*dense.numpy().tolist(), *table.numpy()[3].tolist()})

    commands = {"schedule": schedule, "join": join, "save": manager.save}
    for line in sys.stdin:
        name, *arguments = line.split()
        try:
            reply = commands[name](*arguments)
        except tf.errors.OpError as error:
            reply = type(error).__name__
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
