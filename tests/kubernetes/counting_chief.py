"""Counts steps on the job's parameter servers: counting_chief.py END_FILE

Prints "count N" after each batch of steps, and ends once END_FILE exists.
"""

import sys
from pathlib import Path

import tensorflow as tf

BATCH_STEPS = 10


def main():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        counters = [tf.Variable(0) for _ in resolver.cluster_spec().job_tasks("ps")]

    @tf.function
    def run_step():
        for counter in counters:
            counter.assign_add(1)

    while not Path(sys.argv[1]).exists():
        for _ in range(BATCH_STEPS):
            coordinator.schedule(run_step)
        coordinator.join()
        print("count", min(int(counter.numpy()) for counter in counters))


if __name__ == "__main__":
    main()
