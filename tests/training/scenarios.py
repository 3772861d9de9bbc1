"""Trains models on the cluster in argv[1], and saves the results in the directory argv[2].

With a third argument, TensorFlow's own servers are started in this process to serve that cluster.
"""

import functools
import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from scenario_names import OPTIMIZERS

ROWS = 64
STEPS = 4
random = np.random.default_rng(1)
IDS = random.integers(0, ROWS, (STEPS * 8, 3))
FEATURES = random.normal(size=(STEPS * 8, 5)).astype(np.float32)
LABELS = random.normal(size=(STEPS * 8, 1)).astype(np.float32)


def make_dataset(_=None):
    return tf.data.Dataset.from_tensor_slices(((IDS, FEATURES), LABELS)).batch(8).repeat()


def make_model(library, has_batch_norm=True):
    library.utils.set_random_seed(7)
    layers = library.layers
    ids, features = library.Input((3,), dtype="int64"), library.Input((5,))
    hidden = layers.Concatenate()([layers.Flatten()(layers.Embedding(ROWS, 8)(ids)), features])
    if has_batch_norm:
        hidden = layers.Dense(6, activation="relu", kernel_initializer="he_normal")(hidden)
        hidden = layers.BatchNormalization()(hidden)
    return library.Model([ids, features], layers.Dense(1)(hidden))


def get_values(variables):
    return [tf.convert_to_tensor(variable).numpy() for variable in variables]


