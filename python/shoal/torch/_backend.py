"""The two classes through which PyTorch calls `Collectives`.

`Backend` serves one device type of a PyTorch process group, as in "cpu:shoal,cuda:nccl". Calls
reach it through PyTorch's dispatcher, which takes longer than a small collective. So if Shoal is a
group's only backend, `ProcessGroup` replaces the whole group and is called directly.

Both pass calls on CUDA tensors to `DeviceCalls`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from shoal import Code, Error
from shoal.torch import _steps
from shoal.torch._boundary import (
    DistError,
    disable_compilation,
    profiler,
    record_event,
    to_dist_error,
)
from shoal.torch._collectives import Collectives, Options

# In PyTorch 2.13 and earlier, Backend has no constructor, and so cannot be subclassed.
HAS_BACKEND_CONSTRUCTOR = hasattr(c10d.Backend.__init__, "__func__")

# For each method: its name in profiles, and the operator that PyTorch's dispatcher has for it.
_METHODS = {
    "allreduce": ("all_reduce", "allreduce_"),
    "allreduce_coalesced": ("all_reduce", "allreduce_coalesced_"),
    "reduce": ("reduce", "reduce_"),
    "reduce_scatter": ("reduce_scatter", "reduce_scatter_"),
    "reduce_scatter_single": ("reduce_scatter", "_reduce_scatter_base_"),
    "reduce_scatter_single_coalesced": ("reduce_scatter", "reduce_scatter_tensor_coalesced_"),
    "barrier": ("barrier", "barrier"),
    "broadcast": ("broadcast", "broadcast_"),
    "allgather": ("all_gather", "allgather_"),
    "allgather_coalesced": ("all_gather", "allgather_coalesced_"),
    "all_gather_single": ("all_gather", "_allgather_base_"),
    "all_gather_single_coalesced": ("all_gather", "allgather_into_tensor_coalesced_"),
    "gather": ("gather", "gather_"),
    "gather_single": ("gather", "gather_into_tensor_"),
    "scatter": ("scatter", "scatter_"),
    "alltoall": ("all_to_all", "alltoall_"),
    "all_to_all_single": ("all_to_all", "alltoall_base_"),
    "send": ("send", "send"),
    "recv": ("recv", "recv_"),
    "recv_anysource": ("recv_anysource", "recv_any_source_"),
    "monitored_barrier": ("monitored_barrier", "monitored_barrier_"),
}

# The names that earlier versions of PyTorch call.
_ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}

# The base classes overload these methods, as in allreduce(tensor). An overload has no options
# argument, and calls the method again in its full form.
_OVERLOADED_METHODS = frozenset(
    {"allreduce", "reduce", "reduce_scatter", "barrier", "broadcast"}
    | {"allgather", "gather", "scatter", "all_to_all_single"}
)
_OPTIONS_TYPES = frozenset(value for value in vars(c10d).values() if hasattr(value, "asyncOp"))


_cuda: Any = torch.cuda  # Attributes of the torch module are slow to look up.


def _get_process_group_name(name: str) -> str:
    """Returns the name that this version of PyTorch's ProcessGroup has for a key of _METHODS."""
    if hasattr(dist.ProcessGroup, name):
        return name
    return next((alias for alias, target in _ALIASES.items() if target == name), name)


