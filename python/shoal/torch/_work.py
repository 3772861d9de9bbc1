"""torch.distributed Work handles for asynchronous calls, and their futures.

Calls progress on a C thread. A Python thread is used only to complete futures, and only after
get_future() is called, because it may wait milliseconds for the GIL.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal import Code, Error, Request
from shoal.torch._boundary import (
    DistError,
    disable_compilation,
    profiler,
    record_event,
    to_dist_error,
)
from shoal.torch._staging import Staging


def poll_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Returns whether `condition` became true in time. The interval grows with the elapsed time."""
    elapsed, checked_at = 0.0, time.monotonic()
    while not condition():
        # A longer interval is a suspension of the process, which counts toward no timeout.
        now = time.monotonic()
        elapsed, checked_at = elapsed + min(now - checked_at, 1.0), now
        if elapsed > timeout_seconds:
            return False
        time.sleep(min(elapsed / 8, 0.01))
    return True


@disable_compilation
def _get_value(future: Future[list[Tensor]]) -> list[Tensor]:
    return future.value()


class CallbackThread:
    """A thread that runs callbacks in order. It is started by the first submit()."""

    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Reentrant, for signal handlers.

    def submit(self, callback: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            # Run inline: a future's callback may wait for this one, which would deadlock.
            callback()
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="shoal-futures", daemon=True)
                self._thread.start()
        self._callbacks.put(callback)

    def stop(self) -> None:
        """Joins the thread, which would abort the process if it were inside PyTorch at exit."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._callbacks.put(None)
            self._thread.join()
            self._thread = None

    def _run(self) -> None:
        while callback := self._callbacks.get():
            callback()
            del callback


class Work(dist.Work):
    """The Requests of one torch.distributed call, and the copies to make when they finish."""

    def __init__(
        self,
        outputs: Sequence[Tensor] = (),
        requests: Sequence[Request] = (),
        staging: Staging | None = None,
        callback_thread: CallbackThread | None = None,
    ) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._requests = requests
        self._staging = staging
        self._callback_thread = callback_thread
        self._future: Future[list[Tensor]] | None = None
        self._lock = threading.RLock()  # Reentrant, for signal handlers.
        self.on_finish: Callable[[], object] | None = None

    @disable_compilation
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not poll_until(self._is_done, timeout.total_seconds()):
            raise DistError(Code.DEADLINE_EXCEEDED, f"the call did not finish within {timeout}")
        if not self._requests:
            return True
        if profiler._is_profiler_enabled:
            with record_event("shoal:wait"):
                self._finish()
        else:
            self._finish()
        return True

    def _is_done(self) -> bool:
        return all(request.done() for request in self._requests)

    def _finish(self) -> None:
        try:
            for request in self._requests:
                request.wait()
            if self._staging is not None:
                with self._lock:
                    self._staging.copy_back()
        except Error as error:
            raise to_dist_error(error) from error
        finally:
            if self.on_finish is not None:
                self.on_finish()

    @disable_compilation
    def is_completed(self) -> bool:
        if not self._is_done():
            return False
        # After True the caller may read the outputs, so copy them back now. wait() raises any
        # error.
        with contextlib.suppress(Error):
            self.wait()
        return True

    @disable_compilation
    def exception(self) -> Error | None:
        try:
            if self._is_done():
                self.wait()
        except Error as error:
            return error
        return None

    @disable_compilation
    def is_success(self) -> bool:
        return self.exception() is None

    @disable_compilation
    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @disable_compilation
    def source_rank(self) -> int:
        self.wait()
        return self._requests[0].wait().source

    _source_rank = source_rank

    @disable_compilation
    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[list[Tensor]]:
        future: Any = Future()
        if not self._requests:
            future.set_result(self._outputs)
            return future  # type: ignore[no-any-return]
        if self._callback_thread is None:
            raise DistError(
                Code.UNIMPLEMENTED, "as with Gloo, send and recv do not support get_future()"
            )

        def complete() -> None:
            try:
                outputs = self.result()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(outputs)

        # set_exception() stores the exception as the future's value, which crashes DDP's C++ code.
        # A future whose callback raises is marked as failed in C++ too, so return such a child.
        child: Future[list[Tensor]] = future.then(_get_value)
        self._callback_thread.submit(complete)
        return child


# Shared by all blocking calls, whose callers only call wait().
COMPLETED_WORK = Work()
