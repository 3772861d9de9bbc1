"""What a member does outside its steps: it joins or resumes, admits others, saves, and stops."""

import functools

from shoal import Code, Error, Group
from shoal.torch._agreement import gather_values
from shoal.torch._checkpointer import Checkpointer
from shoal.torch._preemption import Preemption
from shoal.torch._progress import Progress
from shoal.torch._transfer import StateTransfer

_STATE_LOST_MESSAGE = "every member that held the state was lost before it was copied"


class Membership:
    """Without a `checkpointer` it handles no signals, and adds no collective to a step."""

    def __init__(
        self,
        group: Group,
        progress: Progress,
        transfer: StateTransfer,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._group = group
        self._progress = progress
        self._transfer = transfer
        self._checkpointer = checkpointer
        self._preemption = Preemption(group)
        # The (step, epoch) at which this member joined, until it begins its first step.
        self._initial_position: tuple[int, int] | None = None

    def join(self) -> None:
        """Obtains the state from a live member, or else from the newest checkpoint."""
        is_joining = self._group.member in self._group.sync().joined
        checksums = None if is_joining else self._transfer.compute_checksums()
        self._transfer.receive_initial_state(
            functools.partial(self._provide_initial_state, checksums)
        )
        self._initial_position = self._progress.step, self._progress.epoch
        if self._checkpointer is not None:
            self._group.set_resumable(True)
            self._preemption.install()

    def begin_step(self) -> None:
        """Saves or stops if that is due, and admits joining members."""
        if self._initial_position is not None:
            # The existing members have already passed this boundary, to admit this one.
            (step, epoch), self._initial_position = self._initial_position, None
            if self._progress.epoch == epoch:
                self._transfer.restore_loaded_state(functools.partial(self._reload_state, step))
            self._transfer.release_loaded_state()
        elif self._sync_group():
            self._transfer.send_to_joiners()

    def request_checkpoint(self) -> None:
        if self._checkpointer is None:
            raise Error(
                Code.FAILED_PRECONDITION, "request_checkpoint() requires checkpoint_directory"
            )
        self._preemption.request_save()

    def end_training(self) -> None:
        """A collective. Saves the final state, and leaves signals to the program again."""
        if self._checkpointer is None:
            return
        self._save_final_state()
        while self._group.barrier().lost:
            self._save_final_state()
        self.release_signals()
        self._preemption.exit_if_stop_requested()

    def release_signals(self) -> None:
        """Completes the save in progress, and leaves signals to the program until the next step."""
        if self._checkpointer is not None:
            self._checkpointer.wait()
            self._preemption.restore()

    def close(self, *, is_state_complete: bool) -> None:
        """Completes the saves. `is_state_complete` is False within a step, or after an error."""
        if self._checkpointer is None:
            return
        try:
            if is_state_complete:
                self._save_final_state()
        finally:
            self.release_signals()
        if is_state_complete:
            self._preemption.exit_if_stop_requested()

    def _sync_group(self) -> bool:
        """Returns whether any member has joined."""
        if self._checkpointer is None:
            return bool(self._group.sync().joined)
        if self._progress.step == 1:  # The state now includes that of the optimizer and a stream.
            self._checkpointer.check_state()
        self._preemption.install()
        self._preemption.handle_requests(self._save_step_state)
        if self._group.rank == 0 and self._checkpointer.is_due(self._progress.step):
            self._save_step_state(False)
        with self._preemption.stop_immediately(self._save_step_state):
            return bool(self._group.sync().joined)

    def _save_step_state(self, blocking: bool) -> None:
        assert self._checkpointer is not None
        self._checkpointer.save(self._progress.step, is_from_step=True, blocking=blocking)

    def _save_final_state(self) -> None:
        assert self._checkpointer is not None
        progress = self._progress
        if self._group.rank == 0 and progress.step > 0:
            self._checkpointer.save(progress.step, is_from_step=progress.batch > 0, blocking=True)

    # ---- Recoveries, for when no member has the state. ----

    def _provide_initial_state(self, checksums: list[tuple[int, int]] | None) -> bool:
        """`checksums` are those of this member's own state, or None if it joined a running job."""
        group = self._group
        if (reader := self._choose_reader()) is not None:
            return reader == group.member and self._load_checkpoint()
        if self._checkpointer is not None and group.must_resume:
            group.set_resumable(False)
            raise Error(
                Code.DATA_LOSS,
                f"all members were lost, and {self._checkpointer.directory.path} has no checkpoint",
            )
        # The job is starting, and the state is that of the oldest member of the first view.
        # A copy from a member that was then lost may have overwritten a part of it.
        is_intact = checksums is not None and self._transfer.is_state_intact(checksums)
        flags = gather_values(group, is_intact)
        candidates = [member for member in flags if flags[member]]
        if not candidates:
            raise Error(Code.DATA_LOSS, _STATE_LOST_MESSAGE)
        return candidates[0] == group.member

    def _reload_state(self, step: int) -> bool:
        reader = self._choose_reader()
        has_loaded = reader == self._group.member and self._load_checkpoint()
        # The program's loop has begun, so it cannot go back to an earlier checkpoint.
        if reader is None or self._progress.step != step:
            raise Error(Code.DATA_LOSS, _STATE_LOST_MESSAGE)
        return has_loaded

    def _choose_reader(self) -> int | None:
        """Returns the member that sees the newest checkpoint, or None if none sees any."""
        checkpointer = self._checkpointer
        steps = gather_values(self._group, checkpointer.get_newest_step() if checkpointer else -1)
        reader = max(steps, key=steps.__getitem__)
        return reader if steps[reader] >= 0 else None

    def _load_checkpoint(self) -> bool:
        assert self._checkpointer is not None
        try:
            checkpoint = self._checkpointer.read_newest()
        except Error:
            self._group.set_resumable(False)  # A restart would fail in the same way.
            raise
        if checkpoint is not None:
            self._transfer.load(checkpoint.contents, is_from_step=checkpoint.is_from_step)
        return checkpoint is not None
