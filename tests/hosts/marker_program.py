"""A worker that sends a marker over each kind of connection. The marker's suffix names the kind."""

import json
import os

import numpy as np
import shoal

REPEAT_COUNT = 20_000  # Several TLS records and socket buffers.


def make_marked_array(kind):
    marker = f"{os.environ['MARKER'].partition('-')[0]}-{kind}".encode().ljust(64)
    return np.frombuffer(marker * REPEAT_COUNT, dtype=np.int32).copy()


def main():
    print(make_marked_array("output").tobytes()[:64].decode())
    with shoal.Group() as group:
        reduced = make_marked_array("allreduce")
        group.allreduce(reduced, op="max")
        assert np.array_equal(reduced, make_marked_array("allreduce"))

        message = make_marked_array("send")
        if group.rank == 0:
            group.send(message, 1)
        else:
            received = np.zeros_like(message)
            group.receive(received, 0)
            assert np.array_equal(received, message)

        address = json.loads(os.environ.pop("TF_CONFIG"))["cluster"]["ps"][0]
        with shoal.Client(address) as client:
            variable = client.variable(f"of_rank_{group.rank}", make_marked_array("variable"))
            assert np.array_equal(variable.read(), make_marked_array("variable"))


main()
