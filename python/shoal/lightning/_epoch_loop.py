"""Lightning's loop over one epoch, on the steps of shoal.torch.

To Lightning, a batch is a global batch. With accumulation, all passes of a step run during its
first batch, since only a whole step can be discarded. The other batches then call their hooks.
"""

import enum
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.loops import _Loop, _TrainingEpochLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import move_data_to_device

from shoal import Code, Error
from shoal._frameworks.batches import Step
from shoal._frameworks.member import Member
from shoal.lightning._gradients import (
    GlobalBatchResult,
    compute_gradients,
    select_batch,
    transfer_batches,
)
from shoal.lightning._metrics import TrainingMetrics


class Stage(enum.StrEnum):
    """Where the loop is, and so what remains to do for a run that resumes there."""

    EPOCH_START = enum.auto()
    STEP_START = enum.auto()
    STEP_BEGUN = enum.auto()
    """on_train_batch_start has run, and does not run again if the step is repeated."""
    STEP_COMMITTED = enum.auto()
    """The gradients are reduced but not applied. A run cannot resume here."""
    BATCH_END = enum.auto()
    VALIDATION = enum.auto()
    STEPS_END = enum.auto()
    EPOCH_END = enum.auto()


class EpochLoop(_TrainingEpochLoop):
    member: Member
    stage: Stage
    are_members_aligned: bool
    """Whether all members run the current hook, so that it may call collectives."""

    def initialize(self) -> None:
        self.stage = Stage.EPOCH_START
        self.are_members_aligned = False
        self._metrics = TrainingMetrics(self.trainer.lightning_module)
        self._pending_batch_count = 0  # The batches of the step after the current one.
        self._step_start_position: dict[str, Any] | None = None

    def run(self, data_fetcher: Any) -> None:
        self._data_fetcher = data_fetcher
        if self.stage is Stage.EPOCH_START:
            self.reset()
            self.stage = Stage.STEP_START
        elif self.stage in (Stage.BATCH_END, Stage.VALIDATION):
            self.are_members_aligned = True
            self._finish_batch()
        if self.stage is not Stage.STEPS_END:
            if self.stage is Stage.STEP_BEGUN or not self.done:
                self._run_steps()
            self.member.end_epoch(self.trainer.current_epoch)
        self.are_members_aligned = True
        self.stage = Stage.EPOCH_END

    def _run_steps(self) -> None:
        trainer: Any = self.trainer
        self.are_members_aligned = False
        for step in self.member.iterate_steps(
            trainer.fit_loop._combined_loader.flattened[0],
            trainer.accumulate_grad_batches,
            global_batch_limit=trainer.num_training_batches,
        ):
            if not self._run_step(step):
                return
            self.are_members_aligned = False
        self.are_members_aligned = True
        self._end_stream()

    def _run_step(self, step: Step) -> bool:
        """Returns whether the epoch continues."""
        trainer, optimization = self.trainer, self.automatic_optimization
        self._step_start_position = self.get_position() if step.global_batch_count > 1 else None
        transfer_batches(trainer, self.member, step)
        if self.stage is Stage.STEP_START:
            self.stage = Stage.STEP_BEGUN
            self.are_members_aligned = True
            if not self._begin_batch(select_batch(step, 0).data):
                self.member.cancel_step()
                return False
            optimization._on_before_zero_grad(trainer.optimizers[0])
            optimization._optimizer_zero_grad(self.batch_idx, trainer.optimizers[0])
        self.are_members_aligned = False
        with trainer.profiler.profile("run_training_batch"):
            results = compute_gradients(trainer, self.member, self._metrics, step)
        if results is None:
            return True
        self.are_members_aligned = True
        for index, result in enumerate(results):
            self.stage = Stage.STEP_COMMITTED
            self._pending_batch_count = len(results) - 1 - index
            batch = select_batch(step, index).data
            if index > 0 and not self._begin_batch(batch):
                return False
            self._end_batch(batch, result)
            if self.done:
                return False
        return True

    def _begin_batch(self, batch: Any) -> bool:
        """Returns False if the module asks to skip the rest of the epoch."""
        trainer, progress = self.trainer, self.batch_progress
        module = trainer.lightning_module
        progress.increment_ready()
        progress.increment_started()
        progress.is_last_batch = progress.current.ready == trainer.num_training_batches
        trainer.strategy.update_progress_bar()
        trainer._logger_connector.on_batch_start(batch)
        arguments = "on_train_batch_start", batch, self.batch_idx
        call._call_callback_hooks(trainer, *arguments)
        response = call._call_lightning_module_hook(trainer, *arguments)
        can_skip = type(module).on_train_batch_start is not LightningModule.on_train_batch_start
        if not (can_skip and self.member.reduce_any(response == -1)[0]):
            return True
        progress.increment_processed()
        progress.is_last_batch = True
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        return False

    def _end_batch(self, batch: Any, result: GlobalBatchResult) -> None:
        trainer = self.trainer
        self._metrics.apply_records(result.records)
        if not self._should_accumulate():
            self._step_optimizer(result.outputs.get("loss"))
        self.batch_progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self.stage = Stage.BATCH_END
        arguments = "on_train_batch_end", result.outputs, batch, self.batch_idx
        call._call_callback_hooks(trainer, *arguments)
        call._call_lightning_module_hook(trainer, *arguments)
        trainer._logger_connector.on_batch_end()
        trainer._logger_connector.update_train_step_metrics()
        self._finish_batch()

    def _step_optimizer(self, loss: Any) -> None:
        trainer = self.trainer
        call_count = 0

        def get_loss() -> Any:
            nonlocal call_count
            call_count += 1
            if call_count > 1:
                raise Error(
                    Code.FAILED_PRECONDITION,
                    "the optimizer has called its closure twice, but ElasticStrategy computes "
                    "the gradients only once in a step",
                )
            if loss is not None:
                trainer.precision_plugin.post_backward(loss, trainer.lightning_module)
            return loss

        self.automatic_optimization._optimizer_step(self.batch_idx, get_loss)

    def _finish_batch(self) -> None:
        """Runs what follows on_train_batch_end, or the rest of that after validation."""
        if self.stage is Stage.BATCH_END:
            self.batch_progress.increment_completed()
            self.share_stop_request()
            if self._is_validation_due():
                self.stage = Stage.VALIDATION
                self._validate()
        self.update_lr_schedulers("step", update_plateau_schedulers=True)
        self._batches_that_stepped += not self._should_accumulate()
        self._save_loggers_on_train_batch_end()
        self.stage = Stage.STEP_START

    def _end_stream(self) -> None:
        """Runs what belongs to the last batch, which in a stream is known only afterwards."""
        if self.batch_progress.current.ready == 0:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"train_dataloader has no global batch in epoch {self.trainer.current_epoch}",
            )
        has_validated = self._is_validation_due()
        self.batch_progress.is_last_batch = True
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self.stage = Stage.STEPS_END
        if self._is_validation_due() and not has_validated:
            self._batches_that_stepped -= 1  # The step at which the results are logged.
            self._validate()
            self._batches_that_stepped += 1

    def _is_validation_due(self) -> bool:
        is_due = self._should_check_val_fx(self._data_fetcher)
        if self.trainer._val_check_time_interval is None:
            return is_due
        return self.member.reduce_any(is_due)[0]

    def _validate(self) -> None:
        trainer = self.trainer
        is_first_iteration = trainer._logger_connector._first_loop_iter
        trainer.validating = True
        if not self._should_accumulate():
            call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        self.val_loop.run()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = is_first_iteration
        self.share_stop_request()

    def share_stop_request(self) -> None:
        (self.trainer.should_stop,) = self.member.reduce_any(self.trainer.should_stop)

    def reset(self) -> None:
        super().reset()
        self._pending_batch_count = 0

    def _should_accumulate(self) -> bool:
        return self._pending_batch_count > 0

    def _get_monitor_value(self, key: str) -> Any:
        """Returns rank 0's, so that all members' schedulers make the same decision."""
        value = super()._get_monitor_value(key)
        return self.member.compute_on_rank_zero(lambda: move_data_to_device(value, "cpu"))

    # ---- The position, for a joining member or a checkpoint ----

    def get_position(self) -> dict[str, Any] | None:
        """Returns the latest position from which a run can resume with the current weights."""
        is_within_step = self.stage is Stage.STEP_COMMITTED or self._should_accumulate()
        if is_within_step and self.stage not in (Stage.EPOCH_END, Stage.EPOCH_START):
            return self._step_start_position
        trainer = self.trainer
        return {
            "stage": str(self.stage),
            "epoch": trainer.current_epoch,
            "progress": self.member.progress.state_dict(),
            "loop": self.state_dict(),
            "metrics": self._metrics.state_dict(),
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "should_stop": trainer.should_stop,
        }

    def load_position(self, position: dict[str, Any]) -> None:
        """Loads all of `position` but the epoch and the position in the data."""
        trainer, connector = self.trainer, self.trainer._logger_connector
        self.stage = Stage(position["stage"])
        self.load_state_dict(position["loop"])
        clear_restart(self)
        self._metrics.load_state_dict(position["metrics"])
        connector._callback_metrics = move_data_to_device(
            position["callback_metrics"], trainer.strategy.root_device
        )
        if self.stage not in (Stage.EPOCH_START, Stage.EPOCH_END):
            connector._first_loop_iter = False if self.batch_progress.current.ready else None
        trainer.should_stop = position["should_stop"]


def clear_restart(loop: _Loop) -> None:
    """Disables Lightning's own logic for resuming, which repeats or skips work."""
    loop._restarting = loop._resuming_from_checkpoint = False
    for child in vars(loop).values():
        if isinstance(child, _Loop):
            clear_restart(child)
