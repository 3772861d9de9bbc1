"""Runs a collective that consists of several calls.

Other ranks see one collective, so a signal handler must not issue its own between those calls, on
any group. It runs the remaining calls first. Only the main thread runs signal handlers, so the
steps of other threads are not recorded, and other threads never run the recorded ones.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shoal._native import finish_interrupted_call

type Step = Callable[[], Any]

# Lazily runs the main thread's remaining steps, and the list that receives their results.
unfinished: tuple[Iterator[Any], list[Any]] | None = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def run_steps(steps: Sequence[Step]) -> list[Any]:
    """Calls each of `steps` in order, and returns their results."""
    global unfinished
    if len(steps) == 1:
        return [steps[0]()]
    # No bytecode, and so no handler, runs between taking a step and calling it.
    remaining = map(operator.call, steps)
    if not _is_main_thread():
        return list(remaining)
    results: list[Any] = []
    try:
        unfinished = remaining, results
        results.extend(remaining)
    finally:
        unfinished = None
    return results


def finish_interrupted_steps() -> None:
    """In a signal handler, runs the rest of the steps that it has interrupted."""
    if unfinished is not None and _is_main_thread():
        remaining, results = unfinished
        finish_interrupted_call()
        results.extend(remaining)
