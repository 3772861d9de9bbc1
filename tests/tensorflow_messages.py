"""TensorFlow's protobuf messages, from the descriptors embedded in its shared libraries.

Its Python package lacks the services' messages, and importing it takes seconds.
"""

import functools
import importlib.util
import mmap
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

FILES = [
    "tensorflow/core/protobuf/eager_service.proto",
    "tensorflow/core/protobuf/worker.proto",
    "tensorflow/core/protobuf/tensor_bundle.proto",
]


def find_libraries():
    return sorted(Path(importlib.util.find_spec("tensorflow").origin).parent.glob("lib*.so.2"))


def skip_field(image, position):
    """Returns the offset after the field at `position`. FileDescriptorProto tags are one byte."""
    has_length = image[position] & 7 == 2
    number = shift = 0
    while shift == 0 or image[position] & 0x80:
        position += 1
        number |= (image[position] & 0x7F) << shift
        shift += 7
    return position + 1 + (number if has_length else 0)


def find_embedded_descriptor(images, name):
    """Returns the descriptor of the file `name`, which is stored as a NUL-terminated string."""
    first_fields = b"\x0a" + bytes([len(name)]) + name.encode() + b"\x12"
    for image in images:
        start = end = image.find(first_fields)
        if start >= 0:
            while image[end] != 0:
                end = skip_field(image, end)
            return image[start:end]
    raise LookupError(f"TensorFlow's libraries contain no descriptor of {name}")


@functools.cache
def load_descriptor_pool():
    images = []
    for path in reversed(find_libraries()):  # Search the smaller library first.
        with path.open("rb") as file:
            images.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    result = descriptor_pool.DescriptorPool()

    @functools.cache
    def add_file(name):
        file = descriptor_pb2.FileDescriptorProto.FromString(find_embedded_descriptor(images, name))
        for dependency in file.dependency:
            add_file(dependency)
        result.Add(file)

    for name in FILES:
        add_file(name)
    return result


def find_descriptor(name):
    try:
        return load_descriptor_pool().FindMessageTypeByName(f"tensorflow.{name}")
    except KeyError:
        return load_descriptor_pool().FindMessageTypeByName(f"tensorflow.eager.{name}")


def get_message_class(name):
    """Returns the class of the message `name`, such as "EnqueueRequest"."""
    return message_factory.GetMessageClass(find_descriptor(name))
