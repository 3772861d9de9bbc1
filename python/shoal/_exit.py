"""Closes all open groups, drivers, servers and clients at interpreter exit."""

import contextlib
import os
import sys
import threading
from types import FrameType

from shoal._native import abort_all_on_failure, close_all, record_system_exit, take_system_exit

_UNASSIGNED_MONITORING_TOOL_IDS = (4, 3)

# The SystemExit that is ending this process, or how the target of a multiprocessing.Process ended.
_process_exit: SystemExit | None = None


def _record_process_exit() -> None:
    """Sets `_process_exit` from the exit code in the frame of BaseProcess._bootstrap.

    That method catches the target's exception before any exit handler runs, and multiprocessing
    has no API for reading the exit code in the child. It does call threading's shutdown hooks while
    its frame is still on the stack, with every start method.
    """
    global _process_exit
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "BaseProcess._bootstrap":
        frame = frame.f_back
    if frame is not None:
        _process_exit = SystemExit(frame.f_locals.get("exitcode"))


with contextlib.suppress(RuntimeError):  # Raised if the interpreter is already shutting down.
    threading._register_atexit(_record_process_exit)  # type: ignore[attr-defined]


def _monitor_system_exit() -> None:
    """Makes a SystemExit that ends the program available from take_system_exit()."""
    monitoring = sys.monitoring
    for tool_id in _UNASSIGNED_MONITORING_TOOL_IDS:
        if monitoring.get_tool(tool_id) is None:
            monitoring.use_tool_id(tool_id, "shoal")
            monitoring.register_callback(tool_id, monitoring.events.PY_UNWIND, record_system_exit)
            monitoring.set_events(tool_id, monitoring.events.PY_UNWIND)
            return


_monitor_system_exit()


def _get_active_exceptions() -> list[BaseException | None]:
    """Returns the exceptions that may be ending the program."""
    # In an interactive session, last_value is only the most recent error.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return [sys.exception(), uncaught, _process_exit]


# Exceptions that predate this process or module, as after a fork inside an `except` block.
_inherited_exceptions = _get_active_exceptions()
os.register_at_fork(after_in_child=lambda: _inherited_exceptions.extend(_get_active_exceptions()))


def abort_if_failed() -> bool:
    """Aborts all handles and returns True if the program is ending with a failure.

    Closing then waits for no other member, so the launcher sees the failure at once.
    """
    global _process_exit
    _process_exit = take_system_exit() or _process_exit
    return any(
        abort_all_on_failure(exception)
        for exception in _get_active_exceptions()
        if exception not in _inherited_exceptions
    )


def close_at_exit() -> None:
    global _process_exit
    abort_if_failed()
    close_all()
    _process_exit = None  # Its traceback keeps the program's local variables alive.
