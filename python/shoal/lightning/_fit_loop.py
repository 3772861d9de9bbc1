"""Lightning's loop over the epochs, which here also joins the job and resumes."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.loops import _FitLoop

from shoal._frameworks.batches import GlobalBatches
from shoal._frameworks.member import Member
from shoal._frameworks.run import Run, logger
from shoal.lightning._checkpoints import RECORD_KEY, Checkpoints, get_checkpoint_callbacks
from shoal.lightning._epoch_loop import EpochLoop, Stage, clear_restart
from shoal.lightning._logging import get_logger_versions, set_logger_versions
from shoal.lightning._validation import check_optimizers, reject_used

# These decide whether ModelCheckpoint calls a collective, but are not in its state_dict.
_CHECKPOINT_CALLBACK_ATTRIBUTES = (
    "dirpath",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


class _UnstartedBatches(GlobalBatches):
    """Yields nothing to Lightning's fetcher, which would start workers and read ahead."""

    is_started = False

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__() if self.is_started else iter(())


class _JoinState:
    """What a joining member needs besides the model and the optimizer."""

    def __init__(self, loop: "FitLoop") -> None:
        self._loop = loop
        self.epoch = 0

    def state_dict(self) -> dict[str, Any]:
        loop, trainer = self._loop, self._loop.trainer
        state: dict[str, Any] = {
            "directory": loop.checkpoints.directory,
            "logger_versions": get_logger_versions(trainer),
            "checkpoint_callbacks": [
                {name: getattr(callback, name) for name in _CHECKPOINT_CALLBACK_ATTRIBUTES}
                for callback in get_checkpoint_callbacks(trainer)
            ],
        }
        if loop.is_training:
            # Its tensors alias the model's and the optimizer's, so they are not sent twice.
            state["checkpoint"] = trainer._checkpoint_connector.dump_checkpoint(False)
            state["position"] = loop.epoch_loop.get_position()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loop, trainer = self._loop, self._loop.trainer
        loop.checkpoints.directory = state["directory"]
        set_logger_versions(trainer, state["logger_versions"])
        callbacks = get_checkpoint_callbacks(trainer)
        for callback, attributes in zip(callbacks, state["checkpoint_callbacks"], strict=True):
            vars(callback).update(attributes)
        if "checkpoint" in state:
            loop.restore_objects(state["checkpoint"], with_optimizer=False)
            loop.epoch_loop.load_position(state["position"])
            self.epoch = state["position"]["epoch"]


