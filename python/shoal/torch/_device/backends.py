"""Creates, polls and aborts PyTorch's NCCL and Gloo groups."""

import abc
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shoal import Code, Error

# How long a group may take to connect, once all its members have started to.
CONNECT_TIMEOUT = timedelta(minutes=2)

_CONNECT_POLL_SECONDS = 0.001

_c10d: Any = torch._C._distributed_c10d


class DeviceBackend(abc.ABC):
    """One member's end of a PyTorch group. Calls are made on `process_group`."""

    is_stream_ordered: bool
    """Whether a call's wait() only orders CUDA streams, and so cannot report a failure."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        self.process_group: Any = dist.ProcessGroup(store, rank, size)
        self._store = store
        self._device = device
        self._backend: Any = None

    @abc.abstractmethod
    def connect(self, cancelled: threading.Event) -> None:
        """Blocks until connected. Raises an exception after CONNECT_TIMEOUT or, if the backend
        allows it, as soon as `cancelled` is set."""

    @abc.abstractmethod
    def record_call(self, work: Any, *, is_async: bool) -> None:
        """Records the call that has just returned `work`, for is_idle()."""

    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Returns whether all recorded calls have ended. May raise the error of one."""

    def check_health(self) -> None:  # noqa: B027
        """Raises an exception if the backend has detected a failure in the background."""

    def interrupt_call(self) -> None:  # noqa: B027
        """Makes a call that blocks another thread return."""

    def set_timeout(self, seconds: float) -> None:
        self._backend.set_timeout(timedelta(seconds=seconds))

    def close(self, *, is_graceful: bool) -> None:
        """Stops the calls in progress unless `is_graceful`. No other thread may be in a call."""
        if self._backend is not None:
            (self._backend.shutdown if is_graceful else self._backend.abort)()

    def _register(self, backend_type: Any, *device_types: str) -> None:
        for device in map(torch.device, device_types):
            self.process_group._register_backend(device, backend_type, self._backend)
        self.process_group._set_default_backend(backend_type)


class GlooBackend(DeviceBackend):
    """Gloo cannot be interrupted. Its calls end when the peers' connections close."""

    is_stream_ordered = False

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        super().__init__(store, rank, size, device)
        self._lock = threading.Lock()
        self._pending_work: list[Any] = []

    def connect(self, cancelled: threading.Event) -> None:
        rank, size = self.process_group.rank(), self.process_group.size()
        self._backend = _c10d.ProcessGroupGloo(self._store, rank, size, CONNECT_TIMEOUT)
        self._register(dist.ProcessGroup.BackendType.GLOO, "cpu", "cuda")

    def record_call(self, work: Any, *, is_async: bool) -> None:
        with self._lock:
            self._pending_work.append(work)

    def is_idle(self) -> bool:
        with self._lock:
            while self._pending_work and self._pending_work[0].is_completed():
                self._pending_work[0].wait()
                del self._pending_work[0]
            return not self._pending_work


# PyTorch reads these when it constructs an NCCL group. With their defaults, its own threads end the
# process after any error, and poll the store.
_NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_environment_lock = threading.Lock()

_NCCL_SUCCESS, _NCCL_IN_PROGRESS = 0, 7  # Values of ncclResult_t.
_WORK_SUCCESS = 0  # A value of c10d::WorkResult.


@contextlib.contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        previous = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(previous)


@functools.cache
def _load_nccl() -> ctypes.CDLL:
    """Returns a handle that resolves the functions of the NCCL library that PyTorch has loaded."""
    library = ctypes.CDLL(torch._C.__file__)
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    return library


