"""Runs a member's forward and backward passes for one step."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call

from shoal._frameworks.batches import MicroBatch, Step
from shoal._frameworks.member import Member
from shoal.lightning._metrics import BatchRecord, TrainingMetrics


class GlobalBatchResult(NamedTuple):
    outputs: dict[str, Any]
    """What `training_step` returned for one of this member's batches, with the global loss."""
    records: list[BatchRecord]


class _BatchResult(NamedTuple):
    global_batch_index: int
    loss: float | None
    record: BatchRecord


def transfer_batches(trainer: Trainer, member: Member, step: Step) -> None:
    """Converts the batches of `step` and moves them to the device, through the module's hooks."""
    for index, batch in enumerate(step.batches):
        member.seed_batch(batch, stream_index=1)
        data = trainer.precision_plugin.convert_input(batch.data)
        data = trainer.lightning_module._on_before_batch_transfer(data, dataloader_idx=0)
        data = call._call_strategy_hook(trainer, "batch_to_device", data, dataloader_idx=0)
        step.batches[index] = batch._replace(data=data)


def select_batch(step: Step, global_batch_index: int) -> MicroBatch:
    """Returns a batch of this member to show to hooks, if possible from that global batch."""
    return min(step.batches, key=lambda batch: abs(batch.global_batch_index - global_batch_index))


def compute_gradients(
    trainer: Trainer, member: Member, metrics: TrainingMetrics, step: Step
) -> list[GlobalBatchResult] | None:
    """Returns None if the step is discarded."""
    own_results = []
    outputs: dict[int, ClosureResult] = {}
    for batch in step.batches:
        with (
            member.run_micro_batch(batch, is_last=batch is step.batches[-1]),
            metrics.record_batch(batch.data, batch.fraction) as record,
            torch.enable_grad(),
        ):
            output = outputs[batch.step_index] = _train_micro_batch(trainer, step, batch)
        if not batch.is_padding:
            loss = None if output.loss is None else output.loss.item() * batch.fraction
            own_results.append(_BatchResult(batch.global_batch_index, loss, record))
    if (gathered := member.commit(own_results)) is None:
        return None

    results = []
    for index in range(step.global_batch_count):
        parts = [part for own in gathered for part in own if part.global_batch_index == index]
        merged = dict(outputs[select_batch(step, index).step_index].extra)
        if losses := [part.loss for part in parts if part.loss is not None]:
            merged["loss"] = torch.tensor(sum(losses), device=trainer.strategy.root_device)
        results.append(GlobalBatchResult(merged, [part.record for part in parts]))
    return results


def _train_micro_batch(trainer: Trainer, step: Step, batch: MicroBatch) -> ClosureResult:
    loop, module, precision = (
        trainer.fit_loop.epoch_loop,
        trainer.lightning_module,
        trainer.precision_plugin,
    )
    batch_index = loop.batch_idx + batch.global_batch_index
    arguments: Mapping[str, Any] = loop._build_kwargs(OrderedDict(), batch.data, batch_index)
    output = ClosureResult.from_training_step_output(
        call._call_strategy_hook(trainer, "training_step", *arguments.values()),
        trainer.accumulate_grad_batches,
    )
    if output.closure_loss is not None:
        # on_after_backward is left until the gradients are reduced, as it finds them under DDP.
        loss = precision.pre_backward(output.closure_loss * step.get_loss_scale(batch), module)
        precision.backward(loss, module, trainer.optimizers[0])
        output.closure_loss = None
    return output
