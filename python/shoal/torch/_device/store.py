"""One member's replica of the key-value store through which a device group connects."""

import threading
from datetime import timedelta
from typing import Self

import torch.distributed as dist
from torch._C._distributed_c10d import Store

type Entries = dict[str, bytes]


class ReplicatedStore(Store):
    """Has the methods that NCCL and Gloo call. Its owner carries the entries between members."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._entries: Entries = {}
        self._unsent_entries: Entries = {}
        self._is_closed = False

    def take_unsent_entries(self) -> Entries:
        with self._changed:
            entries, self._unsent_entries = self._unsent_entries, {}
        return entries

    def add_entries(self, entries: Entries) -> None:
        with self._changed:
            self._entries |= entries
            self._changed.notify_all()

    def close(self) -> None:
        """Makes all waits for a missing key fail."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    # ---- Called by PyTorch ----

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        with self._changed:
            self._unsent_entries[key] = data
            self.add_entries({key: data})

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Ignores `timeout`: the store is closed if the member that sets a key is late or lost."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self.check(keys))
        if not self.check(keys):
            raise dist.DistStoreError(f"the store was closed while waiting for the keys {keys}")

    def clone(self) -> Self:
        return self
