"""A Keras model with a sharded embedding, trained on parameter servers. It is plain TensorFlow.

pip install '.[tensorflow]'    # In Shoal's source directory.
shoal run --role chief=1 --serve worker=2 --serve ps=2 -- python examples/keras_embedding.py
"""

import tensorflow as tf
import tf_keras as keras

WORDS = 1000
BATCH = 256


def make_dataset(_context: tf.distribute.InputContext) -> tf.data.Dataset:
    """Sentences of five random words. The label is whether most of the words are odd."""

    def make_batch(_number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        words = tf.random.uniform((BATCH, 5), maxval=WORDS, dtype=tf.int64)
        return words, tf.reduce_sum(words % 2, axis=1, keepdims=True) > 2

    return tf.data.Dataset.counter().map(make_batch)


def main() -> None:
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.TFConfigClusterResolver(),
        tf.distribute.experimental.partitioners.MinSizePartitioner(16 << 10, max_shards=2),
    )
    with strategy.scope():
        embedding = keras.layers.Embedding(WORDS, 16, input_length=5)
        model = keras.Sequential(
            [embedding, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, "sigmoid")]
        )
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", ["accuracy"])
    print(f"The embedding has {len(embedding.variables)} shards.")

    dataset = keras.utils.experimental.DatasetCreator(make_dataset)
    model.fit(dataset, epochs=3, steps_per_epoch=40, verbose=2)


if __name__ == "__main__":
    main()
