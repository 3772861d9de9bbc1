"""The calls of the torch.distributed backend that a device group runs."""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import Code, Error, Group
from shoal.torch._boundary import DistError, disable_compilation, to_dist_error
from shoal.torch._device.agreement import DeviceFailureError, agree_on_connection
from shoal.torch._device.backends import DeviceBackend, is_gloo_selected
from shoal.torch._device.group import LOSS_REPORT_SECONDS, DeviceGroup
from shoal.torch._work import poll_until

# An aborted kernel may let its peers' kernels end with wrong results. So each member delays its
# abort by this time, within which all have learned of the loss.
_ABORT_DELAY_SECONDS = 0.1

# A member that leaves normally has ended its own calls, but its peers' may still be running.
_DRAIN_SECONDS = 10.0

# How long destroying a process group waits for a device group to be released.
_RELEASE_SECONDS = 30.0

_BATCH_CALL_DEPTH_MAX = 8  # The number of frames between batch_isend_irecv and this module.

type _Call = Callable[[Any], Any]  # Takes PyTorch's ProcessGroup, and returns a Work or None.


class _Interrupter:
    """Raises a device group's failure in the thread that created the process group.

    After an NCCL call is aborted, `loss.item()` would return an undefined value. An asynchronous
    exception is raised as soon as that thread runs Python code again, and so before it uses one.
    """

    def __init__(self) -> None:
        self._thread_id = ctypes.c_ulong(threading.get_ident())
        self._lock = threading.Lock()
        self._is_reported = False

    def raise_in_thread(self, error: Error) -> None:
        def initialize(self: DistError) -> None:
            DistError.__init__(self, error.code, error.message)

        # The function takes a class, and instantiates it without arguments.
        attributes = {"__init__": initialize, "__module__": DistError.__module__}
        error_type = type(DistError.__name__, (DistError,), attributes)
        if error.code == Code.CANCELLED:  # The program itself has aborted the group.
            return
        with self._lock:
            if not self._is_reported:
                self._is_reported = True
                self._set_exception(ctypes.py_object(error_type))
        time.sleep(_ABORT_DELAY_SECONDS)

    def cancel(self) -> None:
        """Called before raising the failure synchronously, so that it is raised only once."""
        with self._lock:
            if self._is_reported:
                self._set_exception(None)
            self._is_reported = True

    def _set_exception(self, error_type: Any) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread_id, error_type)


