"""Run by test_backend.py on every member of a job of size 3."""

import functools
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from polling import wait_until
from python_jobs import TIMEOUT_SECONDS, assert_fails
from torch.distributed import ReduceOp

SIZE = 3
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
OPS = {
    "SUM": (torch.add, [*INTEGERS, *FLOATS, *COMPLEX, torch.bool]),
    "PRODUCT": (torch.mul, [*INTEGERS, *FLOATS, torch.bool]),
    "MIN": (torch.minimum, [*INTEGERS, *FLOATS, torch.bool]),
    "MAX": (torch.maximum, [*INTEGERS, *FLOATS, torch.bool]),
    "BAND": (torch.bitwise_and, [*INTEGERS, torch.bool]),
    "BOR": (torch.bitwise_or, [*INTEGERS, torch.bool]),
    "BXOR": (torch.bitwise_xor, [*INTEGERS, torch.bool]),
    "AVG": (torch.add, FLOATS + COMPLEX),
}
LAYOUTS = {
    "contiguous": lambda tensor: tensor.clone(),
    "transposed": lambda tensor: tensor.T.clone(memory_format=torch.contiguous_format).T,
    "strided": lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
    "negated": lambda tensor: torch._neg_view(-tensor),
    "requires_grad": lambda tensor: tensor.clone().requires_grad_(),
}


@functools.cache
def make_blocks(rank, dtype=torch.float32, rows=2):
    """Returns the input of `rank`, one block per member. Small integers keep all results exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 5, (SIZE, rows, 4), generator=generator).to(dtype)


def assert_equal(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)


@pytest.fixture(params=["blocking", "wait", "future", "polling"])
def call(request):
    """A function that runs a collective to completion, in each of the ways to wait for it."""

    def run_collective(collective, *arguments, **keywords):
        work = collective(*arguments, async_op=request.param != "blocking", **keywords)
        if request.param == "wait":
            assert work.wait() and work.is_success()
        elif request.param == "future":
            work.get_future().wait()
        elif request.param == "polling":
            while not work.is_completed():
                time.sleep(0)
            if not work.is_success():
                raise work.exception()

    return run_collective


def run_reductions(call, op, own, apply_layout=torch.clone):
    """Returns this member's results of all_reduce, reduce and both forms of reduce_scatter."""
    all_reduced, reduced, single, listed = (apply_layout(own[0]) for _ in range(4))
    call(dist.all_reduce, all_reduced, op=op)
    call(dist.reduce, reduced, 1, op=op)
    call(dist.reduce_scatter_single, single, apply_layout(own.flatten(0, 1)), op=op)
    call(dist.reduce_scatter, listed, [apply_layout(block) for block in own], op=op)
    return [all_reduced, reduced, single, listed]


def get_expected_reductions(rank, total, own):
    return [total[0], total[0] if rank == 1 else own[0], total[rank], total[rank]]


@pytest.mark.parametrize("name", OPS)
def test_every_op_and_type_matches_a_local_reduction(call, rank, name):
    function, dtypes = OPS[name]
    for dtype in dtypes:
        total = functools.reduce(function, [make_blocks(member, dtype) for member in range(SIZE)])
        own = make_blocks(rank, dtype) * SIZE if name == "AVG" else make_blocks(rank, dtype)
        actual = run_reductions(call, getattr(ReduceOp, name), own)
        assert_equal(actual, get_expected_reductions(rank, total, own))


