"""Run by test_group.py on every member of a job of size 3."""

import array
import ctypes
import gc
import mmap
import sys
import threading
import weakref

import numpy as np
import pytest
import shoal
from python_jobs import assert_fails

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
OPS = {
    "sum": (np.add, [*INTEGERS, *FLOATS, "complex64", "complex128"]),
    "product": (np.multiply, INTEGERS + FLOATS),
    "min": (np.minimum, [*INTEGERS, *FLOATS, "bool"]),
    "max": (np.maximum, [*INTEGERS, *FLOATS, "bool"]),
    "and": (np.bitwise_and, [*INTEGERS, "bool"]),
    "or": (np.bitwise_or, [*INTEGERS, "bool"]),
    "xor": (np.bitwise_xor, [*INTEGERS, "bool"]),
}
RECORD = np.dtype([("Odd", "u1"), ("Pair", "f4", 2)])


@pytest.fixture(scope="module")
def group():
    with shoal.Group() as group:
        yield group


@pytest.fixture(params=["blocking", "nonblocking"])
def call(request, group):
    """A function that makes the named call on `group`, and returns its Outcome."""
    if request.param == "blocking":
        return lambda name, *args, **keywords: getattr(group, name)(*args, **keywords)
    return lambda name, *args, **keywords: getattr(group.start, name)(*args, **keywords).wait()


def make_inputs(count, dtype="float32"):
    """Returns one input row per member. The values are small integers, so all results are exact."""
    return np.random.default_rng(count).integers(0, 5, (3, count)).astype(dtype)


def test_initial_view(group):
    assert (group.size, group.members, group.epoch) == (3, (0, 1, 2), 0)
    assert group.member == group.rank and not group.is_elastic
    assert group.barrier() == shoal.Outcome(0, group.rank, 3, (0, 1, 2), lost=())


@pytest.mark.parametrize("op", OPS)
def test_allreduce_in_every_type(group, call, op):
    function, dtypes = OPS[op]
    for dtype in dtypes:
        for count in (0, 1, 70_001):
            all_inputs = make_inputs(count, dtype)
            data = all_inputs[group.rank].copy()
            call("allreduce", data, op=op)
            assert np.array_equal(data, function.reduce(all_inputs, dtype=dtype)), (dtype, count)


def test_allreduce_into_out_accepts_a_read_only_input(group, call):
    all_inputs = make_inputs(6) * 3
    data, out = all_inputs[group.rank].reshape(2, 3), np.empty(6, "float32")
    data.flags.writeable = False
    call("allreduce", data, op="".join(["a", "vg"]), out=out)
    assert np.array_equal(out, all_inputs.mean(0))


@pytest.mark.parametrize(
    "make_buffer",
    [
        lambda: array.array("d", [1, 2]),
        lambda: array.array("l", [1, 2]),
        lambda: bytearray([1, 2]),
        lambda: (ctypes.c_float * 2)(1, 2),
        lambda: memoryview(bytearray(array.array("h", [1, 2]))).cast("h"),
        lambda: np.frombuffer(bytearray(b"\0" + np.int32([1, 2]).tobytes()), "int32", offset=1),
    ],
)
def test_allreduce_on_other_buffer_types(group, make_buffer):
    data = make_buffer()
    group.allreduce(data)
    assert list(data) == [3, 6]


def test_reduce_and_broadcast(group, call):
    all_inputs = make_inputs(5)
    data = all_inputs[group.rank].copy()
    call("reduce", data, 1, "max")
    assert np.array_equal(data, all_inputs.max(0) if group.rank == 1 else all_inputs[group.rank])
    call("broadcast", data, root=1)
    assert np.array_equal(data, all_inputs.max(0))

    text = b"abc" if group.rank == 2 else bytearray(3)
    call("broadcast", text, 2)
    assert text == b"abc"


