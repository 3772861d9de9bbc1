"""The position of training."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Progress:
    """The training position. Save it with a checkpoint, and pass it to Elastic to resume."""

    step: int = 0
    """The number of steps applied."""
    epoch: int = 0
    """The number of complete passes over the data."""
    batch: int = 0
    """The number of steps applied in the current pass."""
    data: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """The seed of the samples' order, and the position in that order or in a stream."""

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
