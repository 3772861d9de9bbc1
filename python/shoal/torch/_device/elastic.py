"""The collectives of elastic steps over a device group, which is replaced with each view."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import Code, Error, Group
from shoal.torch._device.agreement import (
    DeviceFailureError,
    agree_on_completion,
    agree_on_connection,
)
from shoal.torch._device.backends import DeviceBackend
from shoal.torch._device.group import DeviceGroup


class Session:
    """A new device group for the current view of `group`, and calls that run in the background.

    Calls report no failure. Their results are undefined until finish() has returned True.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.epoch = group.epoch
        self.device_group = DeviceGroup(group, device)
        self._group = group
        self._device = device
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)

    def connect(self) -> bool:
        """A collective. Fails as agree_on_connection does."""
        return agree_on_connection(self._group, self.device_group)

    def start_allreduce(self, tensor: Tensor) -> None:
        self._start_call("allreduce", tensor, dist.AllreduceOptions())

    def start_broadcast(self, tensor: Tensor, root: int) -> None:
        options: Any = dist.BroadcastOptions()
        options.rootRank = root
        self._start_call("broadcast", tensor, options)

    def _start_call(self, name: str, tensor: Tensor, options: Any) -> None:
        if self._group.epoch != self.epoch:
            return
        options.asyncOp = False  # NCCL then uses the current stream.

        def start(backend: DeviceBackend) -> None:
            work = getattr(backend.process_group, name)([tensor], options)
            backend.record_call(work, is_async=False)

        try:
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self.device_group.call(start)
        except RuntimeError as error:
            self.device_group.fail(error)

    def finish(self) -> bool:
        """A collective that waits for all members' calls. Fails as agree_on_completion does."""
        return self._group.epoch == self.epoch and agree_on_completion(
            self._group, self.device_group
        )

    def close(self) -> None:
        """Aborts the calls in progress. Their tensors may be freed, but must not be reused."""
        self.device_group.close()
        if self._stream is not None:
            # The allocator may give a freed tensor's memory to the current stream at once.
            with contextlib.suppress(RuntimeError):  # Raised if the CUDA context is broken.
                torch.cuda.current_stream(self._device).wait_stream(self._stream)


class DeviceCollectives:
    """The StepCollectives of a model on `device`."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.device = device
        self.can_overlap = False
        self.may_write_after_failure = True
        self._group = group
        self._session: Session | None = None  # None in a view of one member.

    def connect(self) -> bool:
        if self._session is not None and self._session.epoch == self._group.epoch:
            return True
        self._close_session()
        if self._group.size == 1:
            return True
        self._session = Session(self._group, self.device)
        return self._decide(self._session.connect)

    def start_allreduce(self, tensor: Tensor) -> None:
        if self._session is not None:
            self._session.start_allreduce(tensor)

    allreduce = start_allreduce

    def broadcast(self, tensor: Tensor) -> None:
        if self._session is not None:
            self._session.start_broadcast(tensor, 0)

    def begin_commit(self) -> None:
        # A device group's first calls may open connections, and block until all members make them.
        # So in its first step they do not overlap with the program's code, and follow a barrier.
        if self._session is not None and not self.can_overlap:
            self._group.barrier()

    def finish(self) -> None:
        if self._session is not None and self._decide(self._session.finish):
            self.can_overlap = True

    def close(self) -> None:
        session = self._session
        self._close_session()
        if session is not None:
            session.device_group.wait_until_unwatched()

    def _close_session(self) -> None:
        session, self._session = self._session, None
        self.can_overlap = False
        if session is not None:
            session.close()

    def _decide(self, vote: Callable[[], bool]) -> bool:
        """Returns the result of `vote`. After False, the view has changed."""
        has_succeeded = False
        try:
            has_succeeded = vote()
        except DeviceFailureError as error:
            self._remove_member(error.rank)
        except torch.AcceleratorError:
            self._group.abort()  # The others continue, even if the program handles this error.
            raise
        finally:
            if not has_succeeded:
                self._close_session()
        return has_succeeded

    def _remove_member(self, rank: int) -> None:
        """Makes the member at `rank` fail, so that the job replaces it. A collective."""
        if rank != self._group.rank:
            self._group.barrier()
            return
        assert self._session is not None
        cause = self._session.device_group.copy_failure()
        self._group.abort()
        raise Error(
            Code.INTERNAL,
            f"member {self._group.member} cannot use {self.device}: {cause.message}",
        )
