"""Shoal's declarations of TensorFlow's messages match the installed TensorFlow's."""

import subprocess
from pathlib import Path

import tensorflow_messages
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FieldDescriptor

ROOT = Path(__file__).resolve().parents[2]
MAP_ENTRIES = {"AttrEntry", "StringEntry"}  # Checked wherever they are used.
SHOAL_EXTENSIONS = {  # Unknown to TensorFlow.
    "LocateRequest",
    "NativeContextRequest",
    "NativeContextResponse",
    "NativeEnqueueRequest",
    "ShardLocation",
}
WIRE_EQUIVALENT_TYPES = {
    FieldDescriptor.TYPE_ENUM: FieldDescriptor.TYPE_INT32,
    FieldDescriptor.TYPE_STRING: FieldDescriptor.TYPE_BYTES,
}


def load_shoal_descriptors(output_directory):
    schemas = [str(path) for path in (ROOT / "proto").glob("*.proto")]
    output = output_directory / "schemas"
    command = ["protoc-c", f"-I{ROOT}", "--include_imports", f"-o{output}", *schemas]
    subprocess.run(command, check=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file:
        pool.Add(file)
        if file.package == "shoal.tf":
            yield from pool.FindFileByName(file.name).message_types_by_name.values()


def get_wire_properties(field):
    kind = WIRE_EQUIVALENT_TYPES.get(field.type, field.type)
    return field.number, kind, field.is_repeated, field.containing_oneof is not None


def assert_compatible(shoal_type, tensorflow_type, visited):
    if (shoal_type.full_name, tensorflow_type.full_name) in visited:
        return
    visited.add((shoal_type.full_name, tensorflow_type.full_name))
    for field in shoal_type.fields:
        if field.message_type and field.message_type.name in SHOAL_EXTENSIONS:
            assert field.number not in tensorflow_type.fields_by_number, field.full_name
            continue
        tensorflow_field = tensorflow_type.fields_by_name[field.name]
        assert get_wire_properties(field) == get_wire_properties(tensorflow_field), field.full_name
        if field.message_type:
            assert_compatible(field.message_type, tensorflow_field.message_type, visited)


def test_fields_have_tensorflows_names_numbers_and_types(tmp_path):
    visited = set()
    for shoal_type in load_shoal_descriptors(tmp_path):
        if shoal_type.name not in MAP_ENTRIES | SHOAL_EXTENSIONS:
            assert_compatible(
                shoal_type, tensorflow_messages.find_descriptor(shoal_type.name), visited
            )
    assert ("shoal.tf.AttrEntry", "tensorflow.NodeDef.AttrEntry") in visited
