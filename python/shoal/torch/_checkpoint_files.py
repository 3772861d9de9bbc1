"""The files of one checkpoint: written by torch.save, and loaded without running code."""

import io
import pickle
import re
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from shoal import Code, Error
from shoal.torch._packing import KeyPath, Packed, find_tensors, get_paths, pack_value
from shoal.torch._state import Contents

_FORMAT_VERSION = 1
_MODEL_NAME = "model.pt"
_TRAINING_NAME = "training.pt"


class Checkpoint(NamedTuple):
    contents: Packed
    description: list[str]
    is_from_step: bool
    """The state was captured at the start of a step, and not after the end of the loop."""
    device_paths: set[KeyPath]
    """The result of find_device_paths."""


def find_device_paths(contents: Contents) -> set[KeyPath]:
    """Returns the tensors to load onto the model's device. The model copies its own there."""
    return {path for path, t in find_tensors(contents["others"], ("others",)) if not t.is_cpu}


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    training: dict[str, Any] = {
        "version": _FORMAT_VERSION,
        "description": checkpoint.description,
        "is_from_step": checkpoint.is_from_step,
        "device_paths": list(checkpoint.device_paths),
        **checkpoint.contents.unpack(),
    }
    for name, value in (_MODEL_NAME, training.pop("model")), (_TRAINING_NAME, training):
        # With a file object, a failed write raises an OSError that names its cause.
        with (directory / name).open("wb") as file:
            torch.save(value, file)


def read_checkpoint(directory: Path, device: torch.device) -> Checkpoint:
    """Loads the tensors that were on an accelerator onto `device`, which may be the CPU."""
    # An optimizer keeps the tensors that it loads, so only the model's can be mapped from the file.
    training = _load_data(directory / _TRAINING_NAME, f"the checkpoint {directory}")
    if (version := training.get("version")) != _FORMAT_VERSION:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"the checkpoint {directory} has format version {version}, expected {_FORMAT_VERSION}",
        )
    contents: Contents = {
        "model": _load_data(directory / _MODEL_NAME, f"the checkpoint {directory}", mmap=True),
        "buffers": training["buffers"],
        "trainable": training["trainable"],
        "others": training["others"],
    }
    packed, device_paths = pack_value(contents), set(training["device_paths"])
    for index, path in enumerate(get_paths(contents, packed)):
        if path in device_paths:
            packed.tensors[index] = packed.tensors[index].to(device)
    return Checkpoint(packed, training["description"], training["is_from_step"], device_paths)


def check_loadable(contents: Packed) -> None:
    """Raises INVALID_ARGUMENT if a checkpoint of `contents` could be written but not read."""
    placeholder = torch.empty(0, device="cpu")
    stream = io.BytesIO()
    torch.save(contents.map_tensors(lambda _: placeholder).unpack(), stream)
    stream.seek(0)
    _load_data(stream, "the state")


def _list_numpy_globals() -> list[Any]:
    """Returns what unpickles NumPy's arrays and scalars, which schedulers and streams hold."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return []
    constructors = [value.__reduce__()[0] for value in (numpy.zeros(1), numpy.float64())]
    dtypes = {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSUMm"}
    # The data of an empty array is pickled as a call of bytes().
    return [bytes, numpy.ndarray, numpy.dtype, *constructors, *dtypes]


def _load_data(source: Path | IO[bytes], subject: str, *, mmap: bool = False) -> Any:
    # Leaving the context removes its globals, so it must not list those that the program added.
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals(
            [g for g in _list_numpy_globals() if g not in allowed]
        ):
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        raise Error(
            Code.INVALID_ARGUMENT,
            f"{subject} contains {match[1] if match else 'an object'}, which cannot be loaded "
            "without running code: return only tensors and plain values from state_dict(), or "
            "allow the type with torch.serialization.add_safe_globals()",
        ) from error
