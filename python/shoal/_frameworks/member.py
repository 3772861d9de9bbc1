"""A framework's process as a member of the job.

Collectives here outlast the loss of a member: they are repeated until one completes with no loss.
That also tells the driver that the survivors have taken over the lost member's work.
"""

import array
import contextlib
import itertools
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.nn import Module
from torch.optim import Optimizer

from shoal import Code, Error, Group
from shoal._frameworks.batches import (
    GlobalBatches,
    MicroBatch,
    Step,
    seed_generators,
    sum_global_batches,
)
from shoal._frameworks.run import Run
from shoal.torch import Batch, Elastic, Progress
from shoal.torch._data.exchange import serialize
from shoal.torch._preemption import Preemption
from shoal.torch._state import Stateful

# The process that has trained in the job. A forked child has not.
_joined_pid: int | None = None


def get_initial_rank() -> int:
    """Returns the rank to assume before joining. It is 0 only in the first attempt of rank 0."""
    if "SHOAL_DRIVER" not in os.environ:
        return 0
    is_replacement = os.environ.get("SHOAL_ATTEMPT", "0") != "0"
    return max(int(os.environ.get("RANK", "0")), int(is_replacement))


def get_device_index(device_count: int) -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % device_count


class _PreemptibleElastic(Elastic):
    """Answers termination signals with the framework's own checkpoints."""

    def __init__(
        self, model: Module, optimizer: Optimizer, *others: Stateful, save: Callable[[], None]
    ) -> None:
        super().__init__(model, optimizer, *others)
        self.preemption = Preemption(self.group)
        self._save = save
        self._is_first_step = True
        self._owns_group = False  # Evaluation and saves use it after training, until the exit.

    def sync(self) -> None:
        if self._is_first_step:  # The other members have already passed this boundary.
            self._is_first_step = False
            super().sync()
            return
        self.preemption.handle_requests(lambda _blocking: self._save())
        with self.preemption.stop_immediately(lambda _blocking: self._save()):
            super().sync()


