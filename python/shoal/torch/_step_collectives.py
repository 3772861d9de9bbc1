"""The collectives of an elastic step: Shoal's own, or those of a device group."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shoal import Code, Error, Group, Request
from shoal.torch._device.backends import is_gloo_selected
from shoal.torch._device.elastic import DeviceCollectives
from shoal.torch._device.transport import DeviceTransport
from shoal.torch._transport import HostTransport, TensorTransport


class StepCollectives(Protocol):
    """In-place collectives on tensors on `device`.

    Their results are valid after finish(), if the group's epoch is still that of connect().
    Otherwise the tensors have undefined contents.
    """

    device: torch.device

    can_overlap: bool
    """Whether start_allreduce() may be called before begin_commit()."""

    may_write_after_failure: bool
    """Whether the tensors of a failed step may still change, and so must not be reused."""

    def connect(self) -> bool:
        """Prepares for the current view. Returns False if the view changed meanwhile."""

    def start_allreduce(self, tensor: Tensor) -> None:
        """Starts a sum that runs in the background."""

    def begin_commit(self) -> None:
        """Precedes the step's remaining calls, which follow without the program's code between."""

    def allreduce(self, tensor: Tensor) -> None:
        """Like start_allreduce(), but may block."""

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's tensor. May block."""

    def finish(self) -> None:
        """Waits for all calls. All members then have the same epoch."""

    def close(self) -> None: ...


class HostCollectives:
    """The StepCollectives of a CPU model. Each of Shoal's calls is its own agreement."""

    def __init__(self, group: Group) -> None:
        self.device = torch.device("cpu")
        self.can_overlap = True
        self.may_write_after_failure = False
        self._group = group
        self._requests: list[Request] = []

    def connect(self) -> bool:
        return True

    def start_allreduce(self, tensor: Tensor) -> None:
        self._requests.append(self._group.start.allreduce(tensor))

    def begin_commit(self) -> None:
        pass

    def allreduce(self, tensor: Tensor) -> None:
        self._group.allreduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        try:
            self._group.broadcast(tensor)
        except Error as error:
            if error.code != Code.ABORTED:
                raise

    def finish(self) -> None:
        requests, self._requests = self._requests, []
        for request in requests:
            request.wait()

    def close(self) -> None:
        pass


def get_model_device(parameters: Sequence[Tensor]) -> torch.device:
    """Returns the one device of `parameters`, which must be the CPU or a CUDA device."""
    devices = {parameter.device for parameter in parameters} or {torch.device("cpu")}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the model is on {' and '.join(sorted(map(str, devices)))}, but all its parameters "
            "must be on the CPU or on one CUDA device",
        )
    return devices.pop()


def create_communication(
    group: Group, device: torch.device
) -> tuple[StepCollectives, TensorTransport]:
    """Returns the collectives and the state transport for a model on `device`."""
    if is_gloo_selected() or device.type == "cuda":
        return DeviceCollectives(group, device), DeviceTransport(group, device)
    return HostCollectives(group), HostTransport(group)
