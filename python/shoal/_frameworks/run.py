"""The identity and the global batch size of a run, which may span several jobs."""

import dataclasses
import logging
import os
import uuid
from typing import Any

import torch

from shoal import Code, Error
from shoal.torch._data.step import get_size_max

logger = logging.getLogger("shoal")


def get_job_id() -> str | None:
    return os.environ.get("SHOAL_JOB")


@dataclasses.dataclass
class Run:
    """Sent to joining members, and saved with each checkpoint."""

    batch_size: int
    """The number of samples in a step for each of `worker_count` workers."""
    origin: str | None
    """The checkpoint that the program asked to start from."""
    worker_count: int = dataclasses.field(default_factory=get_size_max)
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    job_id: str | None = dataclasses.field(default_factory=get_job_id)
    seed: int = dataclasses.field(default_factory=torch.initial_seed)
    is_started: bool = False

    @property
    def step_size(self) -> int:
        return self.batch_size * self.worker_count

    @property
    def is_current_job(self) -> bool:
        return self.job_id is not None and self.job_id == get_job_id()

    def keep_step_size(self, saved: "Run") -> None:
        """Sets `worker_count` so that a step has as many samples as in `saved`."""
        worker_count, remainder = divmod(saved.step_size, self.batch_size)
        if remainder:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"the run to resume has {saved.step_size} samples in a step, which is not a "
                f"multiple of the batch size times the accumulation, {self.batch_size}: change "
                "those, or start a new run in another directory",
            )
        if worker_count != self.worker_count:
            logger.warning(
                "shoal: keeping the %d samples per step of the run to resume, which is the share "
                "of %d workers, not %d",
                saved.step_size,
                worker_count,
                self.worker_count,
            )
        self.worker_count = worker_count

    def continue_run(self, saved: "Run") -> None:
        self._check_step_size(saved, "the checkpoint")
        self.seed = saved.seed
        if saved.origin == self.origin:
            self.id = saved.id

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_step_size(Run(**state), "rank 0")
        vars(self).update(state)

    def _check_step_size(self, other: "Run", source: str) -> None:
        if other.step_size != self.step_size:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"this member has {self.step_size} samples in a step, but {source} has "
                f"{other.step_size}: all members need the same arguments and checkpoint directory",
            )
