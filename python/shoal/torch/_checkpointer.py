"""Decides when to save checkpoints, saves them in the background, and resumes from them."""

import dataclasses
import logging
import math
import os
import threading
import time

from shoal import Code, Error
from shoal.torch._checkpoint_directory import CheckpointDirectory
from shoal.torch._checkpoint_files import (
    Checkpoint,
    check_loadable,
    find_device_paths,
    read_checkpoint,
    write_checkpoint,
)
from shoal.torch._packing import pack_value
from shoal.torch._state import State

_DEFAULT_INTERVAL_SECONDS = 300

# Training outlasts a transient storage fault, but does not continue without checkpoints for long.
_CONSECUTIVE_FAILURES_MAX = 3

_logger = logging.getLogger("shoal")


@dataclasses.dataclass(frozen=True)
class CheckpointOptions:
    """The `checkpoint_` arguments of Elastic."""

    directory: str | os.PathLike[str] | None
    steps: int | None
    seconds: float | None
    keep: int | None

    def __post_init__(self) -> None:
        for name, count in ("checkpoint_steps", self.steps), ("checkpoint_keep", self.keep):
            if count is not None and not (isinstance(count, int) and count > 0):
                raise Error(
                    Code.INVALID_ARGUMENT, f"{name} is {count!r}, and must be a positive integer"
                )
        seconds = self.seconds
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise Error(
                Code.INVALID_ARGUMENT,
                f"checkpoint_seconds is {seconds!r}, and must be a positive number",
            )
        if self.directory is None and (self.steps or self.seconds):
            raise Error(
                Code.INVALID_ARGUMENT,
                "checkpoint_steps and checkpoint_seconds require checkpoint_directory",
            )
        if self.directory == "":
            raise Error(Code.INVALID_ARGUMENT, "checkpoint_directory is empty")


class Checkpointer:
    """The checkpoints of `state`, as one member sees them. It makes no collective calls."""

    def __init__(self, state: State, options: CheckpointOptions) -> None:
        assert options.directory is not None
        self._state = state
        self.check_state()
        self.directory = CheckpointDirectory(options.directory, options.keep)
        self._interval_steps = options.steps
        self._interval_seconds = options.seconds or (
            math.inf if options.steps else _DEFAULT_INTERVAL_SECONDS
        )
        self._saved_step: int | None = None  # None until this member is first the writer.
        self._saved_at = time.monotonic()
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._failure_count = 0

    def check_state(self) -> None:
        """Raises INVALID_ARGUMENT if a checkpoint of the current state could not be loaded."""
        check_loadable(pack_value(self._state.capture()))

    def get_newest_step(self) -> int:
        """Returns the step of the newest checkpoint, or -1 if there is none."""
        return max(self.directory.list_steps(), default=-1)

    def read_newest(self) -> Checkpoint | None:
        path = self.directory.find_newest_intact()
        if path is None:
            return None
        checkpoint = read_checkpoint(path, self._state.device)
        self._state.check_description(
            checkpoint.description, f"the checkpoint {path}", with_strides=False
        )
        _logger.warning("shoal: resuming from the checkpoint %s", path)
        return checkpoint

    def is_due(self, step: int) -> bool:
        """Returns whether a periodic save is due. Only the member that writes them calls this."""
        if self._saved_step is None:
            self._saved_step = self._adopt_schedule()
        if step <= self._saved_step:
            return False
        interval = self._interval_steps
        if interval is not None and step // interval > self._saved_step // interval:
            return True
        is_idle = self._thread is None or not self._thread.is_alive()
        return is_idle and time.monotonic() - self._saved_at >= self._interval_seconds

    def save(self, step: int, *, is_from_step: bool, blocking: bool) -> None:
        """Saves the state unless `step` has a checkpoint. Waits for the previous save first.

        A blocking save raises its error. Any other copies the state, and writes it in a thread.
        """
        self.wait()
        if self._failure_count >= _CONSECUTIVE_FAILURES_MAX and not blocking:
            raise self._make_error()
        self._saved_step = step
        if self.directory.get_path(step).exists():
            return
        contents = self._state.capture()
        packed = pack_value(contents)
        check_loadable(packed)
        if not blocking:
            packed = packed.map_tensors(lambda tensor: tensor.to("cpu", copy=True))
        description = self._state.describe(with_strides=False)
        checkpoint = Checkpoint(packed, description, is_from_step, find_device_paths(contents))
        if blocking:
            self._write(step, checkpoint)
            if self._failure is not None:
                raise self._make_error()
        else:
            # Not a daemon, so that the process completes the save before it exits.
            self._thread = threading.Thread(
                target=self._write, args=(step, checkpoint), name="shoal-checkpoint", daemon=False
            )
            self._thread.start()

    def wait(self) -> None:
        """Blocks until no save is in progress."""
        if self._thread is not None:
            self._thread.join()

    def _adopt_schedule(self) -> int:
        """Continues the schedule of the previous writer, and returns the last step saved."""
        step = self.get_newest_step()
        if step < 0:
            return 0
        try:
            age_seconds = time.time() - self.directory.get_path(step).stat().st_mtime
        except FileNotFoundError:  # The previous writer has just replaced it.
            age_seconds = 0
        self._saved_at = time.monotonic() - max(age_seconds, 0)
        return step

    def _write(self, step: int, checkpoint: Checkpoint) -> None:
        try:
            with self.directory.publish(step) as path:
                write_checkpoint(path, checkpoint)
        except Exception as error:
            # torch.save replaces an OSError with the error from closing its archive. Only the text
            # is kept, since a traceback would keep the copy of the state alive.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._failure = f"cannot save {self.directory.get_path(step)}: {cause}"
            self._failure_count += 1
            _logger.error("shoal: %s", self._failure)
        else:
            self._failure, self._failure_count = None, 0
        self._saved_at = time.monotonic()

    def _make_error(self) -> Error:
        return Error(
            Code.UNAVAILABLE, f"{self._failure} (consecutive failures: {self._failure_count})"
        )
