"""A directory of checkpoints that are published atomically and verified before use.

A checkpoint is a subdirectory, named by its step, with any files and a manifest of their checksums.
It is written under a temporary name, flushed to disk and renamed. It is also renamed before it is
deleted, so a checkpoint's name never refers to incomplete contents.

Writers need no lock. One that was evicted and still runs can only add a valid checkpoint, and
delete those that are not among the newest or are temporary and superseded.
"""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from shoal import Code, Error

_MANIFEST_NAME = "shoal-manifest.json"
_TEMPORARY_PREFIX = ".shoal-partial-"
_DELETED_PREFIX = ".shoal-deleted-"
_READ_BYTES = 1 << 20

_logger = logging.getLogger("shoal")


class CheckpointDirectory:
    """Creates `path` if needed. Keeps the newest `keep` checkpoints, or all if it is None."""

    def __init__(
        self, path: str | os.PathLike[str], keep: int | None = 3, prefix: str = "step-"
    ) -> None:
        self.path = Path(path).absolute()
        self._keep = keep
        self._prefix = prefix
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"cannot write to the checkpoint directory {self.path}: {error.strerror}",
            ) from error

    def get_path(self, step: int) -> Path:
        return self.path / f"{self._prefix}{step}"

    def list_steps(self) -> list[int]:
        """Returns the steps of the published checkpoints in ascending order."""
        pattern = re.compile(re.escape(self._prefix) + "(0|[1-9][0-9]*)")
        matches = (pattern.fullmatch(entry.name) for entry in self.path.iterdir())
        return sorted(int(match[1]) for match in matches if match)

    @contextlib.contextmanager
    def publish(self, step: int) -> Iterator[Path]:
        """Yields an empty directory, which becomes the checkpoint of `step` if the block succeeds.

        It is discarded if another writer has published that step or superseded this one.
        """
        temporary_path = self.path / f"{_TEMPORARY_PREFIX}{step}-{uuid.uuid4().hex}"
        temporary_path.mkdir(parents=True)
        try:
            yield temporary_path
            _write_manifest(temporary_path)
            self._rename_checkpoint(temporary_path, step)
        except Exception:
            if temporary_path.exists() or not any(s >= step for s in self.list_steps()):
                raise
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)
        self._delete_obsolete(step)

    def find_newest_intact(self, steps: list[int] | None = None) -> Path | None:
        """Returns the checkpoint to resume from, or None if there are no checkpoints.

        `steps` are the candidates in ascending order, by default all.

        Newer, damaged ones are renamed, so that their steps can be saved again. If all are damaged,
        raises DATA_LOSS and changes nothing.
        """
        damages: dict[Path, str] = {}
        for path in map(self.get_path, reversed(self.list_steps() if steps is None else steps)):
            if (damage := _find_damage(path)) is not None:
                damages[path] = damage
                continue
            for damaged_path, damage in damages.items():
                _logger.warning(
                    "shoal: the checkpoint %s is damaged (%s); falling back to %s",
                    damaged_path,
                    damage,
                    path.name,
                )
                _set_aside(damaged_path)
            return path
        if damages:
            details = "; ".join(f"{path.name}: {damage}" for path, damage in damages.items())
            raise Error(Code.DATA_LOSS, f"every checkpoint in {self.path} is damaged ({details})")
        return None

    def _rename_checkpoint(self, temporary_path: Path, step: int) -> None:
        try:
            temporary_path.rename(self.get_path(step))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        flush_to_disk(self.path)

    def _delete_obsolete(self, published_step: int) -> None:
        obsolete_steps = self.list_steps()[: -self._keep] if self._keep else []
        paths = [self.get_path(step) for step in obsolete_steps]
        for path in self.path.iterdir():
            match = re.match(re.escape(_TEMPORARY_PREFIX) + "([0-9]+)-", path.name)
            if match and int(match[1]) <= published_step:
                paths.append(path)
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # Another writer has deleted it.
                path.rename(self.path / f"{_DELETED_PREFIX}{uuid.uuid4().hex}")
        for path in self.path.glob(f"{_DELETED_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a directory.
        if not (error.errno == errno.EINVAL and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _compute_checksum(path: Path) -> dict[str, int]:
    size_bytes = crc32 = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            size_bytes += len(block)
            crc32 = zlib.crc32(block, crc32)
    return {"size_bytes": size_bytes, "crc32": crc32}


def _write_manifest(directory: Path) -> None:
    paths = sorted(directory.rglob("*"))
    manifest = {str(p.relative_to(directory)): _compute_checksum(p) for p in paths if p.is_file()}
    (directory / _MANIFEST_NAME).write_text(json.dumps(manifest))
    for path in [*paths, directory / _MANIFEST_NAME, directory]:
        flush_to_disk(path)


def _find_damage(directory: Path) -> str | None:
    """Returns what is wrong with a checkpoint, or None. Raises errors such as a denied access."""
    name = _MANIFEST_NAME
    try:
        manifest = json.loads((directory / name).read_bytes())
        if not isinstance(manifest, dict) or not manifest:
            return f"{name} lists no files"
        for name, checksum in manifest.items():
            if _compute_checksum(directory / name) != checksum:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return f"{name} is missing"
    except (ValueError, RecursionError):
        return f"{_MANIFEST_NAME} is malformed"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return f"{name} cannot be read: {error.strerror}"
    return None


def _set_aside(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))
