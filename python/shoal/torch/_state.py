"""The training state that is sent to joining members and saved in checkpoints."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol, TypedDict

import torch
from torch import Tensor
from torch.nn import Module

from shoal import Code, Error


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Contents(TypedDict):
    """The value of a State. It shares its tensors with the objects that it was captured from."""

    model: dict[str, Any]
    buffers: dict[str, Tensor]
    """The non-persistent buffers, which the model's state_dict omits."""
    trainable: list[bool]
    others: list[Any]


class State:
    """A model, and the other stateful objects of training: optimizer, schedulers and so on."""

    def __init__(self, model: Module, others: Sequence[Stateful]) -> None:
        self._model = model
        self._others = others

    @property
    def device(self) -> torch.device:
        """The device of the model's first parameter that is not on the CPU, or else the CPU."""
        devices = (p.device for p in self._model.parameters() if not p.is_cpu)
        return next(devices, torch.device("cpu"))

    def capture(self) -> Contents:
        model = self._model.state_dict()
        return {
            "model": model,
            "buffers": {
                name: buffer for name, buffer in self._model.named_buffers() if name not in model
            },
            "trainable": [parameter.requires_grad for parameter in self._model.parameters()],
            "others": [other.state_dict() for other in self._others],
        }

    def load(self, contents: Contents) -> None:
        self._model.load_state_dict(contents["model"])
        with torch.no_grad():
            for name, value in contents["buffers"].items():
                self._model.get_buffer(name).copy_(value)
        for parameter, flag in zip(self._model.parameters(), contents["trainable"], strict=True):
            parameter.requires_grad_(flag)
        for other, state in zip(self._others, contents["others"], strict=True):
            other.load_state_dict(state)

    def describe(self, *, with_strides: bool) -> list[str]:
        """Returns one line for each parameter and for each other object."""
        tensors = [
            f"{name}: {tensor.dtype} {tuple(tensor.shape)}"
            + (f" with strides {tensor.stride()}" if with_strides else "")
            for name, tensor in self._model.named_parameters()
        ]
        return tensors + [type(other).__name__ for other in self._others]

    def check_description(self, description: list[str], source: str, *, with_strides: bool) -> None:
        """Raises INVALID_ARGUMENT unless `description`, which is from `source`, is this state's."""
        own_description = self.describe(with_strides=with_strides)
        for own, expected in itertools.zip_longest(own_description, description):
            if own != expected:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"state mismatch: this member has {own}, but {source} has {expected}",
                )