@pytest.mark.parametrize("sent", [b"", b"some", np.arange(100_000)])
def test_broadcast_bytes(group, call, sent):
    outcome = call("broadcast_bytes", sent if group.rank == 1 else None, root=1)
    assert outcome.data == bytes(sent)


@pytest.mark.parametrize("dtype", ["int16", RECORD])
@pytest.mark.parametrize("counts", [None, [2, 0, 4]])
def test_block_collectives(group, call, counts, dtype):
    concatenated = np.arange(6).astype(dtype)
    own = np.split(concatenated, np.cumsum(counts or [2, 2, 2])[:-1])[group.rank]
    is_root = group.rank == 2

    out = np.zeros_like(concatenated)
    call("allgather", own, out, counts)
    assert np.array_equal(out, concatenated)
    out = np.zeros_like(concatenated) if is_root else None
    call("gather", own, out, root=2, counts=counts)
    assert not is_root or np.array_equal(out, concatenated)
    out = np.zeros_like(own)
    call("scatter", concatenated if is_root else None, out, root=2, counts=counts)
    assert np.array_equal(out, own)
    out = np.zeros(3 * len(own), dtype)
    call("alltoall", concatenated, out, counts, counts and [len(own)] * 3)
    assert np.array_equal(out, np.tile(own, 3))
    if dtype != RECORD:
        out = np.zeros_like(own)
        call("reduce_scatter", concatenated, out, counts=counts)
        assert np.array_equal(out, 3 * own)


def test_alltoall_in_place(group):
    data = np.arange(3) + 3 * group.rank
    group.alltoall(data, data)
    assert list(data) == [group.rank, 3 + group.rank, 6 + group.rank]


def test_send_and_receive(group):
    out = np.zeros(4, "int32")
    request = group.start.receive(out, tag=7)
    group.send(np.int32([group.rank] * 3), (group.rank + 1) % 3, tag=7)
    outcome = request.wait()
    source = (group.rank - 1) % 3
    assert (outcome.source, outcome.size_bytes, list(out)) == (source, 12, [source] * 3 + [0])
    assert request.done() and request.wait() is outcome


def test_the_first_sync_copies_rank_0s_state(group):
    weights, step, page = (
        np.full((2, 2), group.rank + 1.0),
        np.array(group.rank + 5),
        mmap.mmap(-1, 9),
    )
    page[0] = group.rank + 1
    group.sync(weights, step, page)
    assert (weights.sum(), step, page[0]) == (4, 5, 1)
    page.close()  # Raises BufferError if the buffer is still borrowed.


def test_subgroup_uses_the_given_rank_order(group):
    if group.rank != 1:
        with group.subgroup([2, 0]) as pair:
            data = np.array([group.rank])
            assert pair.broadcast(data).members == (2, 0)
            assert data == 2