class Member:
    """Joins the job, and receives `model`, `optimizer`, `run` and `others` from rank 0.

    `save` writes a checkpoint on preemption, with no collective. `on_view` is called with this
    member's rank whenever that may have changed.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        run: Run,
        others: Iterable[Stateful],
        *,
        save: Callable[[], None],
        on_view: Callable[[int], None],
    ) -> None:
        global _joined_pid
        if _joined_pid == os.getpid() and "SHOAL_DRIVER" in os.environ:
            raise Error(
                Code.FAILED_PRECONDITION,
                "this process has already trained, and a joining member could not tell the two "
                "runs apart: start a job for each run",
            )
        _joined_pid = os.getpid()
        self.run = run
        self._on_view = on_view
        self._elastic = _PreemptibleElastic(model, optimizer, run, *others, save=save)
        self.group: Group = self._elastic.group
        self.progress: Progress = self._elastic.progress
        self.is_joining = run.is_started

    # ---- Lifetime ----

    @contextlib.contextmanager
    def train(
        self, find_checkpoint: Callable[[], str | None], load_checkpoint: Callable[[str], None]
    ) -> Iterator[None]:
        """Resumes unless a live member had the state, and handles signals during the block.

        Rank 0 calls `find_checkpoint`, and all members load what it returns.
        """
        preemption = self._elastic.preemption
        try:
            if not self.is_joining:
                self._resume(find_checkpoint, load_checkpoint)
            self.run.is_started = True
            self.group.set_resumable(True)
            self._on_view(self.group.rank)
            preemption.install()
            yield
        except BaseException:
            if self.group.is_elastic:
                self.group.abort()  # The others need not wait for this process to end.
            raise
        finally:
            preemption.restore()
            self._elastic.close()
        preemption.exit_if_stop_requested()

    def _resume(
        self, find_checkpoint: Callable[[], str | None], load_checkpoint: Callable[[str], None]
    ) -> None:
        try:
            if (path := self.compute_on_rank_zero(find_checkpoint)) is not None:
                load_checkpoint(path)
            elif self.group.must_resume:
                raise Error(Code.DATA_LOSS, "all members were lost before a checkpoint was saved")
        except Exception:
            self.group.set_resumable(False)  # A restart would fail in the same way.
            raise

    # ---- Steps ----

    def iterate_steps(
        self,
        loader: GlobalBatches,
        accumulation: int,
        *,
        global_batch_limit: float = math.inf,
        count_items: Callable[[list[Any]], float] = lambda _batches: 0,
    ) -> Iterator[Step]:
        """Opens each remaining step of the epoch. After a failed `commit`, the same comes again.

        The epoch ends after `global_batch_limit` global batches. `count_items` counts the tokens,
        or whatever else the loss is normalized by, in a list of batches.
        """
        epoch = self.progress.epoch
        for batches in self._elastic.steps(loader.loader, loader.worker_count * accumulation):
            self._on_view(self.group.rank)
            view = self.group.epoch
            remaining_count = global_batch_limit - self.progress.batch * accumulation
            step = self._plan_step(batches, loader, accumulation, remaining_count, count_items)
            if self.group.epoch != view:
                self.cancel_step()
            elif step is None:
                self.cancel_step()
                break
            else:
                yield step
        self.end_epoch(epoch)

    def _plan_step(
        self,
        batches: list[Batch],
        loader: GlobalBatches,
        accumulation: int,
        global_batch_count_max: float,
        count_items: Callable[[list[Any]], float],
    ) -> Step | None:
        """Returns None if all batches are dropped. The result is void if a member is lost."""
        sample_counts = array.array("d", [0] * loader.worker_count * accumulation)
        for batch in batches:
            sample_counts[batch.index] = batch.sample_count
        if self.group.allreduce(sample_counts).lost:
            return None
        totals = sum_global_batches(sample_counts, loader, global_batch_count_max)
        if not totals:
            return None
        own_batches = [
            MicroBatch(batch.data, batch.index, index, batch.sample_count / totals[index])
            for batch in batches
            if (index := batch.index // loader.worker_count) < len(totals)
        ]
        own_item_count = count_items([batch.data for batch in own_batches]) if own_batches else 0
        counts = array.array("d", [own_item_count, not own_batches])
        self.group.allreduce(counts)
        item_count, idle_count = counts
        if idle_count:
            # Hooks and gradient scalers expect a batch and a backward pass on every member.
            is_sender = bool(own_batches) and own_batches[0].step_index == 0
            shared = self.gather_objects({0: own_batches[0].data} if is_sender else {}, 1)
            own_batches = own_batches or [MicroBatch(shared.get(0), 0, 0, 1.0, is_padding=True)]
        step = Step(own_batches, len(totals), item_count)
        self._elastic.weigh(step.weight)
        return step

    @contextlib.contextmanager
    def run_micro_batch(self, batch: MicroBatch, *, is_last: bool) -> Iterator[None]:
        """The context of a forward and backward pass. Only the last starts the reduction."""
        self.seed_batch(batch)
        with contextlib.nullcontext() if is_last else self._elastic.no_sync():
            yield

    def seed_batch(self, batch: MicroBatch, stream_index: int = 0) -> None:
        """Makes dropout and other randomness independent of which member runs `batch`."""
        seed_generators(self.run.seed, self.progress.step, 1 + batch.step_index, stream_index)

    def commit(self, results: Any) -> list[Any] | None:
        """Ends the step. Returns the `results` of each member, or None if the step is discarded."""
        gathered: dict[int, Any] = {}

        def gather_results() -> None:
            gathered.update(self.gather_objects({self.group.rank: results}, self.group.size))

        is_applied = self._elastic.commit(on_reduced=gather_results)
        seed_generators(self.run.seed, self.progress.step)  # The same on all members again.
        return list(gathered.values()) if is_applied else None

    def cancel_step(self) -> None:
        """Ends a step before any backward pass."""
        self._elastic._cancel_step()

    def end_epoch(self, epoch: int) -> None:
        """Skips what remains of `epoch`."""
        self.progress.epoch, self.progress.batch = epoch + 1, 0

    # ---- Collectives ----

    def allreduce(self, values: np.ndarray[Any, Any], op: Any = "sum") -> np.ndarray[Any, Any]:
        """Returns the reduction of the surviving members' `values`."""
        result = np.empty_like(values)
        view = self.group.epoch
        while self.group.allreduce(values, op, out=result).lost:
            pass
        if self.group.epoch != view:
            self._on_view(self.group.rank)
        return result

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Returns whether each flag is set on any member."""
        return [bool(flag) for flag in self.allreduce(np.array(flags, np.uint8), "or")]

    def gather_objects(self, values: Mapping[int, Any], key_count: int) -> dict[int, Any]:
        """Merges the members' `values`, whose keys are distinct and below `key_count`.

        The result is ordered by key. It is empty if a member is lost during the call.
        """
        view = self.group.epoch
        blocks = {key: serialize(value) for key, value in values.items()}
        sizes = self.allreduce(np.array([len(blocks.get(key, b"")) for key in range(key_count)]))
        offsets = [0, *itertools.accumulate(sizes.tolist())]
        contents = np.zeros(offsets[-1], np.uint8)
        for key, block in blocks.items():
            contents[offsets[key] : offsets[key + 1]] = np.frombuffer(block, np.uint8)
        contents = self.allreduce(contents, "or")
        if self.group.epoch != view:
            return {}
        # Unpickling is safe: the sender runs the same program, and has the job's secret.
        return {
            key: values[key] if key in values else pickle.loads(contents[start:stop].data)
            for key, (start, stop) in enumerate(itertools.pairwise(offsets))
            if stop > start
        }

    def compute_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Returns the result of `function` on rank 0, or on its successor if rank 0 is lost."""
        values: dict[int, Result] = {}
        while True:
            if self.group.rank == 0 and not values:
                self._on_view(0)
                values = {0: function()}
            if gathered := self.gather_objects(values, 1):
                result: Result = gathered[0]
                return result

    def run_on_rank_zero(self, function: Callable[[], object]) -> None:
        """Runs `function` on rank 0, and again on its successor if rank 0 is lost meanwhile."""
        while True:
            if is_rank_zero := self.group.rank == 0:
                self._on_view(0)
                function()
            if self.reduce_any(is_rank_zero)[0]:
                return

    def skip_solitary_calls(self) -> None:
        """Matches the calls of `run_on_rank_zero` that the program has made only on rank 0."""
        while self.reduce_any(False)[0]:
            pass
