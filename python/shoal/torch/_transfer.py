"""Decides who sends the state to whom, until every member has it.

The members proceed in rounds. Each round starts with an exchange of who has the state, and pairs
each sender with one member that lacks it. The senders are the oldest member that has the state and
those that it has already reached, so n members are served in log2(n) rounds and the other survivors
take no part. A pair that loses either side is simply repeated in the next round.

State that is captured at the start of a step includes the effect of the code before that step, such
as a scheduler's step at the start of the epoch. Its receiver runs that code again on the way to its
first step, so it then restores the state, in a second series of rounds.
"""

import enum
from collections.abc import Callable

from shoal import Code, Error, Group
from shoal.torch._agreement import gather_values
from shoal.torch._packing import Packed, compute_checksum, compute_fingerprint, pack_value
from shoal.torch._state import State
from shoal.torch._state_messages import StateChannel
from shoal.torch._transport import TensorTransport

type Recovery = Callable[[], bool]
"""Called on all members when none has the state. Returns True on the one that has provided it."""


class _Status(enum.IntEnum):
    LACKS_STATE = 0
    HAS_STATE = 1
    HAS_RECEIVED_STATE = 2


class StateTransfer:
    def __init__(self, group: Group, state: State, transport: TensorTransport) -> None:
        self._group = group
        self._state = state
        self._channel = StateChannel(group, state, transport)
        # Until the first step: the loaded contents, if they were captured at the start of a step.
        self._step_contents: Packed | None = None
        self._fingerprint: object = None
        self._has_begun_receiving = False

    def load(self, contents: Packed, *, is_from_step: bool) -> None:
        """Loads `contents`, and keeps them for `restore_loaded_state` if `is_from_step`."""
        self._state.load(contents.unpack())
        self._step_contents = contents if is_from_step else None
        self._fingerprint = compute_fingerprint(contents.tensors) if is_from_step else None

    def compute_checksums(self) -> list[tuple[int, int]]:
        """Returns a checksum of each tensor of this member's state."""
        return [compute_checksum(tensor) for tensor in pack_value(self._state.capture()).tensors]

    def is_state_intact(self, checksums: list[tuple[int, int]]) -> bool:
        """Returns False if a transfer has changed the state that had `checksums`."""
        return not self._has_begun_receiving or self.compute_checksums() == checksums

    def receive_initial_state(self, recover: Recovery) -> None:
        """The counterpart of `send_to_joiners`, and also the call of all members at the start."""
        self._run_rounds(_Status.LACKS_STATE, recover)

    def restore_loaded_state(self, recover: Recovery) -> None:
        """Undoes the changes since `receive_initial_state`, if its state was from a step."""
        contents = self._step_contents
        if contents is None:
            return
        # The tensors are not copies, so if one was modified they must be transferred again.
        is_intact = compute_fingerprint(contents.tensors) == self._fingerprint
        if is_intact:
            self._state.load(contents.unpack())
        self._run_rounds(_Status.HAS_STATE if is_intact else _Status.LACKS_STATE, recover)

    def release_loaded_state(self) -> None:
        self._step_contents = None

    def send_to_joiners(self) -> None:
        """Serves the joining members' `receive_initial_state` and `restore_loaded_state`."""
        for _ in range(2):
            self._run_rounds(_Status.HAS_STATE, None)

    def _run_rounds(self, status: _Status, recover: Recovery | None) -> None:
        """`recover` is None on a member that is training, which always has the state."""
        try:
            while True:
                statuses = gather_values(self._group, status)
                receivers = [m for m in statuses if statuses[m] == _Status.LACKS_STATE]
                holders = [m for m in statuses if statuses[m] != _Status.LACKS_STATE]
                if not receivers:
                    return
                if holders:
                    relays = [m for m in holders[1:] if statuses[m] == _Status.HAS_RECEIVED_STATE]
                    pairs = list(zip([holders[0], *relays], receivers, strict=False))
                    is_from_step = recover is None or self._step_contents is not None
                    if self._run_own_pair(pairs, is_from_step=is_from_step):
                        status = _Status.HAS_RECEIVED_STATE
                elif recover is not None and recover():
                    status = _Status.HAS_STATE
        except BaseException:
            self._group.abort()  # A peer may be blocked in a message to or from this member.
            raise

    def _run_own_pair(self, pairs: list[tuple[int, int]], *, is_from_step: bool) -> bool:
        """Runs this member's (sender, receiver) pair, if any. Returns whether it received."""
        try:
            for sender, receiver in pairs:
                if sender == self._group.member:
                    self._channel.send(receiver, is_from_step=is_from_step)
                elif receiver == self._group.member:
                    self._has_begun_receiving = True
                    contents, is_from_step = self._channel.receive(sender)
                    self.load(contents, is_from_step=is_from_step)
                    return True
        except Error as error:
            if error.code != Code.ABORTED:
                raise
        return False
