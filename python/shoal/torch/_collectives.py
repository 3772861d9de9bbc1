"""The collectives of the torch.distributed backend, over a group of fixed membership."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import Code, Driver, Error, Group, Request
from shoal._tensors import exceeds_storage
from shoal.torch import _lifecycle
from shoal.torch._device.collectives import DeviceCalls
from shoal.torch._sparse import plan_sparse_allreduce
from shoal.torch._staging import (
    Staging,
    concatenate,
    copy_if_aliased,
    get_element_counts,
    is_directly_usable,
    make_readable,
)
from shoal.torch._steps import Step, run_steps
from shoal.torch._work import COMPLETED_WORK, CallbackThread, Work, poll_until

if TYPE_CHECKING:
    from shoal._native import Calls, Op

# During a backward pass, an allreduce below this size runs synchronously. It is DDP's last bucket,
# so no computation is left to overlap, and the handoff to two threads costs more than the call.
_OVERLAPPED_BYTES_MIN = 1 << 20

# From this mean tensor size, one call per tensor is faster than copying a list into one buffer.
_SEPARATE_BYTES_MIN = 128 << 10

_RETAINED_SENDS_MIN = 4  # Finished sends are removed in batches, in amortized constant time.

_MONITORED_BARRIER_TAG = 1 << 32  # Greater than any tag that PyTorch can pass.

_OPS: "dict[int, Op]" = {
    dist.ReduceOp.PREMUL_SUM.value: "sum",
    dist.ReduceOp.AVG.value: "avg",
    dist.ReduceOp.PRODUCT.value: "product",
    dist.ReduceOp.MIN.value: "min",
    dist.ReduceOp.MAX.value: "max",
    dist.ReduceOp.BAND.value: "and",
    dist.ReduceOp.BOR.value: "or",
    dist.ReduceOp.BXOR.value: "xor",
}
_BOOL_OPS: "dict[Op, Op]" = {"sum": "or", "product": "and"}
_BOOL = torch.bool
_SUM = dist.ReduceOp.SUM
_PREMUL_SUM = dist.ReduceOp.PREMUL_SUM.value

# PyTorch does not export the classes of a call's options under one name in all versions.
Options = Any
_DEFAULTS: Options = dist.AllreduceOptions()
_ROOTED_DEFAULTS: Options = dist.ReduceOptions()


def _get_operand(tensor: Tensor, options: Options) -> "tuple[Tensor, Op]":
    """Returns this member's input to a reduction, and the Shoal op."""
    reduce_op = options.reduceOp
    # Reading `op` takes longer than this comparison.
    if reduce_op == _SUM:
        return tensor, "or" if tensor.dtype is _BOOL else "sum"
    kind = reduce_op.op.value
    if kind == _PREMUL_SUM and (tensor.is_sparse or not exceeds_storage(tensor)):
        tensor = tensor.detach().clone().mul_(reduce_op.factor)
    op = _OPS[kind]
    return tensor, _BOOL_OPS.get(op, op) if tensor.dtype is torch.bool else op