class Scenarios:
    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory
        self.shards = 2
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(cluster), rpc_layer="grpc"
        )
        self.strategy = tf.distribute.ParameterServerStrategy(resolver, self.partition)
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)

    def partition(self, shape, dtype):
        return [self.shards if shape[0] == ROWS else 1] + [1] * (len(shape) - 1)

    def train(self, model, optimizer):
        def step(inputs, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(inputs, training=True) - labels))
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        @tf.function
        def run(number):
            ids, features, labels = (
                tf.gather(array, 8 * number + tf.range(8)) for array in (IDS, FEATURES, LABELS)
            )
            return self.strategy.run(step, ((ids, features), labels))

        losses = [self.coordinator.schedule(run, (tf.constant(i),)) for i in range(STEPS)]
        return [*self.coordinator.fetch(losses), *get_values(model.variables)]

    def train_with_named(self, name):
        path, settings = OPTIMIZERS[name]
        kind = functools.reduce(getattr, path.split("."), tf_keras.optimizers)
        return self.train_with(kind, 0.05, **settings)

    def train_with(self, kind, rate, **settings):
        with self.strategy.scope():
            model, optimizer = make_model(tf_keras, has_batch_norm=False), kind(rate, **settings)
        assert len({variable.device for variable in model.layers[1].variables}) == 2
        return self.train(model, optimizer)

    def adadelta_on_a_schedule(self):
        """The graph optimizer fuses the schedule's unary ops."""
        rate = tf_keras.optimizers.schedules.ExponentialDecay(1.0, 2, 0.5, staircase=True)
        return self.train_with(tf_keras.optimizers.Adadelta, rate)

    def clipped_adamw(self):
        rate = tf_keras.optimizers.schedules.CosineDecayRestarts(0.05, 3)
        return self.train_with(tf_keras.optimizers.AdamW, rate, global_clipnorm=0.5, use_ema=True)

    def sparse_lookups(self):
        with self.strategy.scope():
            table = tf.Variable(tf.random.stateless_normal((ROWS, 4), (1, 2)))
            noise = tf.random.Generator.from_seed(3)
            optimizer = tf_keras.optimizers.legacy.Adagrad(0.1)

        def step():
            ids = tf.RaggedTensor.from_row_lengths(IDS[:3].ravel(), [4, 0, 5]).to_sparse()
            with tf.GradientTape() as tape:
                rows = tf.nn.safe_embedding_lookup_sparse(table, ids, max_norm=1.0)
                loss = tf.reduce_sum(rows * noise.normal((3, 4)))
            optimizer.minimize(loss, table.variables, tape=tape)
            return loss

        run = tf.function(lambda: self.strategy.run(step))
        return [self.coordinator.schedule(run).fetch() for _ in range(2)] + get_values([table])

    def fit(self):
        with self.strategy.scope():
            self.model = make_model(tf_keras)
            self.model.compile("adam", "mse", metrics=["mae"], steps_per_execution=2)
        data = tf_keras.utils.experimental.DatasetCreator(make_dataset)
        history = self.model.fit(data, epochs=2, steps_per_epoch=STEPS, verbose=0).history
        return [history["loss"], history["mae"], *get_values(self.model.variables)]

    def checkpoint(self):
        path = tf.train.Checkpoint(self.model).save(self.directory / "checkpoint")
        self.shards = 3
        with self.strategy.scope():
            restored = make_model(tf_keras)
        tf.train.Checkpoint(restored).restore(path).expect_partial()
        reader = tf.train.load_checkpoint(path)
        names = sorted(name for name in reader.get_variable_to_shape_map() if "VARIABLE" in name)
        return [*get_values(restored.variables), *map(reader.get_tensor, names)]

    def saved_model(self):
        self.model.save(str(self.directory / "saved"), include_optimizer=False)
        loaded = tf.saved_model.load(self.directory / "saved")
        return [loaded([IDS, FEATURES]).numpy()]

    def keras_3(self):
        self.shards = 1  # Keras 3 has no sharded variables.
        with self.strategy.scope():
            model = make_model(keras)
            optimizer = keras.optimizers.Adam(0.05)
            optimizer.build(model.trainable_variables)
        return self.train(model, optimizer)

    def session(self, use_resource):
        v1 = tf.compat.v1
        setter = v1.train.replica_device_setter(cluster=self.cluster)
        with tf.Graph().as_default(), v1.device(setter):
            v1.set_random_seed(3)
            with v1.variable_scope(f"session_{use_resource}", use_resource=use_resource):
                table = v1.get_variable("table", [ROWS, 5])
                normal = v1.truncated_normal_initializer()
                weights = v1.get_variable("weights", [5, 1], initializer=normal)
                features = v1.placeholder(tf.float32, FEATURES.shape)
                hidden = v1.nn.embedding_lookup(table, IDS[:, 0]) + features
                loss = tf.reduce_mean(tf.square(hidden @ weights - LABELS))
                # Without GATE_GRAPH, a reference variable's update races with its other readers.
                adam = v1.train.AdamOptimizer(0.05)
                train = adam.minimize(loss, gate_gradients=adam.GATE_GRAPH)
            saver = v1.train.Saver(sharded=True)
            with v1.Session(f"grpc://{self.cluster['worker'][0]}") as session:
                missing = session.run(v1.report_uninitialized_variables())
                session.run(v1.global_variables_initializer())
                losses = [session.run([loss, train], {features: FEATURES})[0] for _ in range(STEPS)]
                path = saver.save(session, str(self.directory / f"session_{use_resource}"))
                session.run(train, {features: FEATURES})
                saver.restore(session, path)
                return [len(missing), losses, *session.run([table, weights])]

    def monitored_session(self):
        v1 = tf.compat.v1
        setter = v1.train.replica_device_setter(cluster=self.cluster)
        with tf.Graph().as_default(), v1.device(setter):
            v1.set_random_seed(3)
            step = v1.train.get_or_create_global_step()
            table = v1.get_variable("parts", [ROWS, 1], partitioner=v1.fixed_size_partitioner(3))
            logits = v1.nn.embedding_lookup(table, IDS[:, 0], "div", max_norm=0.1)
            area, count = v1.metrics.auc(LABELS > 0, tf.sigmoid(logits))
            loss = tf.reduce_mean(tf.square(logits - LABELS))
            rate = v1.train.exponential_decay(0.1, step, 2, 0.5)
            with tf.control_dependencies([count, loss]):
                train = v1.train.MomentumOptimizer(rate, 0.9).minimize(loss, step)
            results = []
            for _ in range(2):  # The second session resumes from the checkpoint.
                with v1.train.MonitoredTrainingSession(
                    f"grpc://{self.cluster['worker'][0]}",
                    checkpoint_dir=str(self.directory / "monitored"),
                    save_summaries_steps=None,
                    log_step_count_steps=None,
                ) as session:
                    results += [session.run([loss, train])[0], *session.run([area, step])]
            return results

    def layer_on_a_ps(self):
        """With oneDNN, these ops reach the ps under other names."""
        with tf.device("/job:ps/task:0"):
            weights, bias = tf.Variable(FEATURES), tf.Variable(FEATURES[0])

        @tf.function
        def run():
            with tf.device(weights.device):
                square = tf.nn.bias_add(tf.matmul(weights, weights, transpose_a=True), bias)
                return tf.nn.softmax(tf.nn.relu(square) / 9), tf.transpose(weights)

        return self.coordinator.schedule(run).fetch()

    def lstm(self):
        with self.strategy.scope():
            tf_keras.utils.set_random_seed(7)
            ids, features = tf_keras.Input((3,), dtype="int64"), tf_keras.Input((5,))
            hidden = tf_keras.layers.LSTM(4, unroll=True)(tf.one_hot(ids, ROWS))
            model = tf_keras.Model([ids, features], tf_keras.layers.Dense(1)(hidden))
            optimizer = tf_keras.optimizers.legacy.SGD(0.05)
        return self.train(model, optimizer)

    def hash_table(self):
        with tf.device("/job:ps/task:0"):
            table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
            table.insert(["a", "b"], tf.constant([3, 4], tf.int64))
        look_up = tf.function(lambda: table.lookup(tf.constant(["b", "c", "a"])))
        return [self.coordinator.schedule(look_up).fetch()]

    def get_all(self):
        """Returns the scenarios by name. Those that need libtensorflow on a ps are last."""
        return {
            **{name: functools.partial(self.train_with_named, name) for name in OPTIMIZERS},
            "adadelta_on_a_schedule": self.adadelta_on_a_schedule,
            "clipped_adamw": self.clipped_adamw,
            "sparse_lookups": self.sparse_lookups,
            "fit": self.fit,
            "checkpoint": self.checkpoint,
            "saved_model": self.saved_model,
            "keras_3": self.keras_3,
            "session_resources": functools.partial(self.session, True),
            "session_references": functools.partial(self.session, False),
            "monitored_session": self.monitored_session,
            "lstm": self.lstm,
            "layer_on_a_ps": self.layer_on_a_ps,
            "hash_table": self.hash_table,
        }


def main():
    cluster, directory = json.loads(sys.argv[1]), Path(sys.argv[2])
    if len(sys.argv) > 3:
        for job, tasks in cluster.items():
            for index in range(len(tasks)):
                tf.distribute.Server(cluster, job, index, protocol="grpc")
    for name, scenario in Scenarios(cluster, directory).get_all().items():
        np.savez(directory / f"{name}.npz", *scenario())


if __name__ == "__main__":
    main()
