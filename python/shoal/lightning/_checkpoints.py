"""Writes Lightning's checkpoints atomically, and finds the one to resume from."""

import io
import json
import os
import pickle
import pydoc
import re
import sys
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol, get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from shoal import Code, Error
from shoal._frameworks.run import Run, logger
from shoal.torch._checkpoint_directory import flush_to_disk

# The entry of a checkpoint that holds the run and the position.
RECORD_KEY = "shoal_elastic"

_RUN_FILE_NAME = "shoal_run.json"
_PREEMPTION_FILE_NAME = "preempted.ckpt"
_TEMPORARY_PREFIX = ".shoal-partial-"


def write_atomically(path: str, write: Callable[[str], object]) -> None:
    """Calls `write` with a temporary path, and renames the file. Object stores need neither."""
    if not _is_local_file_protocol(path):
        write(path)
        return
    target = Path(path.removeprefix("file://"))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}.tmp")
    try:
        write(str(temporary_path))
        flush_to_disk(temporary_path)
        temporary_path.replace(target)
        flush_to_disk(target.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_checkpoint_callbacks(trainer: Trainer) -> list[ModelCheckpoint]:
    return [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]


def _find_files(directory: str, pattern: str) -> list[tuple[Any, str]]:
    """Returns the modification time and the path of each match."""
    file_system = get_filesystem(directory)
    files = []
    for name in file_system.glob(f"{_escape_pattern(directory)}/{pattern}"):
        path = name if _is_local_file_protocol(directory) else file_system.unstrip_protocol(name)
        try:
            files.append((file_system.modified(path), path))
        except FileNotFoundError:  # A dangling link, or rank 0 has just deleted it.
            continue
    return files


def _escape_pattern(path: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", path)


class Checkpoints:
    """The checkpoints of a run. `directory` is that of the first ModelCheckpoint."""

    def __init__(self, trainer: Trainer, *, weights_only: bool) -> None:
        self._trainer = trainer
        self._weights_only = weights_only
        callbacks = get_checkpoint_callbacks(trainer)
        default_directory = os.path.join(trainer.default_root_dir, "checkpoints")
        self.directory = str(callbacks[0].dirpath) if callbacks else default_directory
        self._requested_path = None if trainer.ckpt_path is None else str(trainer.ckpt_path)
        self.origin = self._requested_path
        if self.origin is not None and _is_local_file_protocol(self.origin):
            self.origin = os.path.realpath(self.origin)
            if self.origin.startswith(os.path.join(self.directory, "last")):
                self.origin = None  # The newest checkpoint is meant.
        self.saved_run = None if trainer.fast_dev_run else self._find_saved_run()

    @property
    def preemption_path(self) -> str:
        return os.path.join(self.directory, _PREEMPTION_FILE_NAME)

    def move_directory(self, directory: str) -> None:
        for callback in get_checkpoint_callbacks(self._trainer):
            if callback.dirpath == self.directory:
                callback.dirpath = directory
        self.directory = directory

    def write_run(self, run: Run) -> None:
        """Records which run `directory` belongs to, so that no checkpoint need be read to know."""
        contents = json.dumps({"run": run.state_dict(), "command": sys.argv}).encode()
        file_system = get_filesystem(self.directory)
        write_atomically(
            os.path.join(self.directory, _RUN_FILE_NAME),
            lambda path: file_system.pipe_file(path, contents),
        )

    def remove_leftovers(self) -> None:
        """Removes what only an unfinished run needs."""
        paths = [path for _, path in _find_files(self.directory, f"{_TEMPORARY_PREFIX}*")]
        for path in [*paths, self.preemption_path]:
            self._trainer.strategy.checkpoint_io.remove_checkpoint(path)

    def _find_saved_run(self) -> Run | None:
        # Each launch gets a new version_N from the logger, and is usually a new experiment.
        version = re.fullmatch(r"(.*)/version_\d+/checkpoints", self.directory)
        if version is None or any(
            logger.version == os.path.basename(os.path.dirname(self.directory))
            for logger in self._trainer.loggers
        ):
            files = _find_files(self.directory, _RUN_FILE_NAME)
        else:
            files = _find_files(version[1], f"version_*/checkpoints/{_RUN_FILE_NAME}")
        for _, path in sorted(files, reverse=True):
            file_system, directory = get_filesystem(path), os.path.dirname(path)
            contents = json.loads(file_system.cat_file(path))
            run = Run(**contents["run"])
            was_preempted = contents["command"] == sys.argv and file_system.exists(
                os.path.join(directory, _PREEMPTION_FILE_NAME)
            )
            is_candidate = directory == self.directory or run.is_current_job or was_preempted
            if is_candidate and self.origin in (None, run.origin):
                self.move_directory(directory)
                return run
        return None

    def find_checkpoint(self) -> str | None:
        """Returns the newest intact checkpoint of `saved_run`, or else the one asked for."""
        self.saved_run = None if self._trainer.fast_dev_run else self._find_saved_run()
        if self.saved_run is None:
            return self._requested_path
        callbacks = get_checkpoint_callbacks(self._trainer)
        patterns = {(str(c.dirpath), f"**/*{c.FILE_EXTENSION}") for c in callbacks}
        patterns.add((self.directory, _PREEMPTION_FILE_NAME))
        files = {file for pattern in patterns for file in _find_files(*pattern)}
        damages = []
        for _, path in sorted(files, reverse=True):
            try:
                _check_archive(path)
                record = self.read_checkpoint(path).get(RECORD_KEY)
            except (Error, PermissionError):
                raise
            except Exception as error:
                logger.warning("shoal: the checkpoint %s is damaged (%s)", path, error)
                damages.append(f"{path}: {error}")
                continue
            if record is not None and record["run"]["id"] == self.saved_run.id:
                return path
        if damages:
            raise Error(Code.DATA_LOSS, f"every checkpoint is damaged ({'; '.join(damages)})")
        return self._requested_path

    def read_checkpoint(self, path: str) -> dict[str, Any]:
        module, data_module = self._trainer.lightning_module, self._trainer.datamodule
        hyperparameters = [dict(owner.hparams) for owner in (module, data_module) if owner]
        try:
            with _allow_types(hyperparameters):
                return self._trainer.strategy.load_checkpoint(path, self._weights_only)
        except pickle.UnpicklingError as error:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"loading {path} would run code. If you trust it, pass weights_only=False to "
                f"ElasticStrategy: {error}",
            ) from error


def _check_archive(path: str) -> None:
    """Verifies the checksums of a file from torch.save, which torch.load ignores."""
    with get_filesystem(path).open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        if (name := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{name} does not match its checksum")


def _allow_types(value: object) -> Any:
    """Returns a context in which torch.load accepts the classes that `value` consists of."""
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
    classes: list[Any] = [(pydoc.locate(name), name) for name in names]
    return torch.serialization.safe_globals([pair for pair in classes if isinstance(pair[0], type)])
