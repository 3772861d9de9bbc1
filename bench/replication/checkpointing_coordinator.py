"""Trains the models of bench/training on the cluster in argv[1], with checkpoints in argv[2].

Each line of stdin has a model name and a step count, or "save" in place of the count. A newline is
printed when that is done. A model starts from its checkpoint if it has one.
"""

import functools
import sys
from collections.abc import Callable

import tensorflow as tf
from coordinator import MODELS, connect_to_cluster


def main() -> None:
    strategy, coordinator = connect_to_cluster(sys.argv[1])

    @functools.cache
    def build_model(name: str) -> tuple[Callable[[], tf.Tensor], tf.train.CheckpointManager]:
        make_model, make_optimizer = MODELS[name]
        with strategy.scope():
            (model, make_batch), optimizer = make_model(), make_optimizer(0.001)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        manager = tf.train.CheckpointManager(checkpoint, f"{sys.argv[2]}/{name}", max_to_keep=1)
        manager.restore_or_initialize()

        def step() -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(make_batch()) - tf.random.normal(())))
            optimizer.minimize(loss, model.trainable_variables, tape=tape)
            return loss

        return tf.function(lambda: strategy.run(step)), manager

    for line in sys.stdin:
        name, count = line.split()
        step_function, manager = build_model(name)
        if count == "save":
            manager.save()
        else:
            for _ in range(int(count)):
                coordinator.schedule(step_function)
            coordinator.join()
        print(flush=True)


if __name__ == "__main__":
    main()
