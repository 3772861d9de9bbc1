"""Trains under ParameterServerStrategy on the cluster in argv[1].

Each line of stdin has a model name and a step count. A newline is printed when the steps have run.
"""

import functools
import json
import sys
from collections.abc import Callable

import tensorflow as tf
import tf_keras as keras

Batch = Callable[[], tf.Tensor]
ROWS = 1_000_000


def make_dense_model(*widths: int) -> tuple[keras.Model, Batch]:
    layers = [keras.layers.Dense(width, "relu") for width in widths[1:]]
    model = keras.Sequential([keras.Input(widths[:1]), *layers, keras.layers.Dense(1)])
    return model, lambda: tf.random.normal((32, widths[0]))


def make_embedding_model() -> tuple[keras.Model, Batch]:
    table = keras.layers.Embedding(ROWS, 64, input_length=16)
    model = keras.Sequential([table, keras.layers.Flatten(), keras.layers.Dense(1)])
    return model, lambda: tf.random.uniform((256, 16), maxval=ROWS, dtype=tf.int64)


MODELS = {
    "small-dense": (functools.partial(make_dense_model, 32, 64, 64), keras.optimizers.Adam),
    "small-dense-legacy": (
        functools.partial(make_dense_model, 32, 64, 64),
        keras.optimizers.legacy.Adam,
    ),
    "large-dense": (functools.partial(make_dense_model, 784, 1024, 1024), keras.optimizers.Adam),
    "embedding": (make_embedding_model, keras.optimizers.Adagrad),
    "embedding-adam": (make_embedding_model, keras.optimizers.Adam),
    "embedding-legacy": (make_embedding_model, keras.optimizers.legacy.Adagrad),
}


def connect_to_cluster(
    cluster_json: str,
) -> tuple[tf.distribute.ParameterServerStrategy, tf.distribute.coordinator.ClusterCoordinator]:
    cluster = tf.train.ClusterSpec(json.loads(cluster_json))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    return strategy, tf.distribute.coordinator.ClusterCoordinator(strategy)


def main() -> None:
    strategy, coordinator = connect_to_cluster(sys.argv[1])

    @functools.cache
    def get_step_function(name: str) -> Callable[[], tf.Tensor]:
        make_model, make_optimizer = MODELS[name]
        with strategy.scope():
            (model, make_batch), optimizer = make_model(), make_optimizer(0.001)

        def step() -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(make_batch()) - tf.random.normal(())))
            optimizer.minimize(loss, model.trainable_variables, tape=tape)
            return loss

        return tf.function(lambda: strategy.run(step))

    for line in sys.stdin:
        name, count = line.split()
        for _ in range(int(count)):
            coordinator.schedule(get_step_function(name))
        coordinator.join()
        print(flush=True)


if __name__ == "__main__":
    main()
