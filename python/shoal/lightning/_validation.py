"""Rejects the options of Lightning that cannot work when members are lost or join."""

import inspect
from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer, callbacks

from shoal import Code, Error

_CALLBACK_REASONS = {
    callbacks.BaseFinetuning: "it adds parameter groups, which a joining member would lack",
    callbacks.ModelPruning: "it replaces parameters during training",
    callbacks.StochasticWeightAveraging: "it replaces the scheduler; use WeightAveraging",
    callbacks.BatchSizeFinder: "it runs trial steps; tune in a single process first",
    callbacks.LearningRateFinder: "it runs trial steps; tune in a single process first",
}


def reject_used(rules: Iterable[tuple[object, str, str]]) -> None:
    """Each rule is whether an option is used, its name, and the reason that it cannot work."""
    for is_used, option, reason in rules:
        if is_used:
            raise Error(
                Code.INVALID_ARGUMENT, f"ElasticStrategy does not support {option}: {reason}"
            )


def check_trainer(trainer: Trainer) -> None:
    module = trainer.lightning_module
    reject_used(
        [
            (
                not module.automatic_optimization,
                "manual optimization",
                "training_step applies its own updates, so a step could not be discarded",
            ),
            (
                "dataloader_iter" in inspect.signature(module.training_step).parameters,
                "training_step(dataloader_iter)",
                "the batches of a step must be known in order to repeat it",
            ),
            (
                trainer._accelerator_connector._layer_sync,
                "sync_batchnorm",
                "members run different numbers of batches in a step",
            ),
            *(
                (isinstance(callback, base), type(callback).__name__, reason)
                for callback in trainer.callbacks
                for base, reason in _CALLBACK_REASONS.items()
            ),
        ]
    )


def check_optimizers(trainer: Trainer) -> None:
    reject_used(
        (
            isinstance(optimizer, torch.optim.LBFGS),
            "LBFGS",
            "it evaluates the loss several times in a step",
        )
        for optimizer in trainer.optimizers
    )
