"""Finds the checkpoint to resume from, among Trainer's `checkpoint-STEP` directories."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shoal._frameworks.run import Run
from shoal.torch._checkpoint_directory import CheckpointDirectory

# Holds what Trainer's own files lack: the run, the position in the data and partial sums.
RECORD_NAME = "shoal_state.pt"


def read_record(checkpoint: str | Path) -> dict[str, Any] | None:
    """Returns None if the checkpoint has no readable record, as one of a plain Trainer."""
    try:
        record: dict[str, Any] = torch.load(Path(checkpoint, RECORD_NAME), weights_only=True)
    except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError):
        return None
    return record


def read_run(checkpoint: str | Path) -> Run | None:
    record = read_record(checkpoint)
    return None if record is None else Run(**record["run"])


class Checkpoints:
    """The checkpoints in `output_directory`, given the argument `resume_from_checkpoint`."""

    def __init__(
        self, output_directory: str, request: str | os.PathLike[str] | bool | None
    ) -> None:
        self.directory = CheckpointDirectory(output_directory, None, f"{PREFIX_CHECKPOINT_DIR}-")
        self.origin = None if isinstance(request, bool | None) else os.path.abspath(request)
        self._request = request

    def find_saved_run(self) -> Run | None:
        """Returns the run that will be resumed, without verifying its checkpoint."""
        paths: list[str | Path] = [*map(self.directory.get_path, self._list_resumable_steps())]
        paths = [self.origin, *paths] if self.origin else paths
        return next(filter(None, map(read_run, reversed(paths))), None)

    def find_checkpoint(self) -> str | None:
        if (path := self.directory.find_newest_intact(self._list_resumable_steps())) is not None:
            return str(path)
        if self._request is not True:
            return self.origin
        if steps := self.directory.list_steps():  # Those of a plain Trainer.
            return str(self.directory.get_path(steps[-1]))
        raise ValueError(
            f"resume_from_checkpoint is True, but {self.directory.path} has no checkpoint"
        )

    def _list_resumable_steps(self) -> list[int]:
        return [
            step
            for step in self.directory.list_steps()
            if self._is_resumable(self.directory.get_path(step))
        ]

    def _is_resumable(self, path: Path) -> bool:
        if not (path / RECORD_NAME).exists():
            return False
        if (run := read_run(path)) is None:
            return self._request is not False  # So that the damage is reported.
        if self._request is False:
            return run.is_current_job
        return self.origin is None or run.origin == self.origin