class NcclBackend(DeviceBackend):
    """Uses a nonblocking communicator, the only kind that NCCL allows another thread to abort."""

    is_stream_ordered = True

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        super().__init__(store, rank, size, device)
        # Makes NCCL open a collective's connections in connect(), where an abort is safe.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        options = _c10d.ProcessGroupNCCL.Options()
        options.config.blocking = 0
        options._timeout = CONNECT_TIMEOUT
        self._is_nccl2 = _c10d.ProcessGroupNCCL is getattr(_c10d, "ProcessGroupNCCL2", None)
        if self._is_nccl2:
            # Otherwise its constructor blocks until connected, on a GPU that it derives from rank.
            options.lazy_init = True
        with _override_environment(_NCCL_ENVIRONMENT):
            self._backend = _c10d.ProcessGroupNCCL(store, rank, size, options)
        self._register(dist.ProcessGroup.BackendType.NCCL, "cuda")
        self._communicator = ctypes.c_void_p()
        self._is_revoked = False
        # A communicator runs its calls in order, so only the last one of each kind is recorded.
        self._last_blocking_call: Any = torch.cuda.Event()
        self._last_async_result: Any = None

    def connect(self, cancelled: threading.Event) -> None:
        torch.cuda.set_device(self._device)
        if self._is_nccl2:
            self._backend.options.lazy_init = False
            self._create_communicator()  # Blocks, and does not expose the communicator until then.
            return

        # The older ProcessGroupNCCL waits for a new communicator under the lock that abort() needs.
        # Inside an NCCL group it finds nothing to wait for, since initialization starts at the
        # group's end.
        nccl = _load_nccl()
        nccl.ncclGroupStart()
        try:
            self._create_communicator()
        finally:
            result = ctypes.c_int(nccl.ncclGroupEnd())
        deadline = time.monotonic() + CONNECT_TIMEOUT.total_seconds()
        while result.value == _NCCL_IN_PROGRESS:
            if cancelled.wait(_CONNECT_POLL_SECONDS) or time.monotonic() > deadline:
                raise dist.DistBackendError(f"NCCL did not connect within {CONNECT_TIMEOUT}")
            nccl.ncclCommGetAsyncError(self._communicator, ctypes.byref(result))
        if result.value != _NCCL_SUCCESS:
            texts = nccl.ncclGetErrorString(result), nccl.ncclGetLastError(None)
            raise dist.DistBackendError(f"NCCL cannot connect: {b': '.join(texts).decode()}")

    def _create_communicator(self) -> None:
        self._backend.eager_connect_single_device(self._device)
        self._communicator.value = self._backend._comm_ptr()

    def record_call(self, work: Any, *, is_async: bool) -> None:
        if torch.cuda.is_current_stream_capturing():
            return
        if is_async:
            self._last_async_result = work.get_future_result()
        else:
            self._last_blocking_call.record(torch.cuda.current_stream(self._device))

    def is_idle(self) -> bool:
        result = self._last_async_result
        has_succeeded = result is None or (result.done() and result.value() == _WORK_SUCCESS)
        return has_succeeded and bool(self._last_blocking_call.query())

    def check_health(self) -> None:
        match self._backend.get_error():
            case _c10d.ErrorType.SUCCESS:
                return
            case _c10d.ErrorType.TIMEOUT:
                raise Error(Code.DEADLINE_EXCEEDED, "an NCCL call did not end within the timeout")
            case _:
                detail = _load_nccl().ncclGetLastError(None).decode()
                raise dist.DistBackendError(f"an NCCL call failed: {detail}")

    def interrupt_call(self) -> None:
        # A send or receive blocks while NCCL opens its connections. PyTorch's abort() would free
        # the communicator that the caller is polling, and this only fails its operations.
        _load_nccl().ncclCommRevoke(self._communicator, 0)
        self._is_revoked = True

    def close(self, *, is_graceful: bool) -> None:
        if self._is_revoked:
            # The revocation has freed the blocked call's job, which NCCL's abort would use again.
            # So the communicator, whose kernels and threads have stopped, is never released.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            super().close(is_graceful=is_graceful)


def is_gloo_selected() -> bool:
    """Returns whether SHOAL_DEVICE_BACKEND selects Gloo, which then takes CPU tensors too."""
    name = os.environ.get("SHOAL_DEVICE_BACKEND") or "nccl"
    if name not in ("nccl", "gloo"):
        raise Error(
            Code.INVALID_ARGUMENT, f"SHOAL_DEVICE_BACKEND is {name!r}, and must be nccl or gloo"
        )
    return name == "gloo"


def create_backend(store: Store, rank: int, size: int, device: torch.device) -> DeviceBackend:
    return (GlooBackend if is_gloo_selected() else NcclBackend)(store, rank, size, device)