@pytest.mark.parametrize("rows", [0, 2, 9000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_in_every_layout(call, rank, layout, rows):
    all_inputs = [make_blocks(member, rows=rows) for member in range(SIZE)]
    actual = run_reductions(call, ReduceOp.SUM, all_inputs[rank], LAYOUTS[layout])
    assert_equal(actual, get_expected_reductions(rank, sum(all_inputs), all_inputs[rank]))


def test_premul_sum(call, rank):
    all_inputs = [make_blocks(member) for member in range(SIZE)]
    actual = run_reductions(call, ReduceOp.PREMUL_SUM(0.5), all_inputs[rank])
    assert_equal(actual, get_expected_reductions(rank, sum(all_inputs) / 2, all_inputs[rank]))


def check_data_collectives(call, rank, dtype, rows, apply_layout):
    all_inputs = torch.stack([make_blocks(member, rows=rows) for member in range(SIZE)]).to(dtype)
    own = all_inputs[rank]
    first_blocks, blocks_for_rank = all_inputs[:, 0], all_inputs[:, rank]

    def check_collective(collective, expected, *arguments):
        is_list = isinstance(expected, list)
        outs = [
            apply_layout(torch.zeros_like(part)) for part in (expected if is_list else [expected])
        ]
        call(collective, outs if is_list else outs[0], *arguments)
        assert_equal(outs if is_list else outs[0], expected)

    def gather(out, *arguments, **keywords):
        return dist.gather(apply_layout(own[0]), out if rank == 2 else None, *arguments, **keywords)

    def gather_single(out, *arguments, **keywords):
        return dist.gather_single(apply_layout(own[0]), out, *arguments, **keywords)

    data = apply_layout(own[0])
    call(dist.broadcast, data, 2)
    assert_equal(data, first_blocks[2])
    gathered = first_blocks if rank == 2 else torch.zeros_like(first_blocks)
    check_collective(gather, list(gathered), 2)
    check_collective(gather_single, gathered.flatten(0, 1), 2)
    check_collective(dist.all_gather, list(first_blocks), apply_layout(own[0]))
    check_collective(dist.all_gather_single, first_blocks.flatten(0, 1), apply_layout(own[0]))
    check_collective(
        dist.scatter,
        blocks_for_rank[1],
        [apply_layout(block) for block in own] if rank == 1 else None,
        1,
    )
    check_collective(dist.all_to_all, list(blocks_for_rank), [apply_layout(block) for block in own])
    check_collective(
        dist.all_to_all_single, blocks_for_rank.flatten(0, 1), apply_layout(own.flatten(0, 1))
    )


@pytest.mark.parametrize("rows", [0, 2, 9000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_data_in_every_layout(call, rank, layout, rows):
    check_data_collectives(call, rank, torch.float32, rows, LAYOUTS[layout])


@pytest.mark.parametrize(
    "dtype", [*INTEGERS, *FLOATS, *COMPLEX, torch.bool, torch.uint16, torch.float8_e4m3fn]
)
def test_moving_data_of_every_type(call, rank, dtype):
    check_data_collectives(call, rank, dtype, 2, torch.clone)


@pytest.mark.parametrize("columns", [2, 20_000])
def test_unequal_blocks(call, rank, columns):
    blocks = [torch.full((member, columns), member) for member in range(SIZE)]
    outs = [torch.zeros_like(block) for block in blocks]
    call(dist.all_gather, outs, blocks[rank])
    assert_equal(outs, blocks)
    call(dist.reduce_scatter, outs[rank], blocks)
    assert_equal(outs[rank], blocks[rank] * SIZE)
    out = torch.zeros(rank * SIZE, columns, dtype=torch.int64)
    call(dist.all_to_all_single, out, torch.cat(blocks), [rank] * SIZE, [0, 1, 2])
    assert_equal(out, blocks[rank].repeat(SIZE, 1))


@pytest.mark.parametrize("count", [2, 40_000])
@pytest.mark.parametrize("own_index", range(SIZE))
def test_single_tensor_may_alias_a_tensor_of_the_list(rank, own_index, count):
    def get_first_elements(collective):
        tensors = [torch.full((count,), 10.0 * rank + index) for index in range(SIZE)]
        collective(tensors[own_index], tensors if rank == 1 else None, tensors)
        return [tensor[0].item() for tensor in tensors]

    gathered = [own_index, 10 + own_index, 20 + own_index]
    assert (
        get_first_elements(lambda own, _, tensor_list: dist.all_gather(tensor_list, own))
        == gathered
    )
    assert (
        get_first_elements(lambda own, root_list, _: dist.gather(own, root_list, 1)) == gathered
        or rank != 1
    )
    assert (
        get_first_elements(lambda own, root_list, _: dist.scatter(own, root_list, 1))[own_index]
        == 10 + rank
    )
    assert (
        get_first_elements(lambda own, _, tensor_list: dist.reduce_scatter(own, tensor_list))[
            own_index
        ]
        == 30 + 3 * rank
    )


@pytest.fixture(scope="module")
def gloo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        group = dist.new_group(backend="gloo")
    yield group
    dist.destroy_process_group(group)


@pytest.mark.parametrize("name", ["SUM", "PRODUCT", "MIN", "MAX"])
def test_random_numbers_equal_gloo(rank, name, gloo):
    actual = torch.randn(100_003, generator=torch.Generator().manual_seed(rank))
    expected = actual.clone()
    dist.all_reduce(actual, getattr(ReduceOp, name))
    dist.all_reduce(expected, getattr(ReduceOp, name), group=gloo)
    torch.testing.assert_close(actual, expected)


def test_sparse_tensors_equal_gloo(call, rank, gloo):
    def make_sparse():
        rows = torch.tensor([[4, 1, 4, 0][: 2 * rank]], dtype=torch.int64)
        return torch.sparse_coo_tensor(rows, torch.ones(2 * rank, 3), (5, 3), check_invariants=True)

    actual, expected = make_sparse(), make_sparse()
    call(dist.all_reduce, actual)
    dist.all_reduce(expected, group=gloo)
    assert actual.is_sparse
    assert_equal(actual.to_dense(), expected.to_dense())
    call(dist.all_reduce, mean := make_sparse(), ReduceOp.AVG)
    assert_equal(mean.to_dense(), expected.to_dense() / SIZE)
    with assert_fails("INVALID_ARGUMENT", "sparse tensors differ"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("count", [3, 100_000])
def test_coalesced_calls(rank, count):
    tensors = [torch.ones(count), torch.ones(2, count).T]
    dist.all_reduce_coalesced(tensors)
    assert all((tensor == SIZE).all() for tensor in tensors)

    outs = [[torch.zeros(count), torch.zeros(2)] for _ in range(SIZE)]
    dist.all_gather_coalesced(outs, [torch.ones(count) * rank, torch.ones(2) * -rank])
    assert [(first[-1], second[-1]) for first, second in outs] == [(0, 0), (1, -1), (2, -2)]


def test_empty_coalesced_call_does_not_block_later_calls():
    assert dist.group.WORLD.allreduce_coalesced([]).wait()
    dist.barrier()


def test_process_group_overloads(rank):
    world = dist.group.WORLD
    value, outs = torch.tensor([rank + 1.0]), list(torch.zeros(SIZE, 1))
    world.allgather(outs, value).wait()
    world.allreduce(value, ReduceOp.MAX).wait()
    assert world.allreduce([value]).get_future().wait() == [9]
    value += rank
    world.broadcast(value, root=1).wait()
    world.barrier().wait()
    assert (outs, value) == ([1, 2, 3], 10)


def test_method_names_of_earlier_pytorch_versions(rank):
    world = dist.group.WORLD
    own, concatenated = torch.tensor([rank + 1.0]), torch.zeros(SIZE)
    world._allgather_base(concatenated, own).wait()
    world._reduce_scatter_base(own, concatenated).wait()
    world.allgather_into_tensor_coalesced([concatenated], [own]).wait()
    world.reduce_scatter_tensor_coalesced([own], [concatenated]).wait()
    world.alltoall_base(concatenated, own.repeat(SIZE), [], []).wait()
    assert concatenated.tolist() == [9, 18, 27]


def test_list_length_and_tensor_sizes_are_checked(rank):
    singleton = dist.new_group([rank], use_local_synchronization=True)
    for collective in (dist.gather, dist.scatter):
        with assert_fails("INVALID_ARGUMENT", "each must have 2"):
            collective(torch.ones(2), [torch.ones(3)], rank, singleton)
    dist.scatter(out := torch.zeros(1 << 16), [torch.ones(1 << 16)], rank, singleton)
    assert out.all()
    with assert_fails("INVALID_ARGUMENT", "a list has 2 tensors, but the group has 3"):
        dist.all_gather([torch.ones(1)] * 2, torch.ones(1))


def test_functional_collectives(rank):
    world = dist.group.WORLD
    own = torch.full((SIZE,), rank + 1.0)
    assert functional.all_reduce(own, "avg", world).tolist() == [2] * SIZE
    assert functional.all_gather_single(own[:1], 0, world).tolist() == [1, 2, 3]
    assert functional.reduce_scatter_single(own, "sum", 0, world).tolist() == [6]
    assert functional.all_to_all_single(own, None, None, world).tolist() == [1, 2, 3]


def test_functional_collective_result_is_a_valid_argument(call):
    def start_all_reduce():
        return functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)

    call(dist.all_reduce, total := start_all_reduce())
    call(dist.all_gather, outs := [start_all_reduce() for _ in range(SIZE)], total)
    call(dist.reduce_scatter, out := start_all_reduce(), outs)
    assert out.tolist() == [27, 27]


def test_object_collectives(rank):
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}], 1)
    assert objects == [{"from": 1}]


@pytest.mark.parametrize("count", [4, 1 << 19])
def test_sends_and_receives(rank, count):
    next_rank, previous_rank = (rank + 1) % SIZE, (rank - 1) % SIZE
    own, out = torch.full((2, count), rank).T, torch.zeros(2, count, dtype=torch.int64).T
    operations = [
        dist.P2POp(dist.isend, own, next_rank),
        dist.P2POp(dist.irecv, out, previous_rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert (out == previous_rank).all()

    if rank == 0:
        assert {(dist.recv(out, tag=5), out[0, 0].item()) for _ in range(2)} == {(1, 1), (2, 2)}
    else:
        dist.send(own, 0, tag=5)


def test_subgroups(rank):
    pair, singleton = (dist.new_group(ranks, group_desc="some") for ranks in ([0, 2], [1]))
    own = singleton if rank == 1 else pair
    value = torch.tensor(rank + 1)
    dist.all_reduce(value, group=own)
    assert value == (2 if rank == 1 else 4)
    assert (own.name(), dist.get_backend(own), own.group_desc) == ("shoal", "shoal", "some")
    dist.destroy_process_group(own)
    dist.barrier()


def test_work_is_asynchronous_and_a_wait_can_time_out(rank):
    value = torch.ones(1)
    if rank == 0:
        work = dist.all_reduce(value, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0] + 1)
        with assert_fails("DEADLINE_EXCEEDED", "did not finish"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed() and not future.done()
        dist.send(torch.ones(1), 1)
        assert work.wait() and future.wait() == SIZE + 1
    else:
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        dist.all_reduce(value)


def test_a_callback_may_wait_for_another_collective():
    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    assert (
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(reduce_again).wait()
        == SIZE**2
    )


def test_failure_propagates_to_wait_and_to_the_future(rank):
    work = dist.all_reduce(torch.ones(rank + 1), async_op=True)
    with pytest.raises(RuntimeError, match="calls differ"):
        work.get_future().wait()
    with assert_fails("INVALID_ARGUMENT", "calls differ") as caught:
        work.wait()
    assert isinstance(caught.value, dist.DistBackendError)
    assert work.is_completed() and not work.is_success()


def test_barrier_completes_and_frees_unawaited_work(rank):
    outs = [torch.zeros(1) for _ in range(SIZE)]
    work = weakref.ref(dist.all_gather(outs, torch.tensor([rank + 1.0]), async_op=True))
    dist.barrier()
    assert outs == [1, 2, 3] and work() is None


def test_waiting_needs_no_python_thread():
    group = dist.new_group()
    before = threading.active_count()
    dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    assert threading.active_count() == before


def test_inference_tensors():
    with torch.inference_mode():
        value = torch.ones(2, 2).T
    dist.all_reduce(value, async_op=True).get_future().wait()
    assert (value == SIZE).all()


def test_monitored_barrier(rank):
    dist.monitored_barrier()
    group = dist.new_group()
    if rank == 0:
        with assert_fails("DEADLINE_EXCEEDED", r"ranks \[1, 2\]"):
            dist.monitored_barrier(group, timedelta(milliseconds=50))
    dist.barrier()


def test_errors_are_dist_errors(rank):
    with assert_fails("INVALID_ARGUMENT", "calls differ") as caught:
        dist.all_reduce(torch.ones(rank + 1))
    assert isinstance(caught.value, dist.DistBackendError)


def test_collectives_appear_in_the_profiler():
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(5))
        dist.broadcast(torch.ones(7), 0, async_op=True).wait()
    shapes = {event.name: event.input_shapes for event in profile.function_events}
    assert (shapes["shoal:all_reduce"], shapes["shoal:broadcast"]) == ([[5]], [[7]])
    assert {"c10d::allreduce_", "c10d::broadcast_", "shoal:wait"} <= set(shapes)


@pytest.mark.parametrize(("storage_bytes", "step"), [(0, 1), (0, 2), (8, 1), (8, 2)])
@pytest.mark.parametrize("count", [4, 1 << 16])
@pytest.mark.parametrize(
    "collective",
    [
        lambda tensor, _: dist.all_reduce(tensor),
        lambda tensor, _: dist.all_reduce(tensor, ReduceOp.PREMUL_SUM(2.0)),
        lambda tensor, _: dist.broadcast(tensor, 0),
        lambda tensor, valid: dist.all_gather([tensor] * SIZE, valid),
        lambda tensor, valid: dist.reduce_scatter(valid, [tensor] * SIZE),
    ],
)
def test_a_view_of_freed_storage_fails_the_call_on_all(
    rank, collective, count, storage_bytes, step
):
    view = torch.ones(1 + count * step)[1::step]
    if rank == 1:
        view.untyped_storage().resize_(storage_bytes)
    with assert_fails("INVALID_ARGUMENT", "freed|contiguous" if rank == 1 else "member 1"):
        collective(view, torch.ones(count))
    dist.barrier()


def reduce_blocking(value):
    dist.all_reduce(value)
    return value


def reduce_async(value):
    dist.all_reduce(value, async_op=True).wait()
    return value


def reduce_in_several_calls(value):
    dist.all_gather(outs := list(torch.zeros(SIZE, 1 << 16)), value.repeat(1 << 16))
    return sum(outs)


def reduce_sparse(value):
    dist.all_reduce(sparse := value.to_sparse())
    return sparse.to_dense()


def test_another_thread_may_send_during_a_collective_of_several_calls(rank):
    def send_during_collective():
        main_id = threading.main_thread().ident
        wait_until(
            lambda: sys._current_frames()[main_id].f_code.co_name.endswith("run_steps"),
            "the main thread is in the collective",
            TIMEOUT_SECONDS,
        )
        for peer in range(1, SIZE):
            dist.send(torch.ones(1), peer)

    sender = threading.Thread(target=send_during_collective)
    if rank == 0:
        sender.start()
    else:
        dist.recv(torch.zeros(1), 0)
    assert (reduce_in_several_calls(torch.ones(1)) == SIZE).all()
    if rank == 0:
        sender.join()


@pytest.mark.parametrize("uses_other_group", [False, True])
@pytest.mark.parametrize(
    "reduce", [reduce_blocking, reduce_async, reduce_in_several_calls, reduce_sparse]
)
def test_a_signal_handler_may_call_a_collective(rank, reduce, uses_other_group, gloo):
    """Rank 0's handler runs during `reduce`, and those of the other ranks after it."""
    handler_group = dist.new_group() if uses_other_group else None
    handler_sums = []

    def reduce_in_handler(*_):
        dist.all_reduce(value := torch.tensor([10]), group=handler_group)
        handler_sums.append(value.item())

    def on_timer(_, frame):
        # Two consecutive signals at one instruction of the backend mean that a call is blocked.
        location = frame, frame.f_lasti
        if location == locations[-1] and "shoal/torch" in frame.f_code.co_filename:
            dist.barrier(gloo)
            reduce_in_handler()
        else:
            locations.append(location)
            signal.setitimer(signal.ITIMER_REAL, 0.02)

    locations = [None]
    if rank == 0:
        signal.signal(signal.SIGALRM, on_timer)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
    else:
        dist.barrier(gloo)
    assert (reduce(torch.ones(1)) == SIZE).all()
    if rank != 0:
        reduce_in_handler()
    assert handler_sums == [10 * SIZE]


def test_a_signal_handler_may_run_between_the_calls_of_a_sparse_allreduce(rank):
    def raise_signal_once(frame, *_):
        if frame.f_code.co_name == "_get_entry_counts":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    value = torch.tensor([10])
    if rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: dist.all_reduce(value))
        sys.setprofile(raise_signal_once)
    assert (reduce_sparse(torch.ones(2)) == SIZE).all()
    if rank != 0:
        dist.all_reduce(value)
    assert value.item() == 10 * SIZE


def test_a_tensor_on_another_device_fails_the_call_on_all(call, rank):
    with pytest.raises(RuntimeError, match="on the device meta" if rank == 1 else "member 1"):
        call(dist.all_reduce, torch.ones(2, device="meta" if rank == 1 else "cpu"))


def make_freed_view():
    view = torch.ones(4)[1:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("make_tensor", "message"),
    [
        (lambda: torch.ones(2, 2).T, "not a dense, contiguous"),
        (lambda: torch.ones(1).expand(4), "not a dense, contiguous"),
        (lambda: torch.ones(2).to_sparse(), "not a dense, contiguous"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch._neg_view(torch.ones(2)), "negated"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), "unsupported"),
        (lambda: torch.ones(2).to_mkldnn(), "data"),
        (make_freed_view, "storage that was freed"),
    ],
)
def test_group_rejects_unsupported_tensors(make_tensor, message):
    with assert_fails("INVALID_ARGUMENT", message):
        dist.group.WORLD.group.allreduce(make_tensor())
