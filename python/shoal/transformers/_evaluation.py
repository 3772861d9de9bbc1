"""Divides the batches of an evaluation among the members."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import find_batch_size, recursively_apply, send_to_device

from shoal._frameworks.member import Member


class SharedPredictions:
    """Stands for `loader` in Trainer's evaluation loop, which then sees every batch.

    The members call `predict` on one batch each and exchange the outputs, before those batches are
    yielded. The batches of a lost member go to the survivors.
    """

    def __init__(self, member: Member, loader: Any, predict: Callable[[Any], Any]) -> None:
        self._member = member
        self._loader = loader
        self._predict = predict
        self._outputs: collections.deque[Any] = collections.deque()
        self._sample_count: int | None = None  # Of the batch that was yielded last.

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        for batches in itertools.batched(self._loader, self._member.group.size):
            self._outputs.extend(self._predict_batches(batches))
            for batch in batches:
                self._sample_count = find_batch_size(batch)
                yield batch

    def take_output(self) -> Any:
        """Returns the output for the batch that was yielded last, on the CPU."""
        return self._outputs.popleft()

    def trim_values(self, batch_size: int, values: Any) -> Any:
        """Cuts `values` to the size of a short batch, whose loss Trainer repeats too often."""
        count = self._sample_count
        if count is None or count >= batch_size:
            return values
        return recursively_apply(lambda tensor: tensor[:count], values)

    def _predict_batches(self, batches: tuple[Any, ...]) -> list[Any]:
        group = self._member.group
        computed: dict[int, Any] = {}
        while True:
            own_indices = range(group.rank, len(batches), group.size)
            for index in own_indices:
                if index not in computed:
                    computed[index] = send_to_device(self._predict(batches[index]), "cpu")
            own_outputs = {index: computed[index] for index in own_indices}
            if outputs := self._member.gather_objects(own_outputs, len(batches)):
                return list(outputs.values())