class FitLoop(_FitLoop):
    epoch_loop: EpochLoop
    member: Member | None
    is_training: bool
    """Whether this member has the run's state, and is training."""
    _weights_only: bool
    _run: Run | None
    _requested_run: Run | None
    """The run of the checkpoint that was passed to `fit`."""

    @classmethod
    def install(cls, loop: Any, *, weights_only: bool) -> "FitLoop":
        """Converts the trainer's `loop` in place, since it holds the limits and the data."""
        loop.__class__, loop.epoch_loop.__class__ = cls, EpochLoop
        loop.member, loop.is_training, loop._weights_only = None, False, weights_only
        loop._run = loop._requested_run = None
        loop.epoch_loop.are_members_aligned = False
        converted: FitLoop = loop
        return converted

    # ---- Data ----

    def wrap_loader(self, loader: Any) -> GlobalBatches:
        if self._run is None:
            self.checkpoints = Checkpoints(self.trainer, weights_only=self._weights_only)
            batch_size = getattr(loader, "batch_size", None) or 1
            self._run = Run(
                batch_size * self.trainer.accumulate_grad_batches, self.checkpoints.origin
            )
            if (saved_run := self.checkpoints.saved_run or self._requested_run) is not None:
                self._run.keep_step_size(saved_run)
        return _UnstartedBatches(loader, self._run.worker_count)

    def setup_data(self) -> None:
        super().setup_data()
        loaders = [] if self._combined_loader is None else self._combined_loader.flattened
        is_combined = bool(loaders) and self.trainer.train_dataloader is not loaders[0]
        reject_used(
            [(is_combined, "a collection of training loaders", "combine them in one data set")]
        )
        for loader in loaders:
            loader.is_started = True

    # ---- Training ----

    def run(self) -> None:
        trainer: Any = self.trainer
        check_optimizers(trainer)
        self.setup_data()
        if self._combined_loader is None or self.max_batches == 0:
            super().run()
            return
        if self._run is None:  # The loader of an earlier fit, outside a job.
            self._combined_loader.flattened = [self.wrap_loader(trainer.train_dataloader.loader)]
        assert self._run is not None
        clear_restart(self)
        self.epoch_loop.initialize()
        trainer._signal_connector.teardown()  # Its handler would end the run without a checkpoint.
        join_state = _JoinState(self)
        member = self.member = self.epoch_loop.member = Member(
            trainer.lightning_module,
            trainer.optimizers[0],
            self._run,
            [join_state],
            save=lambda: trainer.save_checkpoint(self.checkpoints.preemption_path, False),
            on_view=trainer.strategy.set_rank,
        )
        if member.is_joining:
            self._set_epoch(join_state.epoch)
        else:
            member.progress.epoch = trainer.current_epoch
        with member.train(self.checkpoints.find_checkpoint, self._load_checkpoint):
            self.is_training = True
            trainer.strategy.update_progress_bar(is_in_epoch=False)
            super().run()
            if member.group.rank == 0:
                self.checkpoints.remove_leftovers()
        self.is_training = False
        self.epoch_loop.are_members_aligned = True

    def on_advance_start(self) -> None:
        # A joining member runs the hooks of the epoch's start alone.
        self.epoch_loop.are_members_aligned = False
        connector = self.trainer._logger_connector
        is_first_iteration, connector._first_loop_iter = connector._first_loop_iter, None
        super().on_advance_start()
        connector._first_loop_iter = is_first_iteration

    def on_advance_end(self) -> None:
        # Lightning reduces the epoch's metrics on first use, which may be in rank 0's progress bar.
        for result in self.epoch_loop._results.values():
            result._computed = None
        self.trainer._logger_connector.epoch_end_reached()
        self.epoch_loop._results.metrics(on_step=False)
        super().on_advance_end()
        self.epoch_loop.stage = Stage.EPOCH_START
        self.epoch_loop.share_stop_request()

    def _set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next to start."""
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(epoch)

    # ---- Checkpoints ----

    def read_requested_run(self) -> None:
        """Must be called while Lightning holds the checkpoint that was passed to `fit`."""
        if record := self.trainer._checkpoint_connector._loaded_checkpoint.get(RECORD_KEY):
            self._requested_run = Run(**record["run"])

    def add_record(self, checkpoint: dict[str, Any]) -> None:
        """Adds what a run needs to resume from `checkpoint`, if it can."""
        if self.member is None or self.trainer.interrupted or "optimizer_states" not in checkpoint:
            return
        if (position := self.epoch_loop.get_position()) is not None:
            checkpoint[RECORD_KEY] = {"run": self.member.run.state_dict(), "position": position}
            if self.is_training:
                self.checkpoints.write_run(self.member.run)

    def restore_objects(self, checkpoint: dict[str, Any], *, with_optimizer: bool) -> None:
        """Loads all of `checkpoint` but the loops' counters."""
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_lr_schedulers()
        if with_optimizer:
            connector.restore_optimizers()
        connector._loaded_checkpoint = {}

    def _load_checkpoint(self, path: str) -> None:
        member, loop, trainer = self.member, self.epoch_loop, self.trainer
        assert member is not None
        if member.group.rank == 0:
            logger.warning("shoal: resuming from the checkpoint %s", path)
        checkpoint = self.checkpoints.read_checkpoint(path)
        if (record := checkpoint.get(RECORD_KEY)) is None:
            self._adopt_restored_counters(member)
            return
        self.restore_objects(checkpoint, with_optimizer=True)
        member.run.continue_run(Run(**record["run"]))
        position = record["position"]
        member.progress.load_state_dict(position["progress"])
        loop.load_position(position)
        self._set_epoch(position["epoch"])
        for callback in get_checkpoint_callbacks(trainer):
            if path in (
                callback.best_model_path,
                callback.last_model_path,
                *callback.best_k_models,
            ):
                callback._last_global_step_saved = trainer.global_step
        if loop.stage is Stage.EPOCH_END:  # Only this follows the hooks that save.
            if loop._num_ready_batches_reached():
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            trainer._logger_connector.reset_results()
            self._set_epoch(position["epoch"] + 1)
            loop.stage = Stage.EPOCH_START

    def _adopt_restored_counters(self, member: Member) -> None:
        """Continues from a checkpoint of another strategy, which Lightning has loaded."""
        trainer, loop = self.trainer, self.epoch_loop
        epochs, batches = self.epoch_progress.current, loop.batch_progress
        is_within_epoch = epochs.processed < epochs.started
        member.progress.step = trainer.global_step
        member.progress.epoch = epochs.processed
        if is_within_epoch:
            member.progress.batch = batches.current.ready // trainer.accumulate_grad_batches
            batch_count = batches.current.ready
            if not batches.is_last_batch:
                batch_count = member.progress.batch * trainer.accumulate_grad_batches
            batches.current.reset()
            batches.current.increment_by(batch_count)
            loop._batches_that_stepped = trainer.global_step
            loop.stage = Stage.STEP_START
        self._set_epoch(member.progress.epoch)
