"""A raw client of TensorFlow's protocol, for requests that TensorFlow cannot be made to send."""

import contextlib
import itertools
import random

import grpc
import numpy as np
import pytest
from tensorflow_messages import get_message_class

FLOAT, INT32, STRING, BOOL, RESOURCE = 1, 3, 7, 10, 20
DTYPES = {np.dtype(np.float32): FLOAT, np.dtype(np.int32): INT32, np.dtype(bool): BOOL}
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
EAGER, WORKER = "/tensorflow.eager.EagerService/", "/tensorflow.WorkerService/"
UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def make_tensor(value, dtype=np.float32):
    array = np.asarray(value, dtype)
    shape = {"dim": [{"size": size} for size in array.shape]}
    return {"dtype": DTYPES[array.dtype], "tensor_shape": shape, "tensor_content": array.tobytes()}


def unpack_tensor(proto):
    dtype = next(dtype for dtype, number in DTYPES.items() if number == proto.dtype)
    shape = [dim.size for dim in proto.tensor_shape.dim]
    return np.frombuffer(proto.tensor_content, dtype).reshape(shape)


def make_attributes(**values):
    """Returns AttrValues by name. `T` and `dtype` are types, and a dict is passed through."""

    def make_attribute(name, value):
        kind = "type" if name in ("T", "dtype") else {bool: "b", int: "i", bytes: "s"}[type(value)]
        return {kind: value}

    return {k: v if isinstance(v, dict) else make_attribute(k, v) for k, v in values.items()}


def make_node(name, op, *inputs, **values):
    return {"name": name, "op": op, "input": inputs, "attr": make_attributes(**values)}


def make_constant(name, value, dtype=np.float32, *inputs):
    proto = make_tensor(value, dtype)
    return make_node(name, "Const", *inputs, dtype=proto["dtype"], value={"tensor": proto})


def make_function(name, nodes, arguments=(), results=()):
    """Returns a FunctionDef from (name, type) `arguments` and (source, type) `results`."""
    signature = {
        "name": name,
        "input_arg": [{"name": name, "type": dtype} for name, dtype in arguments],
        "output_arg": [{"name": f"r{i}", "type": dtype} for i, (_, dtype) in enumerate(results)],
    }
    returned = {f"r{i}": source for i, (source, _) in enumerate(results)}
    return {"signature": signature, "node_def": nodes, "ret": returned}


@contextlib.contextmanager
def assert_fails(code, text=""):
    with pytest.raises(grpc.RpcError) as raised:
        yield
    assert raised.value.code().name == code, raised.value.details()
    assert text in raised.value.details()


class Connection:
    """A channel to a ps task and an eager context, which is new unless `context_id` is given."""

    def __init__(self, cluster, index, context_id=None):
        self.cluster, self.index = cluster, index
        self.channel = grpc.insecure_channel(cluster["ps"][index], UNLIMITED)
        self.attributes = self.call(WORKER + "GetStatus").device_attributes[0]
        self.device = self.attributes.name
        self.context_id = context_id or random.getrandbits(63)
        self._ids = itertools.count(random.getrandbits(30))  # TensorFlow truncates ids to 32 bits.
        if context_id is None:
            self.create_context()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def start_call(self, path, **fields):
        method = path.rsplit("/", 1)[1]
        request, response = (
            get_message_class(f"{method}Request"),
            get_message_class(f"{method}Response"),
        )
        stub = self.channel.unary_unary(path, request.SerializeToString, response.FromString)
        return stub.future(request(**fields))

    def call(self, path, **fields):
        return self.start_call(path, **fields).result()

    def call_eager(self, method, **fields):
        return self.call(EAGER + method, **{"context_id": self.context_id} | fields)

    def make_server_def(self):
        jobs = [
            {"name": job, "tasks": dict(enumerate(tasks))} for job, tasks in self.cluster.items()
        ]
        return {"cluster": {"job": jobs}, "job_name": "ps", "task_index": self.index}

    def create_context(self, **fields):
        defaults = {
            "server_def": self.make_server_def(),
            "cluster_device_attributes": [self.attributes],
        }
        return self.call_eager("CreateContext", **defaults | {"keep_alive_secs": 600} | fields)

    def enqueue(self, *items):
        return self.call_eager("Enqueue", queue=items).queue_response

    def stream_enqueue(self, items):
        """Sends each item in a separate message, and returns an iterator over the replies."""
        request, response = (
            get_message_class("EnqueueRequest"),
            get_message_class("EnqueueResponse"),
        )
        stub = self.channel.stream_stream(
            EAGER + "StreamingEnqueue", request.SerializeToString, response.FromString
        )
        return stub(request(context_id=self.context_id, queue=[item]) for item in items)

    def make_operation(self, op, *inputs, **values):
        """Each input is a TensorProto as a dict, or the id of the operation that produced it."""

        def make_input(value):
            if isinstance(value, dict):
                return {"tensor": value}
            return {"remote_handle": {"op_id": value, "device": self.device}}

        return {
            "id": next(self._ids),
            "name": op,
            "device": self.device,
            "attrs": make_attributes(**values),
            "op_inputs": [make_input(value) for value in inputs],
        }

    def run_op(self, op, *inputs, **values):
        operation = self.make_operation(op, *inputs, **values)
        self.enqueue({"operation": operation})
        return operation["id"]

    def evaluate(self, op, *inputs, is_function=False, **values):
        operation = self.make_operation(op, *inputs, **values) | {
            "id": -1,
            "is_function": is_function,
        }
        return [unpack_tensor(proto) for proto in self.enqueue({"operation": operation})[0].tensor]

    def create_variable(self, value, name=ANONYMOUS):
        handle = self.run_op("VarHandleOp", dtype=FLOAT, shape={"shape": {}}, shared_name=name)
        self.run_op("AssignVariableOp", handle, make_tensor(value), dtype=FLOAT)
        return handle

    def read_variable(self, handle):
        return self.evaluate("ReadVariableOp", handle, dtype=FLOAT)[0]

    def register_function(self, definition, is_component=False):
        item = {"function_def": definition, "is_component_function": is_component}
        self.enqueue({"register_function": item})

    def start_component(self, name, step, *inputs):
        flags = {"is_function": True, "is_component_function": True, "func_step_id": step}
        operation = self.make_operation(name, *inputs) | flags
        path = EAGER + "RunComponentFunction"
        return self.start_call(path, context_id=self.context_id, operation=operation)

    def make_edge_attributes(self, name):
        """Returns the attributes of a _Send or a _Recv from this task to itself."""
        incarnation = np.uint64(self.attributes.incarnation).astype(np.int64)
        return {
            "tensor_name": name.encode(),
            "send_device": self.device.encode(),
            "recv_device": self.device.encode(),
            "send_device_incarnation": int(incarnation),
        }

    def start_recv(self, step, name, incarnation=None):
        incarnation = incarnation or self.attributes.incarnation
        key = f"{self.device};{incarnation:016x};{self.device};{name};0:0"
        return self.start_call(WORKER + "RecvTensor", step_id=step, rendezvous_key=key)

    def clean_up_step(self, step):
        self.enqueue({"cleanup_function": {"step_id": step}})
