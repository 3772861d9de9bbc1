"""The result and error types of all calls."""

import enum
from typing import NamedTuple

from shoal._removal import shorten_report_if_removal


class Code(enum.IntEnum):
    """Status codes, with the same names and values as gRPC's."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16

    def __str__(self) -> str:
        return self.name


class Outcome(NamedTuple):
    """The result of a group call: the view after it, whose members all contributed to it."""

    # The extension passes these fields by position.
    epoch: int
    rank: int
    size: int
    members: tuple[int, ...]
    lost: tuple[int, ...] = ()
    """The members of the previous outcome that are not in this one."""
    joined: tuple[int, ...] = ()
    """sync: the members that joined in this call."""
    source: int = 0
    """receive: the sender's rank."""
    size_bytes: int = 0
    """receive, broadcast_bytes: the number of bytes received."""
    data: bytes = b""
    """broadcast_bytes: the root's data."""


class Error(RuntimeError):
    """A failed call. If `code` is ABORTED, the group is still usable and `outcome` has its view."""

    __module__ = "shoal"

    def __init__(self, code: int, message: str, outcome: Outcome | None = None) -> None:
        super().__init__(code, message, outcome)
        self.code = Code(code)
        self.message = message
        self.outcome = outcome
        if self.code == Code.CANCELLED:
            shorten_report_if_removal(self)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
