"""Starts the worker processes of the loaders that Elastic derives from the program's.

A scheduler may signal every process of a task. A worker that died of that would fail the step, and
so prevent the checkpoint after it, so workers ignore the signals that their parent handles.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

type WorkerInit = Callable[[int], None] | None

PREEMPTION_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2

_PRELOAD_MODULE = "shoal.torch._data.fork_server_preload"


def protect_helper_processes() -> None:
    """Prepares multiprocessing's helper processes for workers that the program starts itself."""
    _protect_fork_server()
    with _block_signals(PREEMPTION_SIGNALS):
        multiprocessing.resource_tracker.ensure_running()


def _protect_fork_server() -> None:
    """Makes future workers come from a fork server that survives the signals. Idempotent.

    A worker exits when its fork server does. A server that already runs keeps its children.
    """
    server: Any = multiprocessing.forkserver._forkserver
    if _PRELOAD_MODULE not in server._preload_modules:
        server.set_forkserver_preload([*server._preload_modules, _PRELOAD_MODULE])
        server._forkserver_pid = None


def start_workers[Item](loader: Iterable[Item]) -> Iterator[Item]:
    """Returns iter(loader), for a loader whose worker_init_fn is from `make_worker_init`."""
    numbers = _list_handled_signals()
    if numbers:
        _protect_fork_server()
    with _block_signals(numbers):
        return iter(loader)


@contextlib.contextmanager
def _block_signals(numbers: Iterable[signal.Signals]) -> Iterator[None]:
    """New processes inherit the mask, which protects them until they are initialized."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def make_worker_init(initialize: WorkerInit, dataset: object) -> WorkerInit:
    """Returns a worker_init_fn that calls `initialize`, the program's own for `dataset`."""
    return functools.partial(_initialize_worker, initialize, dataset, _list_handled_signals())


def _list_handled_signals() -> list[signal.Signals]:
    return [number for number in PREEMPTION_SIGNALS if callable(signal.getsignal(number))]


def _initialize_worker(
    initialize: WorkerInit, dataset: object, numbers: list[signal.Signals], worker_id: int
) -> None:
    # The program expects its own data set here, not a wrapper. WorkerInfo is frozen.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    for number in numbers:
        if number == signal.SIGTERM:
            signal.pthread_sigmask(signal.SIG_BLOCK, {number})
            threading.Thread(target=_wait_for_termination, daemon=True).start()
        else:
            signal.signal(number, signal.SIG_IGN)
    if initialize is not None:
        initialize(worker_id)


def _wait_for_termination() -> None:
    """Exits on a SIGTERM from the parent, which is how the loader ends a worker, or on any SIGTERM
    once the parent has exited."""
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    try:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            os.kill(parent.pid, 0)  # Raises if the parent no longer exists.
    finally:
        os._exit(0)