class DeviceCalls:
    """Hands the calls of one process group to device groups, which are created on first use.

    Collectives use a device group of all members. A send or receive outside a batch uses one of
    its two members, since the others take no part in it.
    """

    def __init__(self, group: Group) -> None:
        self.takes_cpu_tensors = is_gloo_selected()
        self._group = group
        self.interrupter = _Interrupter()
        # Keyed by the peer's rank, or by None for all members.
        self._device_groups: dict[int | None, DeviceGroup] = {}
        self._pairs: list[Group] = []
        self._device: torch.device | None = None
        self._batch: list[_Call] | None = None  # The deferred calls, while coalescing.

    def find_device(self, arguments: Any) -> torch.device | None:
        """Returns the device of the first tensor in `arguments`, if a device group takes it."""
        for argument in arguments:
            if isinstance(argument, Tensor):
                is_taken = argument.is_cuda or (self.takes_cpu_tensors and argument.is_cpu)
                return argument.device if is_taken else None
            if isinstance(argument, list) and argument:
                return self.find_device(argument)
        return None

    def run(self, name: str, device: torch.device, *arguments: Any, **keywords: Any) -> Any:
        """Calls the method `name` of PyTorch's ProcessGroup, and returns its Work, if any."""
        if name == "recv_anysource":
            raise Error(Code.UNIMPLEMENTED, f"receiving a tensor on {device} requires src")
        call = methodcaller(name, *arguments, **keywords)
        if name in ("send", "recv"):
            # PyTorch coalesces a batch only for its own classes. NCCL would deadlock without that.
            is_first, is_last = (False, False) if self.takes_cpu_tensors else _find_batch_position()
            if is_first:
                self.start_coalescing()
            if self._batch is None:
                return self._run_on_pair(name, device, *arguments)
            self._batch.append(call)
            return self.end_coalescing(device) if is_last else None
        if self._batch is not None:
            return self._batch.append(call)
        if name == "alltoall_base" and not self.takes_cpu_tensors:
            # Outside a batch, PyTorch 2.11 treats this call's ncclInProgress as an error.
            self._batch = [call]
            return self.end_coalescing(device)
        options = keywords.get("opts", arguments[-1])
        is_async = getattr(options, "asyncOp", True)
        return self._issue(self._get_device_group(device, None), call, is_async=is_async)

    def _run_on_pair(
        self, name: str, device: torch.device, tensors: list[Tensor], peer: int, tag: int
    ) -> Any:
        call = methodcaller(name, tensors, int(peer > self._group.rank), tag)
        return self._issue(self._get_device_group(device, peer), call)

    def start_coalescing(self) -> None:
        """Defers the following calls until end_coalescing(), which returns one Work for all."""
        self._batch = []

    def end_coalescing(self, device: torch.device) -> Any:
        calls, self._batch = self._batch or [], None

        def issue_batch(process_group: Any) -> Any:
            process_group._start_coalescing(device)
            try:
                for call in calls:
                    call(process_group)
            finally:
                work = process_group._end_coalescing(device)
            return work

        return self._issue(self._get_device_group(device, None), issue_batch)

    def _issue(self, device_group: DeviceGroup, call: _Call, *, is_async: bool = True) -> Any:
        def issue(backend: DeviceBackend) -> Any:
            work = call(backend.process_group)
            if backend.is_stream_ordered:  # Otherwise the caller's wait() reports any failure.
                backend.record_call(work, is_async=is_async and work is not None)
            return None if work is None else _DeviceWork(self, device_group, work)

        return self.call(device_group, issue)

    def call[Result](
        self, device_group: DeviceGroup, function: Callable[[DeviceBackend], Result]
    ) -> Result:
        """Like DeviceGroup.call, but raises a DistError that names a lost member."""
        try:
            result = device_group.call(function)
            if device_group.failure is None:
                return result
        except RuntimeError:
            if not device_group.wait_for_failure(LOSS_REPORT_SECONDS):
                raise
        self.interrupter.cancel()
        raise to_dist_error(device_group.copy_failure())

    def _get_device_group(self, device: torch.device, peer: int | None) -> DeviceGroup:
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            self._device = self._device or device
            if device != self._device:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"a tensor is on {device}, but this process group uses {self._device}",
                )
        if peer not in self._device_groups:
            group = self._group
            if peer is not None:
                group = group.subgroup(sorted([group.rank, peer]))
                self._pairs.append(group)
            device_group = DeviceGroup(
                group,
                device,
                drain_seconds=_DRAIN_SECONDS,
                on_silent_failure=self.interrupter.raise_in_thread,
            )
            self._device_groups[peer] = device_group
            try:
                agree_on_connection(group, device_group)
            except (Error, DeviceFailureError) as error:
                device_group.fail(error)
        return self._device_groups[peer]

    def synchronize(self) -> None:
        """Waits for the current stream, as NCCL's barrier does, if CUDA tensors were used."""
        if self._device is not None:
            torch.cuda.current_stream(self._device).synchronize()

    def set_timeout(self, seconds: float) -> None:
        for device_group in self._device_groups.values():
            self.call(device_group, lambda backend: backend.set_timeout(seconds))

    def close(self, *, is_graceful: bool) -> None:
        """Releases the device groups. If `is_graceful`, first waits for their calls."""
        device_groups, self._device_groups = list(self._device_groups.values()), {}
        for device_group in device_groups:
            if is_graceful and device_group.is_connected:
                with contextlib.suppress(RuntimeError):
                    is_idle = partial(device_group.call, lambda backend: backend.is_idle())
                    poll_until(is_idle, float("inf"))  # A timeout fails the device group.
            device_group.close(is_graceful=is_graceful)
        for device_group in device_groups:
            device_group.wait_until_unwatched()
            device_group.wait_until_released(_RELEASE_SECONDS)
        while self._pairs:
            self._pairs.pop().close()


def _find_batch_position() -> tuple[bool, bool]:
    """Returns whether the current call is the first, and the last, of a batch_isend_irecv."""
    frame: Any = sys._getframe()
    for _ in range(_BATCH_CALL_DEPTH_MAX):
        if frame.f_code.co_name == "batch_isend_irecv":
            operation, operations = frame.f_locals["p2p_op"], frame.f_locals["p2p_op_list"]
            return operation is operations[0], operation is operations[-1]
        frame = frame.f_back or frame
    return False, False


class _DeviceWork(dist.Work):
    """The backend's `work`, with errors that name a lost member."""

    def __init__(self, calls: DeviceCalls, device_group: DeviceGroup, work: Any) -> None:
        super().__init__()
        self._calls = calls
        self._device_group = device_group
        self._work = work

    @disable_compilation
    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._device_group.is_closed_gracefully:
            self._calls.call(self._device_group, lambda _: self._work.wait(timeout or timedelta()))
        return True

    @disable_compilation
    def is_completed(self) -> bool:
        return self._device_group.failure is not None or bool(self._work.is_completed())

    @disable_compilation
    def result(self) -> Any:
        return self._work.result()

    @disable_compilation
    def get_future(self) -> Any:
        return self._work.get_future()
