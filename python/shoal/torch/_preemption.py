"""Turns termination signals into a checkpoint at the next step boundary.

A signal may reach one member or all, at different times. Its handler only records it, and at each
boundary the members agree on what has been requested.
"""

import array
import contextlib
import enum
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from shoal import Group
from shoal.torch._agreement import gather_values

# What schedulers send ahead of SIGTERM, as with `sbatch --signal=USR1@300`.
_WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2

type Save = Callable[[bool], None]
"""Saves a checkpoint. If its argument is true, it returns only when the checkpoint is on disk."""


class _Request(enum.IntEnum):
    NONE = 0
    SAVE = 1
    STOP = 2


class Preemption:
    """SIGTERM requests a save and this member's exit. SIGUSR1 and SIGUSR2 request only a save."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._pid = os.getpid()
        self._previous_handlers: dict[int, Any] = {}
        self._is_save_requested = False
        self._is_stop_requested = False
        self._immediate_save: Save | None = None

    def install(self) -> None:
        """Installs the handlers, which Python allows only in the main thread. Idempotent."""
        if not self._previous_handlers and threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, *_WARNING_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)

    def restore(self) -> None:
        """Restores the previous handlers, except where the program has installed its own since."""
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous_handlers.items():
                if signal.getsignal(number) == self._handle_signal:
                    signal.signal(number, handler or signal.SIG_DFL)
            self._previous_handlers.clear()

    def request_save(self) -> None:
        self._is_save_requested = True

    def handle_requests(self, save: Save) -> None:
        """A collective. If any member has a request, calls `save` on one member, and then raises
        SystemExit on those that must stop: in a fixed job, on all if any must."""
        group = self._group
        highest_request = array.array("i", [self._get_request()])
        group.allreduce(highest_request, "max")
        if highest_request[0] == _Request.NONE:
            return
        self._is_save_requested = False
        while True:
            requests = gather_values(group, self._get_request())
            continuing = [member for member in requests if requests[member] != _Request.STOP]
            if not group.is_elastic and len(continuing) < len(requests):
                continuing = []
            # A member that continues can write in the background, and has no deadline.
            writer = (continuing or list(requests))[0]
            if writer == group.member:
                save(not continuing)
            if writer in group.barrier().members:
                break
        if group.member not in continuing:
            self._exit_process()
        if len(continuing) < len(requests):
            group.barrier()  # Removes the others from the view now, so that no step is discarded.

    @contextlib.contextmanager
    def stop_immediately(self, save: Save) -> Iterator[None]:
        """In the block, SIGTERM makes this member save and exit alone, with no agreement.

        This is for a `sync`, which waits indefinitely while the job is below its minimum size.
        """
        self._immediate_save = save if self._group.is_elastic else None
        try:
            self._stop_if_immediate()
            yield
        finally:
            self._immediate_save = None

    def exit_if_stop_requested(self) -> None:
        if self._is_stop_requested:
            self._exit_process()

    def _get_request(self) -> _Request:
        if self._is_stop_requested:
            return _Request.STOP
        return _Request.SAVE if self._is_save_requested else _Request.NONE

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        previous_handler = self._previous_handlers.get(number)
        if os.getpid() != self._pid:  # A forked child, which has no steps.
            signal.signal(number, previous_handler or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        if number == signal.SIGTERM:
            self._is_stop_requested = True
        else:
            self._is_save_requested = True
        if callable(previous_handler):
            previous_handler(number, frame)
        self._stop_if_immediate()

    def _stop_if_immediate(self) -> None:
        if self._is_stop_requested and (save := self._immediate_save) is not None:
            self._immediate_save = None
            save(True)
            self._exit_process()

    def _exit_process(self) -> NoReturn:
        self._is_stop_requested = False
        if self._group.is_elastic:
            self._group.abort()  # The others need not wait for this process to end.
        raise SystemExit(128 + signal.SIGTERM)