def _make_method(base: type, name: str, records_operator: bool) -> Callable[..., Any]:
    """Returns a method for a subclass of `base` that calls `name` of `self.collectives`."""
    target_name = _ALIASES.get(name, name)
    target = getattr(Collectives, target_name)
    overloads = getattr(base, name, None) if target_name in _OVERLOADED_METHODS else None
    event_name, operator_name = _METHODS[target_name]
    device_method_name = _get_process_group_name(target_name)

    def call_with_events(*arguments: Any, **keywords: Any) -> Any:
        inputs = _get_profiled_inputs(arguments)
        with (
            record_event(f"c10d::{operator_name}", inputs) if records_operator else nullcontext(),
            record_event(f"shoal:{event_name}", inputs),
        ):
            return target(*arguments, **keywords)

    @disable_compilation
    def call(self: "_Adapter", *arguments: Any, **keywords: Any) -> Any:
        if overloads and not (
            (arguments and type(arguments[-1]) in _OPTIONS_TYPES) or "opts" in keywords
        ):
            return overloads(self, *arguments, **keywords)
        collectives = self.collectives
        try:
            if _steps.unfinished is not None:
                _steps.finish_interrupted_steps()
            if _cuda._initialized or collectives.device_calls.takes_cpu_tensors:
                device_calls = collectives.device_calls
                if (device := device_calls.find_device(arguments)) is not None:
                    return device_calls.run(device_method_name, device, *arguments, **keywords)
                if name == "barrier":
                    device_calls.synchronize()
            if profiler._is_profiler_enabled:
                return call_with_events(collectives, *arguments, **keywords)
            if keywords:  # Unpacking copies even an empty dict.
                return target(collectives, *arguments, **keywords)
            return target(collectives, *arguments)
        except Error as error:
            if error.code == Code.UNAVAILABLE:
                collectives.device_calls.interrupter.cancel()
            raise to_dist_error(error) from error

    return call


def _get_profiled_inputs(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """Returns the tensors among `arguments`, whose shapes the profiler may record."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            tensors.append(argument)
        elif isinstance(argument, list):
            tensors += _get_profiled_inputs(tuple(argument))
    return tensors


class _Adapter:
    """The methods that `Backend` and `ProcessGroup` share."""

    collectives: Collectives

    def __init_subclass__(cls, *, records_operators: bool) -> None:
        for name in (*_METHODS, *_ALIASES):
            if name not in vars(cls):
                setattr(cls, name, _make_method(cls.__bases__[-1], name, records_operators))

    def getBackendName(self) -> str:
        return "shoal"

    @disable_compilation
    def set_timeout(self, timeout: timedelta) -> None:
        try:
            self.collectives.set_timeout(timeout.total_seconds())
        except Error as error:
            raise to_dist_error(error) from error

    @disable_compilation
    def abort(self) -> None:
        self.collectives.abort()

    @disable_compilation
    def shutdown(self) -> None:
        self.collectives.shut_down()


class Backend(_Adapter, c10d.Backend, records_operators=False):
    """The CPU backend of a process group. Requires HAS_BACKEND_CONSTRUCTOR."""

    def __init__(self, collectives: Collectives) -> None:
        base: Any = c10d.Backend
        base.__init__(self, collectives.group.rank, collectives.group.size)
        self.collectives = collectives

    _call_monitored_barrier = _make_method(c10d.Backend, "monitored_barrier", False)

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        timeout = opts if isinstance(opts, timedelta) else opts.timeout
        self._call_monitored_barrier(timeout, wait_all_ranks)


class ProcessGroup(_Adapter, dist.ProcessGroup, records_operators=True):
    """A process group whose only backend is Shoal."""

    def __init__(self, collectives: Collectives, name: str) -> None:
        dist.ProcessGroup.__init__(self, collectives.group.rank, collectives.group.size)
        self.collectives = collectives
        self.group = collectives.group
        self._name = name
        self._description = ""
        self._backend = Backend(collectives) if HAS_BACKEND_CONSTRUCTOR else None
        if self._backend is not None:
            # For the operators of torch.ops.c10d, which do not call this class's methods.
            for device_type in "cpu", "cuda":
                self._register_backend(
                    torch.device(device_type), self.BackendType.CUSTOM, self._backend
                )
            self._set_default_backend(self.BackendType.CUSTOM)

    # Where this class is its own backend, PyTorch reads these for a CUDA device.
    supports_coalescing = supports_splitting = False

    def getGroupName(self) -> str:
        return self._name

    group_name = property(getGroupName)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during setup, when PyTorch would attach hooks that only its dispatcher calls."""
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise DistError(Code.UNIMPLEMENTED, f"cannot coalesce the calls on {device}")
        self.collectives.device_calls.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.collectives.device_calls.end_coalescing(device)

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend or self
