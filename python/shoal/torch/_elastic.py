"""The step protocol of elastic training.

A step begins with `sync`, which admits joining members, and ends with `commit`. It is applied only
if the view is the same at both. All surviving members see the same outcomes, so they all make the
same decision.
"""

import array
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shoal import Code, Error, Group
from shoal.torch._buffers import Buffers
from shoal.torch._checkpointer import Checkpointer, CheckpointOptions
from shoal.torch._data.data_pass import DataPass, is_batched
from shoal.torch._data.exchange import ViewChangedError
from shoal.torch._data.step import Batch, Partition, assign_batches, get_size_max, split_batch
from shoal.torch._data.workers import protect_helper_processes
from shoal.torch._embedding import TableGradients
from shoal.torch._gradients import Gradients
from shoal.torch._membership import Membership
from shoal.torch._progress import Progress
from shoal.torch._state import State, Stateful
from shoal.torch._step_collectives import create_communication, get_model_device
from shoal.torch._transfer import StateTransfer
from shoal.torch._warm_up import initialize_scalers, warm_up_member


class Elastic:
    """Joins the job's group, and loads `model`, `optimizer` and `others` from a live member.

    `others` are schedulers and anything else that has state_dict and load_state_dict.

    `warm_up` runs before joining, so that no member waits while this one compiles its model. It
    should make a forward and a backward pass, which leave the model's state unchanged.

    With `checkpoint_directory`, the job resumes from the newest checkpoint there. It saves one
    every `checkpoint_steps` steps or `checkpoint_seconds` (by default 300 s), when it is preempted
    and when training ends, and keeps the newest `checkpoint_keep`, or all if that is None.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        *others: Stateful,
        progress: Progress | None = None,
        group: Group | None = None,
        warm_up: Callable[[], object] | None = None,
        checkpoint_directory: str | os.PathLike[str] | None = None,
        checkpoint_steps: int | None = None,
        checkpoint_seconds: float | None = None,
        checkpoint_keep: int | None = 3,
    ) -> None:
        self._parameters = list(model.parameters())
        _check_parameters(self._parameters, optimizer)
        device = get_model_device(self._parameters)
        options = CheckpointOptions(
            checkpoint_directory, checkpoint_steps, checkpoint_seconds, checkpoint_keep
        )
        self._table_gradients = TableGradients(model, others)
        if checkpoint_directory is not None and warm_up is not None:
            protect_helper_processes()  # warm_up may start a loader's workers.
        warm_up_member(model, optimizer, warm_up)
        initialize_scalers(others, device)
        self.progress = progress or Progress()
        state = State(model, [self.progress, optimizer, *others])
        checkpointer = None if checkpoint_directory is None else Checkpointer(state, options)

        # From here on, the other members wait for this one.
        self.group = group or _join_job()
        self._owns_group = group is None
        self._collectives, transport = create_communication(self.group, device)
        self._buffers = Buffers(self._collectives, model)
        self._trainable: list[bool] = []
        self._gradients = Gradients(self._collectives, [])
        self._step_epoch: int | None = None  # The group's epoch while a step is open.
        self._position_after_step: dict[str, Any] = {}
        self._step_hook = optimizer.register_step_pre_hook(self._check_committed)

        transfer = StateTransfer(self.group, state, transport)
        self._membership = Membership(self.group, self.progress, transfer, checkpointer)
        self._membership.join()

    def request_checkpoint(self) -> None:
        """Saves a checkpoint at the next step boundary. Any member may call it."""
        self._membership.request_checkpoint()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._step_hook.remove()
        self._table_gradients.detach()
        self._gradients.detach()
        with contextlib.ExitStack() as stack:
            if self._owns_group:
                stack.callback(self.group.__exit__, *exception)
            stack.callback(self._collectives.close)
            # close() in a `finally` clause is not told of the exception.
            has_failed = any(exception) or sys.exception() is not None
            self._membership.close(is_state_complete=self._step_epoch is None and not has_failed)

    # ---- Loops ----

    def epochs(self, count: int) -> Iterator[int]:
        """Like range(count), but starts at the epoch that the job has reached."""
        while (epoch := self.progress.epoch) < count:
            try:
                yield epoch
            except GeneratorExit:  # The program has left the loop, so no step boundary follows.
                self._membership.release_signals()
                raise
            if self.progress.epoch == epoch:
                self._end_epoch()
        self._membership.end_training()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """For each remaining batch of the epoch, opens a step and yields this member's part."""
        if not is_batched(loader):
            raise Error(
                Code.INVALID_ARGUMENT,
                "batches() splits each batch among the members, so loader must be a DataLoader "
                "with a batch_size or a batch_sampler: use steps() for whole batches",
            )
        for (batch,) in self._iterate_steps(loader, split_batch, 1):
            yield batch.data

    def steps(self, loader: Iterable[Any], batch_count: int | None = None) -> Iterator[list[Batch]]:
        """Opens each remaining step of the epoch, and yields this member's batches, if any.

        A step has `batch_count` whole batches on all members together, by default `size_max`.
        """
        if batch_count is not None and batch_count < 1:
            raise Error(
                Code.INVALID_ARGUMENT, f"batch_count is {batch_count}, and must be positive"
            )
        return self._iterate_steps(loader, assign_batches, batch_count or self.size_max)

    @property
    def size_max(self) -> int:
        """The job's maximum number of members, or 1 outside `shoal run`."""
        return get_size_max()

    def _iterate_steps(
        self, loader: Iterable[Any], partition: Partition, batch_count: int
    ) -> Iterator[list[Batch]]:
        data_pass = DataPass(loader, partition, batch_count, self.group, self.progress)
        while not data_pass.is_known_end():
            self.sync()
            try:
                step = data_pass.read_step()
            except ViewChangedError:
                self._cancel_step()
                continue
            if step is None:
                self._cancel_step()
                break
            self._gradients.weight = step.weight
            if partition is assign_batches and step.batch_count < self.group.size:
                self._gradients.has_idle_member = True
            self._position_after_step = step.position
            yield step.batches
        self._check_committed()
        self._end_epoch()

    def _end_epoch(self) -> None:
        self.progress.epoch += 1
        self.progress.batch = 0

    # ---- Steps ----

    def sync(self) -> None:
        """Opens a step, as `batches` does. Admits joining members, so rank and size may change."""
        self._check_committed()
        self._membership.begin_step()
        while not self._collectives.connect():
            self._membership.begin_step()
        self._step_epoch = self.group.epoch
        self._position_after_step = {}
        self._buffers.save_snapshot()
        self._table_gradients.discard()

        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:
            self._trainable = trainable
            self._gradients.detach()
            self._gradients = Gradients(
                self._collectives, [p for p in self._parameters if p.requires_grad]
            )
        self._gradients.weight = 1 / self.group.size
        self._gradients.overlaps_backward = True
        self._gradients.has_idle_member = False

    def weigh(self, sample_count: float) -> None:
        """Sets the number of samples, or tokens, that this member's loss is the mean over.

        All members must call it, between sync and backward. By default members have equal weights
        or, in `batches`, weights proportional to their shard sizes.
        """
        if self._step_epoch is None or self._gradients.has_ready_gradients:
            raise Error(
                Code.FAILED_PRECONDITION, "weigh() must be called between sync and backward"
            )
        if not 0 <= sample_count < math.inf:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"sample_count is {sample_count}, and must be finite and >= 0",
            )
        totals = array.array("d", [sample_count, sample_count == 0])
        self.group.allreduce(totals)
        total_count, idle_count = totals
        self._gradients.weight = float(sample_count) / total_count if sample_count else 0
        self._gradients.has_idle_member |= idle_count > 0

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulates gradients locally. Use it for all but the last backward pass of a step."""
        gradients = self._gradients
        previous, gradients.overlaps_backward = gradients.overlaps_backward, False
        try:
            yield
        finally:
            gradients.overlaps_backward = previous

    def commit(self, *, on_reduced: Callable[[], object] | None = None) -> bool:
        """Ends the step, and returns whether to apply it.

        If True, the gradients are the mean over all samples of the step. If False, a member was
        lost: the gradients are None, the buffers are restored, and the batch will be repeated.

        `on_reduced` may call collectives after the gradients', as part of the step.
        """
        epoch = self._step_epoch
        if epoch is None:
            raise Error(Code.FAILED_PRECONDITION, "there is no open step to commit")
        self._step_epoch = None
        self._gradients.overlaps_backward = False
        self._gradients.reduce()
        self._buffers.broadcast()
        self._collectives.finish()
        if self.group.epoch == epoch and on_reduced is not None:
            on_reduced()
        if self.group.epoch != epoch:
            self._gradients.discard()
            self._table_gradients.discard()
            self._buffers.restore_snapshot()
            return False
        self._gradients.assign_gradients()
        self._buffers.assign_received()
        self._table_gradients.send(self._gradients.weight)
        self.progress.step += 1
        self.progress.batch += 1
        self.progress.data |= self._position_after_step
        return True

    def _cancel_step(self) -> None:
        """Ends a step that has computed nothing."""
        self._step_epoch = None
        self._gradients.overlaps_backward = False

    def _check_committed(self, *_hook_arguments: object) -> None:
        if self._step_epoch is not None:
            raise Error(
                Code.FAILED_PRECONDITION,
                "a step is open: after backward, write `if elastic.commit(): optimizer.step()`",
            )


def _join_job() -> Group:
    if "SHOAL_DRIVER" not in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise Error(
            Code.FAILED_PRECONDITION,
            "WORLD_SIZE is set but SHOAL_DRIVER is not, so each process would train alone: start "
            "them with `shoal run`, or pass a group to Elastic",
        )
    return Group()


def _check_parameters(parameters: list[Any], optimizer: Optimizer) -> None:
    model_parameters = set(parameters)
    if any(p not in model_parameters for group in optimizer.param_groups for p in group["params"]):
        raise Error(
            Code.INVALID_ARGUMENT,
            "the optimizer has parameters that are not the model's, and would not be synchronized",
        )
