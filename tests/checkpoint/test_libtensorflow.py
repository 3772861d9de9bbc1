"""Compares ops that have no native kernel with the same ops in this process."""

import numpy as np
import pytest

MATRIX = np.random.default_rng(3).normal(size=(4, 4)).astype(np.float32)


def build_lstm_weights(tf):
    import tf_keras

    layer = tf_keras.layers.LSTM(
        6,
        kernel_initializer=tf_keras.initializers.GlorotUniform(seed=1),
        recurrent_initializer=tf_keras.initializers.Orthogonal(seed=2),
    )
    layer.build((None, 5, 3))
    return [weight.read_value() for weight in layer.weights]


def query_static_table(tf):
    words = tf.lookup.KeyValueTensorInitializer(["a", "b" * 99], tf.constant([1, 2], tf.int64))
    return tf.lookup.StaticHashTable(words, -1).lookup(tf.constant(["b" * 99, "c", "a"]))


def update_mutable_tables(tf):
    tables = [tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "?") for _ in range(2)]
    keys = tf.constant([5, 7], tf.int64)
    tables[0].insert(keys, ["five", "seven"])
    tables[0].remove(keys[:1])
    return [table.lookup(keys) for table in tables]


def update_table_in_function(tf):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    @tf.function
    def count_keys(keys):
        table.insert(keys, table.lookup(keys) + 1)
        return tf.sort(table.export()[1])

    return [count_keys(tf.constant(keys, tf.int64)) for keys in ([1, 2], [2, 3])]


def update_variables(tf):
    weights, mean = tf.Variable(np.abs(MATRIX)), tf.Variable(MATRIX.T)
    before = weights.read_value()
    settings = {"lr": 0.1, "logbase": 1.0, "sign_decay": 0.9, "beta": 0.9}
    tf.raw_ops.ResourceApplyPowerSign(var=weights.handle, m=mean.handle, grad=MATRIX, **settings)
    weights.scatter_nd_add([[1, 2]], [5.0])
    gathered = tf.function(lambda: weights.gather_nd([[1, 2]]))()
    return [before, gathered, *map(tf.identity, (weights, mean))]


def run_graph_optimizer_fusion(tf):
    weights, bias = tf.Variable(MATRIX), tf.Variable(MATRIX[0])

    @tf.function
    def layer():
        with tf.device(weights.device):
            return tf.atan(tf.sinh(-tf.nn.relu(tf.nn.bias_add(weights @ weights, bias)) / 9))

    with tf.device("/job:localhost/task:0"):
        return layer()


def read_tensor_list(tf):
    items = tf.raw_ops.TensorListFromTensor(tensor=MATRIX, element_shape=[4])
    return tf.raw_ops.TensorListGetItem(
        input_handle=items, index=2, element_shape=[4], element_dtype=tf.float32
    )


PROGRAMS = [
    lambda tf: tf.matmul(MATRIX, MATRIX, transpose_b=True),
    lambda tf: tf.matmul(MATRIX[:0], MATRIX),
    lambda tf: tf.linalg.qr(MATRIX),
    lambda tf: tf.strings.upper(tf.strings.join([["a", ""], ["b\0" * 40, ""]])),
    build_lstm_weights,
    query_static_table,
    update_mutable_tables,
    update_table_in_function,
    update_variables,
    run_graph_optimizer_fusion,
    read_tensor_list,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_results_match_tensorflow(tf, run_on, testbed, program):
    actual, expected = (
        tf.nest.flatten(run_on(device, program, tf)) for device in (testbed.fallback, testbed.stock)
    )
    for actual_value, expected_value in zip(actual, expected, strict=True):
        if expected_value.dtype == np.float32:
            np.testing.assert_allclose(
                actual_value, expected_value, rtol=1e-4, atol=1e-6, strict=True
            )
        else:
            np.testing.assert_array_equal(actual_value, expected_value, strict=True)


def test_error_class_is_preserved(tf, run_on, testbed):
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        run_on(testbed.fallback, tf.linalg.inv, np.zeros((2, 2)))


def test_missing_library_error_names_the_op_and_the_flag(tf, run_on, testbed):
    with pytest.raises(tf.errors.NotFoundError, match=r"Qr.*--libtensorflow"):
        run_on(testbed.native, tf.linalg.qr, MATRIX)


def test_path_allowlist_applies_to_vocabulary_files(tf, run_on, testbed):
    def look_up_word(directory):
        path = directory / "words.txt"
        path.write_text("cod\nhake\n")
        table = tf.raw_ops.AnonymousHashTable(key_dtype=tf.string, value_dtype=tf.int64)
        tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=str(path), key_index=-2, value_index=-1
        )
        absent = tf.constant(-1, tf.int64)
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys="hake", default_value=absent)

    assert run_on(testbed.fallback, look_up_word, testbed.shared) == 1
    with pytest.raises(tf.errors.PermissionDeniedError, match="--allow-dir"):
        run_on(testbed.fallback, look_up_word, testbed.shared.parent)


def get_denied_ops(tf, path):
    remapping = {"new_vocab_file": path, "old_vocab_file": path}
    return {
        "ReadFile": {"filename": path},
        "WriteFile": {"filename": path, "contents": "changed"},
        "MatchingFiles": {"pattern": path},
        "ImmutableConst": {"dtype": tf.uint8, "shape": [1], "memory_region_name": path},
        "GenerateVocabRemapping": remapping | {"new_vocab_offset": 0, "num_new_vocab": 1},
        "DebugIdentity": {"input": 1.0, "debug_urls": [f"file://{path}.d"]},
        "PrintV2": {"input": "text", "output_stream": f"file://{path}"},
        "Save": {"filename": path, "tensor_names": ["v"], "data": [1]},
        "TextLineDataset": {"filenames": path, "compression_type": "", "buffer_size": 1},
        "PyFuncStateless": {"input": [1], "token": "pyfunc_0", "Tout": [tf.int32]},
        "DecodeProtoV2": {
            "bytes": "",
            "message_type": "M",
            "field_names": [],
            "output_types": [],
            "descriptor_source": path,
        },
    }


def test_ops_that_could_bypass_the_path_allowlist_are_denied(tf, run_on, testbed):
    path = testbed.shared.parent / "private.txt"
    path.write_text("private\n")
    for op, arguments in get_denied_ops(tf, str(path)).items():
        with pytest.raises(tf.errors.PermissionDeniedError, match=rf"{op}.*--engine tensorflow"):
            run_on(testbed.fallback, getattr(tf.raw_ops, op), **arguments)
    assert path.read_text() == "private\n"
