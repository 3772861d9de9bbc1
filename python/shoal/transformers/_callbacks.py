"""Copies the state of Trainer's callbacks, and prepares them on a new rank 0."""

from collections.abc import Iterable
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

_RANK_ATTRIBUTES = frozenset(
    ["is_world_process_zero", "is_local_process_zero", "should_save", "process_index"]
)


def get_callback_states(callbacks: Iterable[TrainerCallback]) -> dict[str, dict[str, Any]]:
    return {key: callback.state()["attributes"] for key, callback in _index(callbacks).items()}


def load_callback_states(
    callbacks: Iterable[TrainerCallback], states: dict[str, dict[str, Any]]
) -> None:
    for key, callback in _index(callbacks).items():
        for name, value in states.get(key, {}).items():
            setattr(callback, name, value)


def _index(callbacks: Iterable[TrainerCallback]) -> dict[str, Any]:
    """Returns the exportable callbacks, keyed by class and by index within that class."""
    names: list[str] = []
    indexed = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            names.append(name := type(callback).__name__)
            indexed[f"{name}.{names.count(name)}"] = callback
    return indexed


def promote_callbacks(trainer: Trainer) -> None:
    """Repeats `on_train_begin` for the callbacks that open a log or a bar only on rank 0.

    Attributes that already had a value keep it, so that a callback loses no history.
    """
    handler = trainer.callback_handler
    callbacks = handler.callbacks
    try:
        for callback in filter(_depends_on_rank, callbacks):
            values = {name: value for name, value in vars(callback).items() if value is not None}
            if "_initialized" in values:  # Integrations, such as WandbCallback, set up only once.
                callback._initialized = False
                del values["_initialized"]
            handler.callbacks = [callback]
            handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
            vars(callback).update(values)
            if isinstance(callback, ProgressCallback):
                callback.current_step = 0  # Where its new bar stands.
    finally:
        handler.callbacks = callbacks


def _depends_on_rank(callback: TrainerCallback) -> bool:
    """Returns whether the code that starts `callback` reads the rank."""
    methods = (
        vars(base).get(name)
        for base in type(callback).__mro__
        for name in ("on_train_begin", "setup")
    )
    return any(
        _RANK_ATTRIBUTES.intersection(method.__code__.co_names)
        for method in methods
        if hasattr(method, "__code__") and method is not None
    )
