"""A ps stores, sends, saves and restores the types that it has no arithmetic for."""

import numpy as np
import pytest

STORAGE_TYPES = [
    *("qint8", "quint8", "qint16", "quint16", "qint32", "int4", "uint4", "int2", "uint2"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
    "float4_e2m1fn",
]


def make_sample(tf, dtype, element_count):
    numbers = np.resize([-1, 1, 0, 1], element_count)
    return tf.constant(numbers.astype(dtype.as_numpy_dtype), dtype)


def copy_through_variable(tf, device, value):
    """Uses raw ops, since tf.Variable does not accept every type."""
    with tf.device(device):
        handle = tf.raw_ops.VarHandleOp(
            dtype=value.dtype, shape=None, shared_name="cd2c89b7-88b7-44c8-ad83-06c2a9158347"
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)


def copy_through_checkpoint(tf, prefix, writer, reader, value):
    entry = {"prefix": str(prefix), "tensor_names": ["value"], "shape_and_slices": [""]}
    with tf.experimental.async_scope(), tf.device(writer):
        tf.raw_ops.SaveV2(tensors=[value], **entry)
    with tf.device(reader):
        return tf.raw_ops.RestoreV2(dtypes=[value.dtype], **entry)[0]


def copy_in_every_way(tf, testbed, device, value):
    prefix = testbed.shared / "data_types"
    yield copy_through_variable(tf, device, value)
    yield copy_through_checkpoint(tf, prefix, device, testbed.stock, value)
    yield copy_through_checkpoint(tf, prefix, testbed.stock, device, value)


@pytest.mark.parametrize("name", STORAGE_TYPES)
def test_storage_type_needs_no_libtensorflow(tf, testbed, name):
    for element_count in (0, 1, 70_000):
        value = make_sample(tf, tf.as_dtype(name), element_count)
        for copy in copy_in_every_way(tf, testbed, testbed.native, value):
            assert (copy.dtype, copy.shape) == (value.dtype, value.shape)
            assert copy.numpy().tobytes() == value.numpy().tobytes()


@pytest.mark.parametrize("name", STORAGE_TYPES)
def test_constant_in_a_value_list_is_decoded(tf, testbed, name):
    value = make_sample(tf, tf.as_dtype(name), 1)
    proto = tf.make_tensor_proto(value.numpy()[0], value.dtype, shape=[3])
    assert not proto.tensor_content

    @tf.function
    def get_constant():
        attributes = {
            "dtype": tf.compat.v1.AttrValue(type=proto.dtype),
            "value": tf.compat.v1.AttrValue(tensor=proto),
        }
        graph = tf.compat.v1.get_default_graph()
        return graph.create_op("Const", [], [value.dtype], attrs=attributes).outputs[0]

    with tf.device(testbed.native):
        assert get_constant().numpy().tobytes() == value.numpy().tobytes() * 3


def test_quantized_variable_is_gathered_natively_and_dequantized_in_libtensorflow(tf, testbed):
    value = make_sample(tf, tf.qint8, 4)
    with tf.device(testbed.native):
        rows = tf.gather(tf.Variable(value), [3, 0])
    with tf.device(testbed.fallback):
        actual = tf.quantization.dequantize(rows, -1.0, 1.0).numpy()
    assert (actual == tf.quantization.dequantize(tf.gather(value, [3, 0]), -1.0, 1.0)).numpy().all()


def make_list(tf):
    return tf.raw_ops.TensorListFromTensor(tensor=[1.0, 2.0], element_shape=-1)


def read_list(tf, handle):
    stacked = tf.raw_ops.TensorListStack(
        input_handle=handle, element_shape=-1, element_dtype=tf.float32
    )
    return stacked.numpy().tolist()


def test_variant_needs_no_libtensorflow(tf, testbed):
    for copy in copy_in_every_way(tf, testbed, testbed.native, make_list(tf)):
        with tf.device(testbed.stock):
            assert read_list(tf, copy) == [1, 2]


def test_variant_moves_into_and_out_of_libtensorflow(tf, testbed):
    received = make_list(tf)
    with tf.device(testbed.fallback):
        extended = tf.raw_ops.TensorListPushBack(input_handle=received, tensor=3.0)
    for copy in copy_in_every_way(tf, testbed, testbed.fallback, extended):
        for device in (testbed.stock, testbed.fallback):
            with tf.device(device):
                assert read_list(tf, copy) == [1, 2, 3]


def test_vector_of_variants_keeps_its_shape_and_values(tf, testbed):
    with tf.device(testbed.fallback):
        rows = tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=[[0, 2, 2, 3]], rt_dense_values=[4, 5, 6], batched_input=True
        )
    for copy in copy_in_every_way(tf, testbed, testbed.fallback, rows):
        for device in (testbed.stock, testbed.fallback):
            with tf.device(device):
                (splits,), values = tf.raw_ops.RaggedTensorFromVariant(
                    encoded_ragged=copy, input_ragged_rank=0, output_ragged_rank=1, Tvalues=tf.int32
                )
            assert (splits.numpy().tolist(), values.numpy().tolist()) == ([0, 2, 2, 3], [4, 5, 6])


def test_variable_holds_the_handle_of_another_variable(tf, testbed):
    with tf.device(testbed.native):
        handle = copy_through_variable(tf, testbed.native, tf.Variable(7).handle)
        assert tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32).numpy() == 7
