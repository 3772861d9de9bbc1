"""Makes Accelerate see a single process, whose index is this member's rank.

This module may be imported while Accelerate is, as soon as `accelerate.state` is complete.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from accelerate.state import PartialState

from shoal import Code, Error
from shoal._frameworks.member import get_initial_rank
from shoal.torch import Elastic
from shoal.torch._data.step import get_size_max

# Accelerate creates a process group if it finds one of these.
_LAUNCHER_VARIABLES = (
    "LOCAL_RANK",
    "WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)


@functools.cache
def prevent_process_group() -> None:
    """In an elastic job that uses TrainingArguments, stops Accelerate from creating a group.

    A replacement would wait forever for the other members to create that group with it.
    """
    initialize = PartialState.__init__

    @functools.wraps(initialize)
    def initialize_alone(state: PartialState, *arguments: Any, **options: Any) -> None:
        if (
            PartialState._shared_state
            or not is_elastic_job()
            or "transformers.training_args" not in sys.modules
            or dist.is_initialized()
        ):
            initialize(state, *arguments, **options)
            return
        with hide_launcher_variables():
            initialize(state, *arguments, **options | {"backend": None})
        set_rank(state, get_initial_rank())
        if get_size_max() > 1:
            _reject_unsynchronized_steps()

    PartialState.__init__ = initialize_alone


@functools.cache
def _reject_unsynchronized_steps() -> None:
    """Makes an optimizer's step fail unless an Elastic reduces its gradients."""
    from accelerate.optimizer import AcceleratedOptimizer  # It imports accelerate.state.

    step = AcceleratedOptimizer.step

    @functools.wraps(step)
    def run_checked_step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        hooks = unwrap_optimizer(optimizer)._optimizer_step_pre_hooks.values()
        if not any(isinstance(getattr(hook, "__self__", None), Elastic) for hook in hooks):
            raise Error(
                Code.FAILED_PRECONDITION,
                "Trainer and Accelerate have no process group in an elastic job, so each worker "
                "would train alone: use shoal.transformers.ElasticTrainer, or a fixed job (-n N)",
            )
        return step(optimizer, *arguments, **options)

    AcceleratedOptimizer.step = run_checked_step


def unwrap_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer inside Accelerate's wrappers."""
    while hasattr(optimizer, "accelerator_state"):
        optimizer = optimizer.optimizer
    return optimizer


def set_rank(state: Any, rank: int) -> None:
    """Sets what `should_save`, `is_world_process_zero` and `is_main_process` derive from."""
    state.process_index = state.local_process_index = rank


def is_elastic_job() -> bool:
    return os.environ.get("SHOAL_ELASTIC") == "1"


@contextlib.contextmanager
def hide_launcher_variables() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _LAUNCHER_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
