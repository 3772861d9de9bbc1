"""Votes over a Shoal group, by which its members agree on the state of their device group.

A member votes as soon as its own work has ended or failed, and repeatedly until then. So no member
waits for a device without also being in Shoal's calls, which report stragglers, losses and the
failures of others.
"""

import array
import contextlib
import pickle
import time
from collections.abc import Callable

from shoal import Code, Error, Group
from shoal.torch._device.group import LOSS_REPORT_SECONDS, DeviceGroup

# The members' votes are reduced by max. A member whose work has failed votes _FAILED + its rank.
_DONE, _PENDING, _FAILED = range(3)

# The longest time between two votes, while calls run and while the store's entries are exchanged.
_CALL_VOTE_SECONDS = 0.1
_CONNECT_VOTE_SECONDS = 0.002

# Polling adds this fraction to a wait, beyond the system's shortest sleep.
_POLL_INTERVAL_FRACTION = 1 / 256


class DeviceFailureError(Exception):
    """The device group has failed, although no member was lost. All members raise this."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"the device group failed on rank {rank}")
        self.rank = rank
        """The highest rank that detected the failure."""


def agree_on_connection(group: Group, device_group: DeviceGroup) -> bool:
    """Carries the store's entries between the members until all have connected.

    Returns False if the view has changed, and raises DeviceFailureError after any other failure.
    """
    return _vote_until_decided(
        group, device_group, lambda: device_group.is_connected, _CONNECT_VOTE_SECONDS
    )


def agree_on_completion(group: Group, device_group: DeviceGroup) -> bool:
    """Blocks until all members' calls have succeeded. Fails as agree_on_connection does."""

    def is_idle() -> bool:
        return device_group.call(lambda backend: backend.is_idle())

    return _vote_until_decided(group, device_group, is_idle, _CALL_VOTE_SECONDS)


def _vote_until_decided(
    group: Group, device_group: DeviceGroup, is_done: Callable[[], bool], interval_seconds: float
) -> bool:
    epoch = group.epoch
    while True:
        vote = _poll_own_vote(device_group, is_done, interval_seconds)
        entries = device_group.store.take_unsent_entries()
        message = pickle.dumps(entries) if entries else b""
        ballot = array.array("q", [vote + group.rank if vote == _FAILED else vote, len(message)])
        if group.allreduce(ballot, "max").epoch != epoch:
            return False
        result, message_bytes_max = ballot
        if result == _DONE:
            return True
        if result >= _FAILED:
            if _is_member_lost(group):
                return False
            raise DeviceFailureError(result - _FAILED)
        if message_bytes_max and not _share_entries(
            group, device_group, message.ljust(message_bytes_max)
        ):
            return False


def _poll_own_vote(
    device_group: DeviceGroup, is_done: Callable[[], bool], timeout_seconds: float
) -> int:
    start_time = time.monotonic()
    while True:
        try:
            has_ended = is_done()
        except RuntimeError as error:
            device_group.fail(error)
        # Read after is_done(), because an abort also ends the calls.
        if device_group.failure is not None:
            device_group.check_context()
            return _FAILED
        if has_ended:
            return _DONE
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > timeout_seconds:
            return _PENDING
        time.sleep(elapsed_seconds * _POLL_INTERVAL_FRACTION)


def _is_member_lost(group: Group) -> bool:
    """Waits briefly for a departure, and returns whether the view has changed. A collective."""
    epoch = group.epoch
    with contextlib.suppress(Error):  # The barrier reports it.
        group.watch(group.members, LOSS_REPORT_SECONDS)
    return group.barrier().epoch != epoch


def _share_entries(group: Group, device_group: DeviceGroup, message: bytes) -> bool:
    """Adds all members' entries to the store. Returns False if the view has changed."""
    epoch, message_bytes = group.epoch, len(message)
    messages = bytearray(message_bytes * group.size)
    try:
        group.allgather(message, messages)
    except Error as error:
        if error.code != Code.ABORTED or group.epoch == epoch:
            raise
        return False
    for start in range(0, len(messages), message_bytes):
        # Unpickling is safe: the senders authenticated with the job's secret.
        if (block := messages[start : start + message_bytes]).strip():
            device_group.store.add_entries(pickle.loads(block))
    return True
