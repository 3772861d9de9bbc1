"""A PyTorch group of the members of one view, which is aborted as soon as one of them is lost."""

import contextlib
import threading
import time
from collections.abc import Callable

import torch

from shoal import Code, Error, Group
from shoal.torch import _lifecycle
from shoal.torch._device.backends import DeviceBackend, create_backend
from shoal.torch._device.store import ReplicatedStore

# How often the monitor thread polls the backend's health. A loss wakes it at once.
_MONITOR_INTERVAL_SECONDS = 0.05

# A peer's death may break a device group before the driver has reported it.
LOSS_REPORT_SECONDS = 1.0

# A call that takes longer than this to enqueue is waiting for a peer.
_ENQUEUE_SECONDS_MAX = 0.25


class DeviceGroup:
    """The members of `group`'s current view, on `device`. It starts to connect in the background.

    Once it has failed, the results of its calls are undefined, and a monitor thread aborts them. If
    a call that cannot report the failure was running, that thread first calls `on_silent_failure`.

    With `drain_seconds`, a member that leaves normally fails the group only if this member's calls
    then keep running for that long.
    """

    def __init__(
        self,
        group: Group,
        device: torch.device,
        *,
        drain_seconds: float | None = None,
        on_silent_failure: Callable[[Error], None] | None = None,
    ) -> None:
        self.store = ReplicatedStore()
        self.is_connected = False
        self.failure: Error | None = None
        self._group = group
        self._device = device
        self._members = group.members
        self._drain_seconds = drain_seconds
        self._on_silent_failure = on_silent_failure
        self._backend: DeviceBackend | None = create_backend(
            self.store, group.rank, group.size, device
        )
        self.is_closed_gracefully = False
        self._call_lock = threading.RLock()  # Held during each call into the backend.
        self._failure_lock = threading.Lock()
        self._failed = threading.Event()
        self._watch_ended = threading.Event()

        self._connector = threading.Thread(
            target=self._connect, args=[group.timeout], name="shoal-connect", daemon=True
        )
        self._monitor = threading.Thread(target=self._run_monitor, name="shoal-device", daemon=True)
        self._connector.start()
        self._monitor.start()
        _lifecycle.register_device_group(self)

    def call[Result](self, function: Callable[[DeviceBackend], Result]) -> Result:
        """Returns `function(backend)`, or raises the group's failure."""
        # The monitor thread holds the lock while it aborts, which may take a second.
        if self.failure is None:
            with self._call_lock:
                if self.failure is None and self._backend is not None:
                    return function(self._backend)
        raise self.copy_failure()

    def check_context(self) -> None:
        """Raises torch.AcceleratorError if the device's CUDA context is broken."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).query()

    def copy_failure(self) -> Error:
        assert self.failure is not None
        return Error(self.failure.code, self.failure.message)

    def wait_for_failure(self, timeout_seconds: float) -> bool:
        return self._failed.wait(timeout_seconds)

    def fail(self, cause: Exception) -> None:
        """Starts to abort the group. Only the first cause is kept, without its traceback."""
        with self._failure_lock:
            if self.failure is None and isinstance(cause, Error):
                self.failure = Error(cause.code, cause.message)
            elif self.failure is None:
                self.failure = Error(Code.INTERNAL, str(cause))
        self._failed.set()
        self.store.close()

    def close(self, *, is_graceful: bool = False) -> None:
        """Starts to release the group. Unless `is_graceful`, its running calls are aborted."""
        if self.failure is None:
            self.is_closed_gracefully = is_graceful
        self.fail(Error(Code.CANCELLED, "the device group is closed"))

    def wait_until_unwatched(self) -> None:
        """After close(), blocks until the Shoal group is no longer in use."""
        self._watch_ended.wait()

    def wait_until_released(self, timeout_seconds: float) -> None:
        """After close(), blocks until the backend is released, unless it is still connecting."""
        self._connector.join(min(timeout_seconds, 2 * _MONITOR_INTERVAL_SECONDS))
        if not self._connector.is_alive():
            self._monitor.join(timeout_seconds)

    # ---- The connector thread ----

    def _connect(self, timeout_seconds: float) -> None:
        assert self._backend is not None
        try:
            self._backend.connect(self._failed)
            self._backend.set_timeout(timeout_seconds)
        except Exception as error:
            self.fail(error)
        else:
            self.is_connected = True

    # ---- The monitor thread ----

    def _run_monitor(self) -> None:
        backend = self._backend
        assert backend is not None
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # Otherwise it creates a context on GPU 0.
            self._watch_until_failure(backend)
        except Exception as error:
            self.fail(error)
            if self._on_silent_failure and backend.is_stream_ordered and not self._is_idle(backend):
                self._on_silent_failure(self.copy_failure())
        finally:
            self._watch_ended.set()

        self._connector.join()
        if not self._call_lock.acquire(timeout=_ENQUEUE_SECONDS_MAX):
            backend.interrupt_call()
            self._call_lock.acquire()
        try:
            self._backend = None
            with contextlib.suppress(RuntimeError):  # A broken CUDA context fails every call.
                backend.close(is_graceful=self.is_closed_gracefully)
        finally:
            self._call_lock.release()

    def _watch_until_failure(self, backend: DeviceBackend) -> None:
        """Raises the failure that it detects, or returns once another thread has reported one."""
        idle_time = time.monotonic()  # When a member left or, after that, the group was last idle.
        while self.failure is None:
            try:
                self._group.watch(self._members, _MONITOR_INTERVAL_SECONDS)
                idle_time = time.monotonic()
            except Error as error:
                if error.code != Code.ABORTED or self._drain_seconds is None:
                    raise
                if self._is_idle(backend):
                    idle_time = time.monotonic()
                elif time.monotonic() > idle_time + self._drain_seconds:
                    raise Error(Code.UNAVAILABLE, error.message) from None
                self._failed.wait(_MONITOR_INTERVAL_SECONDS)
            if self.is_connected:
                self._check_health(backend)

    def _check_health(self, backend: DeviceBackend) -> None:
        """Raises the backend's failure, or instead the departure that caused it."""
        try:
            backend.check_health()
        except RuntimeError as failure:
            if isinstance(failure, Error):  # A timeout.
                raise
            try:
                self._group.watch(self._members, LOSS_REPORT_SECONDS)
            except Error as error:
                raise Error(Code.UNAVAILABLE, error.message) from None
            raise

    def _is_idle(self, backend: DeviceBackend) -> bool:
        if not self._call_lock.acquire(blocking=False):
            return False
        try:
            return backend.is_idle()
        except RuntimeError:
            return False
        finally:
            self._call_lock.release()