def _are_large(tensors: Sequence[Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors) >= _SEPARATE_BYTES_MIN * len(tensors)


def _rows_to_element_counts(tensor: Tensor, row_counts: Sequence[int]) -> list[int] | None:
    row_elements = math.prod(tensor.shape[1:])
    return [count * row_elements for count in row_counts] or None


class Collectives:
    """The calls of torch.distributed on a shoal.Group, with the signatures of PyTorch's Backend.

    Each collective issues its calls on `_select_api(opts)`, and passes their results (Outcomes or
    Requests) to `_make_work`.
    """

    def __init__(self, group: Group, driver: Driver | None) -> None:
        """Takes ownership of `group`, and of the `driver` that this rank hosts for it."""
        self.group = group
        self.device_calls = DeviceCalls(group)
        self._driver = driver
        self._async_api = group.start
        self._pending_work: dict[int, Work] = {}
        self._sends: list[Request] = []  # Includes all that are unfinished.
        self._send_count_max = 0
        self._callback_thread = CallbackThread()
        _lifecycle.register(self, driver)

    # ---- Issuing calls ----

    def _select_api(self, options: Options) -> "Calls[Any]":
        return self._async_api if options.asyncOp else self.group

    def _make_work(self, results: list[Any], outputs: Sequence[Tensor], staging: Staging) -> Work:
        if not results:
            return Work()
        if type(results[0]) is not Request:
            staging.copy_back()
            return COMPLETED_WORK
        self._reap_completed()
        work = Work(outputs, results, staging, self._callback_thread)
        self._pending_work[id(work)] = work
        work.on_finish = partial(self._pending_work.pop, id(work), None)
        return work

    def _reap_completed(self) -> None:
        """Finishes and releases completed Work objects that no caller has waited for."""
        while self._pending_work:
            try:
                oldest = next(iter(self._pending_work.values()))
            except (StopIteration, RuntimeError):  # Another thread removed an entry.
                continue
            if not oldest.is_completed():
                return

    def _check_list(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.group.size:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"a list has {len(tensors)} tensors, but the group has {self.group.size} members",
            )
        return tensors

    def _get_root_blocks(
        self, lists: list[list[Tensor]], own: Tensor, root: int
    ) -> Sequence[Tensor]:
        """Returns the root's tensor list for gather or scatter, or [] on other ranks.

        As with Gloo, all blocks must have the size of `own`, from which other ranks infer it.
        """
        if root != self.group.rank:
            return []
        counts = get_element_counts(self._check_list(lists[0]))
        if set(counts) != {own.numel()}:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"the tensors of the list have {counts} elements, and each must have {own.numel()}",
            )
        return lists[0]

    def _split_by_rank(
        self, own: Tensor, blocks: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        """Splits a collective on a list into one call per rank, with all other blocks empty.

        Yields (this member's single tensor, the block of that rank, counts) for each call.
        """
        empty = own.new_empty(0)
        for rank, block in enumerate(blocks or [empty] * self.group.size):
            counts = [0] * self.group.size
            counts[rank] = block.numel()
            yield own if rank == self.group.rank else empty, block, counts

    # The calls of a split list run in rank order, and the single tensor may alias a tensor of the
    # list. So calls before this member's own may overwrite its single input, and its own call may
    # overwrite the inputs of later calls. These two methods copy the inputs at risk.

    def _protect_single_input(self, tensor: Tensor, outputs: Sequence[Tensor]) -> Tensor:
        return copy_if_aliased(tensor, outputs[: self.group.rank])

    def _protect_list_inputs(self, blocks: Sequence[Tensor], out: Tensor) -> list[Tensor]:
        own = self.group.rank
        return [
            copy_if_aliased(block, [out] if rank > own else []) for rank, block in enumerate(blocks)
        ]

    # ---- Reductions ----

    def allreduce(self, tensors: list[Tensor], opts: Options) -> Work:
        (tensor,) = tensors
        is_blocking = not opts.asyncOp
        if is_directly_usable(tensor) and (
            is_blocking
            or (tensor.nbytes < _OVERLAPPED_BYTES_MIN and torch._C._current_graph_task_id() >= 0)
        ):
            data, op = _get_operand(tensor, opts)
            self.group.allreduce(data, op, tensor)
            return COMPLETED_WORK if is_blocking else Work(tensors)
        if tensor.is_sparse:
            run_steps(plan_sparse_allreduce(self.group, *_get_operand(tensor, opts), tensor))
            return Work(tensors)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = _DEFAULTS) -> Work:
        staging = Staging()
        if len(tensors) > 1 and not _are_large(tensors) and len({t.dtype for t in tensors}) == 1:
            outs = [staging.make_flat_output(tensors, concatenate(tensors))]
        else:
            outs = [staging.make_writable(tensor) for tensor in tensors]
        calls = self._select_api(opts)
        steps = [partial(calls.allreduce, *_get_operand(out, opts), out) for out in outs]
        return self._make_work(run_steps(steps), tensors, staging)

    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        (tensor,) = tensors
        staging = Staging()
        root = opts.rootRank
        out = staging.make_writable(tensor) if root == self.group.rank else make_readable(tensor)
        data, op = _get_operand(out, opts)
        return self._make_work(
            [self._select_api(opts).reduce(data, root, op, out)], tensors, staging
        )

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options
    ) -> Work:
        (output,), (blocks,) = outputs, inputs
        staging = Staging()
        out = staging.make_writable(output)
        calls = self._select_api(opts)
        if _are_large(self._check_list(blocks)):
            operands = (
                _get_operand(block, opts) for block in self._protect_list_inputs(blocks, out)
            )
            results = run_steps(
                [
                    partial(calls.reduce, data, rank, op, out)
                    for rank, (data, op) in enumerate(operands)
                ]
            )
        else:
            data, op = _get_operand(concatenate(blocks), opts)
            results = [calls.reduce_scatter(data, out, op, get_element_counts(blocks))]
        return self._make_work(results, outputs, staging)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _DEFAULTS
    ) -> Work:
        staging = Staging()
        calls = self._select_api(opts)
        steps = []
        for output, tensor in zip(outputs, inputs, strict=True):
            data, op = _get_operand(make_readable(tensor), opts)
            steps.append(partial(calls.reduce_scatter, data, staging.make_writable(output), op))
        return self._make_work(run_steps(steps), outputs, staging)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Options = _DEFAULTS
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    # ---- Collectives that only move data ----

    def barrier(self, opts: Options) -> Work:
        seconds = opts.timeout.total_seconds()  # Negative when it is not set.
        if seconds > 0:
            request = self._async_api.barrier()
            if not opts.asyncOp and not poll_until(request.done, seconds):
                self.group.abort()
                raise Error(Code.DEADLINE_EXCEEDED, f"the barrier timed out after {opts.timeout}")
            return self._make_work([request], [], Staging())
        work = self._make_work([self._select_api(opts).barrier()], [], Staging())
        self._reap_completed()
        return work

    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work:
        (tensor,) = tensors
        staging = Staging()
        root = opts.rootRank
        data = make_readable(tensor) if root == self.group.rank else staging.make_writable(tensor)
        return self._make_work([self._select_api(opts).broadcast(data, root)], tensors, staging)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        staging = Staging()
        calls = self._select_api(opts)
        steps = []
        for blocks, tensor in zip(outputs, inputs, strict=True):
            data = make_readable(tensor)
            if _are_large(self._check_list(blocks)):
                steps += [
                    partial(calls.allgather, own, staging.make_writable(block), counts)
                    for own, block, counts in self._split_by_rank(
                        self._protect_single_input(data, blocks), blocks
                    )
                ]
            else:
                out = staging.make_flat_output(blocks)
                steps.append(partial(calls.allgather, data, out, get_element_counts(blocks)))
        results = run_steps(steps)
        return self._make_work(results, [block for blocks in outputs for block in blocks], staging)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = _DEFAULTS
    ) -> Work:
        """Unlike in allgather, `outputs` has one list per rank instead of one per input."""
        by_input = [list(blocks) for blocks in zip(*outputs, strict=True)]
        return self.allgather(by_input, inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _DEFAULTS
    ) -> Work:
        staging = Staging()
        calls = self._select_api(opts)
        steps = [
            partial(calls.allgather, make_readable(tensor), staging.make_writable(output))
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._make_work(run_steps(steps), outputs, staging)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options = _DEFAULTS) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        (tensor,) = inputs
        staging = Staging()
        calls, root, data = self._select_api(opts), opts.rootRank, make_readable(tensor)
        blocks = self._get_root_blocks(outputs, tensor, root)
        if not _are_large(inputs):
            out = staging.make_flat_output(blocks) if blocks else None
            return self._make_work([calls.gather(data, out, root)], blocks, staging)
        steps = [
            partial(calls.gather, own, staging.make_writable(block), root, counts)
            for own, block, counts in self._split_by_rank(
                self._protect_single_input(data, blocks), blocks
            )
        ]
        return self._make_work(run_steps(steps), blocks, staging)

    def gather_single(
        self, output: Tensor, tensor: Tensor, opts: Options = _ROOTED_DEFAULTS
    ) -> Work:
        staging = Staging()
        result = self._select_api(opts).gather(
            make_readable(tensor), staging.make_writable(output), opts.rootRank
        )
        return self._make_work([result], [output], staging)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work:
        (output,) = outputs
        staging = Staging()
        calls, root, out = self._select_api(opts), opts.rootRank, staging.make_writable(output)
        blocks = self._get_root_blocks(inputs, output, root)
        if not _are_large(outputs):
            data = concatenate(blocks) if blocks else None
            return self._make_work([calls.scatter(data, out, root)], outputs, staging)
        steps = [
            partial(calls.scatter, block, own, root, counts)
            for own, block, counts in self._split_by_rank(
                out, self._protect_list_inputs(blocks, out)
            )
        ]
        return self._make_work(run_steps(steps), outputs, staging)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _DEFAULTS
    ) -> Work:
        staging = Staging()
        data = concatenate(self._check_list(inputs))
        out = staging.make_flat_output(self._check_list(outputs))
        result = self._select_api(opts).alltoall(
            data, out, get_element_counts(inputs), get_element_counts(outputs)
        )
        return self._make_work([result], outputs, staging)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Options,
    ) -> Work:
        staging = Staging()
        result = self._select_api(opts).alltoall(
            make_readable(tensor),
            staging.make_writable(output),
            _rows_to_element_counts(tensor, input_rows),
            _rows_to_element_counts(output, output_rows),
        )
        return self._make_work([result], [output], staging)

    # ---- Point-to-point ----

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        (tensor,) = tensors
        request = self._async_api.send(make_readable(tensor), peer, tag)
        if len(self._sends) >= self._send_count_max:
            self._sends = [send for send in self._sends if not send.done()]
            self._send_count_max = 2 * len(self._sends) + _RETAINED_SENDS_MIN
        self._sends.append(request)
        return Work(tensors, [request])

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        (tensor,) = tensors
        staging = Staging()
        request = self._async_api.receive(staging.make_writable(tensor), peer, tag)
        return Work(tensors, [request], staging)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """A barrier in which rank 0 reports all late ranks, regardless of `wait_all_ranks`."""
        check_in: Step = (
            partial(self._wait_for_all_ranks, timeout)
            if self.group.rank == 0
            else partial(self.group.send, b"", 0, _MONITORED_BARRIER_TAG)
        )
        run_steps([check_in, self.group.barrier])

    def _wait_for_all_ranks(self, timeout: timedelta) -> None:
        ranks = range(1, self.group.size)
        receives = [
            self._async_api.receive(bytearray(), rank, _MONITORED_BARRIER_TAG) for rank in ranks
        ]
        if not poll_until(
            lambda: all(receive.done() for receive in receives), timeout.total_seconds()
        ):
            late_ranks = [rank for rank in ranks if not receives[rank - 1].done()]
            self.group.abort()
            raise Error(
                Code.DEADLINE_EXCEEDED, f"ranks {late_ranks} did not reach the barrier in {timeout}"
            )
        for receive in receives:
            receive.wait()

    # ---- Lifecycle ----

    def set_timeout(self, seconds: float) -> None:
        self.group.set_timeout(seconds)
        self.device_calls.set_timeout(seconds)

    def abort(self) -> None:
        self.device_calls.close(is_graceful=False)
        self.group.abort()
        self._release_resources()

    def shut_down(self) -> None:
        """Waits for the collectives in progress, as Gloo does, and then leaves the group."""
        self.device_calls.close(is_graceful=True)
        for work in list(self._pending_work.values()):
            with contextlib.suppress(Error):
                work.wait()
        sends, self._sends = self._sends, []
        _lifecycle.close_group(self.group, may_block=not all(send.done() for send in sends))
        self._release_resources()

    def _release_resources(self) -> None:
        self._callback_thread.stop()
        driver, self._driver = self._driver, None
        if driver is not None:
            _lifecycle.close_driver(driver)