def make_read_only():
    data = np.zeros(4)
    data.flags.writeable = False
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_read_only(), "read-only"),
        (np.float64(1), "read-only"),
        (np.zeros(8)[::2], "not contiguous"),
        (np.zeros(4)[::-1], "not contiguous"),
        (np.zeros((2, 2), order="F"), "not contiguous"),
        (np.zeros(4, ">f8"), "byte-swapped"),
        (np.zeros(4, ">c8"), "byte-swapped"),
        (np.zeros(4, object), "objects"),
        (np.zeros(4, [("name", object)]), "objects"),
        (np.zeros(4, "longdouble"), "unsupported"),
        (np.zeros(4, "U2"), "unsupported"),
        (np.zeros(4, RECORD), "unsupported"),
        (np.zeros(4, "datetime64[s]"), "dtype 'M'"),
        ([0.0] * 4, "list.*not a buffer"),
        (None, "NoneType.*not a buffer"),
    ],
)
def test_invalid_buffer_on_one_member_fails_the_call_on_all(group, call, data, message):
    has_invalid_buffer = group.rank == 1
    with assert_fails("INVALID_ARGUMENT", message if has_invalid_buffer else "member 1"):
        call("allreduce", data if has_invalid_buffer else np.zeros(4))
    ones = np.ones(4)
    group.allreduce(ones)
    assert list(ones) == [3] * 4


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("allreduce", {"op": "mean"}, "op is 'mean'"),
        ("allreduce", {"op": "xor"}, "xor"),
        ("allreduce", {"out": np.zeros(5)}, "out has 5 elements, and must have 6"),
        (
            "allreduce",
            {"out": np.zeros(6, "int64")},
            "data has dtype float64, but out has dtype int64",
        ),
        ("broadcast", {"root": -1}, "root is -1"),
        ("broadcast", {"root": 3}, "rank 3"),
        ("allgather", {"out": np.zeros(17)}, "out has 17 elements, and must have 18"),
        ("allgather", {"out": np.zeros(18), "counts": [9, 9]}, "one entry for each of 3"),
        ("allgather", {"out": np.zeros(18), "counts": [6, 6, 7]}, "must have 19"),
        ("allgather", {"out": np.zeros(18), "counts": [6, 6, 2**64]}, "count of a block"),
        ("reduce_scatter", {"out": np.zeros(3)}, "data has 6 elements, and must have 9"),
        ("alltoall", {"out": np.zeros(9)}, "out has 9 elements, and must have 6"),
        ("send", {"peer": None}, "peer is None"),
    ],
)
def test_invalid_argument_values(call, name, arguments, message):
    with assert_fails("INVALID_ARGUMENT", message):
        call(name, np.zeros(6), **arguments)


@pytest.mark.parametrize(
    "name", ["reduce", "broadcast", "broadcast_bytes", "allgather", "gather", "scatter", "alltoall"]
)
def test_call_sequence_stays_aligned_after_an_invalid_argument(group, name):
    sizes = {"allgather": 9, "gather": 9, "scatter": 1, "alltoall": 3}
    out = [np.zeros(sizes[name])] if name in sizes else []
    with assert_fails("INVALID_ARGUMENT", "byte-swapped" if group.rank == 0 else "member 0"):
        getattr(group, name)(np.zeros(3, ">f8" if group.rank == 0 else "f8"), *out)
    group.barrier()


def test_call_mismatch_reports_both_calls(group):
    with assert_fails("INVALID_ARGUMENT", "(?=.*float32)(?=.*int32)"):
        group.broadcast(np.zeros(4, "int32" if group.rank else "float32"))


def test_signature_mismatch_raises_type_error(group):
    data = np.zeros(1)
    for invalid_call in (
        lambda: group.allreduce(),
        lambda: group.allreduce(data, root=0),
        lambda: group.allreduce(data, data=data),
        lambda: group.barrier(1),
        lambda: group.sync(state=data),
    ):
        with pytest.raises(TypeError):
            invalid_call()


def test_unreferenced_request_retains_its_buffer_until_complete(group):
    data = np.ones(1 << 18)
    reference = weakref.ref(data)
    group.start.allreduce(data)
    del data
    gc.collect()
    assert reference() is not None
    group.barrier()
    assert reference()[-1] == 3
    group.start.barrier().wait()
    assert reference() is None


def test_calls_leak_no_references(group, call):
    data, out = np.ones(3), np.ones(9)
    before = sys.getrefcount(data), sys.getrefcount(out)
    call("allgather", data, out, [3, 3, 3])
    call("sync", data, out)
    with assert_fails("INVALID_ARGUMENT", "out has"):
        call("allreduce", data, out=out)
    gc.collect()
    assert (sys.getrefcount(data), sys.getrefcount(out)) == before


def test_several_threads_wait_on_one_request_without_the_gil(group):
    out = bytearray(1)
    request = group.start.receive(out, (group.rank - 1) % 3)
    waiters = [threading.Thread(target=request.wait) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    assert not request.done()
    group.barrier()
    group.send(b"x", (group.rank + 1) % 3)
    for waiter in waiters:
        waiter.join()
    assert out == b"x"
