"""Closes the groups and drivers of process groups, when they are destroyed and at exit.

Closing blocks while a send is unmatched, or while a driver has members. destroy_process_group must
not wait for other ranks, so background threads do, and a successful exit joins them.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal import Driver, Error, Group
from shoal._exit import abort_if_failed
from shoal._native import close_all

if TYPE_CHECKING:
    from shoal.torch._collectives import Collectives
    from shoal.torch._device.group import DeviceGroup

# How long the exit waits for a device group's abort, which a broken device may never finish.
_DEVICE_RELEASE_SECONDS = 5.0

# Oldest first. The values are unused.
_open_collectives: "weakref.WeakKeyDictionary[Collectives, None]" = weakref.WeakKeyDictionary()

# Each is referenced by its monitor thread until it is released.
_device_groups: "weakref.WeakSet[DeviceGroup]" = weakref.WeakSet()

# Keeps the garbage collector from closing a driver, which would block.
_open_drivers: set[Driver] = set()

_group_threads: list[threading.Thread] = []
_driver_threads: list[threading.Thread] = []
_is_exiting = False


def register(collectives: "Collectives", driver: Driver | None) -> None:
    """Ensures that `collectives` and `driver` are closed at exit."""
    _open_collectives[collectives] = None
    if driver is not None:
        _open_drivers.add(driver)
    _register_exit_handlers(os.getpid())


def register_device_group(device_group: "DeviceGroup") -> None:
    """Ensures that `device_group` is released at exit, before the interpreter ends its threads."""
    _device_groups.add(device_group)
    _register_exit_handlers(os.getpid())


def close_group(group: Group, *, may_block: bool) -> None:
    """Closes `group` after those of earlier calls, which may be its subgroups."""
    earlier_threads = [thread for thread in _group_threads if thread.is_alive()]

    def close() -> None:
        _join_threads(earlier_threads)
        group.close()

    if not ((may_block or earlier_threads) and _start_thread(close, _group_threads)):
        close()


def close_driver(driver: Driver) -> None:
    """Closes `driver` once its members have left, or else at exit."""

    def close() -> None:
        with contextlib.suppress(Error):  # The members have received the job's failure.
            driver.wait()
        driver.close()
        _open_drivers.discard(driver)

    _start_thread(close, _driver_threads)


def _start_thread(target: Callable[[], None], threads: list[threading.Thread]) -> bool:
    """Runs `target` on a new thread in `threads`. Returns False if the process is exiting."""
    if _is_exiting:
        return False
    thread = threading.Thread(target=target, name="shoal-close", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
        return False
    threads[:] = [*filter(threading.Thread.is_alive, threads), thread]
    return True


def _join_threads(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join()


@functools.cache
def _register_exit_handlers(_pid: int) -> None:
    """Runs once per process: `_pid` is the cache key."""
    atexit.register(_shut_down_all)
    # In early releases of Python 3.12, a process forked by multiprocessing runs no atexit handlers.
    multiprocessing.util.Finalize(None, _shut_down_all, exitpriority=0)


def _shut_down_all() -> None:
    global _is_exiting
    _is_exiting = True
    newest_first = list(_open_collectives)[::-1]
    if abort_if_failed():
        _group_threads.clear()
        _driver_threads.clear()
        for collectives in newest_first:
            collectives.group.abort()
    for collectives in newest_first:
        collectives.shut_down()
    for device_group in list(_device_groups):
        device_group.close()
        device_group.wait_until_unwatched()
        device_group.wait_until_released(_DEVICE_RELEASE_SECONDS)
    _join_threads(_group_threads)
    _join_threads(_driver_threads)
    close_all()
