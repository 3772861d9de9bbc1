"""In-process servers, and clients of several of them."""

import contextlib
import itertools

import shoal
from task_servers import reserve_address


@contextlib.contextmanager
def open_servers(count, directory=None):
    """Yields the addresses of `count` new servers, which may use `directory`."""
    cluster = {"ps": [reserve_address() for _ in range(count)]}
    allowed = [] if directory is None else [str(directory)]
    with contextlib.ExitStack() as stack:
        for index in range(count):
            stack.enter_context(shoal.Server(cluster, "ps", index, allow_dirs=allowed))
        yield cluster["ps"]


@contextlib.contextmanager
def open_client(count, directory=None):
    with open_servers(count, directory) as addresses, shoal.Client(addresses) as client:
        yield client


def repeat_until_set(event, action):
    """Calls `action` with 0, 1, ... until `event` is set, and returns the number of calls."""
    for call_count in itertools.count():
        if event.is_set():
            return call_count
        action(call_count)
