"""Hugging Face's Trainer, with its training loop on the steps of shoal.torch."""

import functools
import inspect
import itertools
import math
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import accelerate.optimizer
import torch
from transformers import Trainer, TrainerControl, TrainingArguments
from transformers.optimization import GreedyLR
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from shoal import Code, Error
from shoal._frameworks.accelerate_state import set_rank, unwrap_optimizer
from shoal._frameworks.batches import GlobalBatches, MicroBatch, Step
from shoal._frameworks.member import Member
from shoal._frameworks.run import Run, logger
from shoal.transformers._attributes import replace_attributes
from shoal.transformers._callbacks import promote_callbacks
from shoal.transformers._checkpoints import RECORD_NAME, Checkpoints, read_record, read_run
from shoal.transformers._evaluation import SharedPredictions
from shoal.transformers._loop_state import LoopState
from shoal.transformers._process_state import use_single_process
from shoal.transformers._validation import check_arguments

# The decisions of callbacks. Each takes effect on all members if it is made on any.
_CONTROL_FLAGS = (
    "should_log",
    "should_evaluate",
    "should_save",
    "should_epoch_stop",
    "should_training_stop",
)


# Accelerate calls this twice in each optimizer step, and it searches sys.path each time.
_is_lomo_available = functools.cache(accelerate.optimizer.is_lomo_available)


class _Statistics(NamedTuple):
    """What one batch adds to the logs."""

    loss: float
    flop_count: float
    token_count: int


class ElasticTrainer(Trainer):
    """A Trainer that continues when members are lost or join. It takes Trainer's arguments.

    The global batch is `per_device_train_batch_size` times the job's maximum number of workers.
    """

    control: TrainerControl

    def __init__(self, *arguments: Any, **options: Any) -> None:
        bound = inspect.signature(super().__init__).bind_partial(*arguments, **options)
        if bound.arguments.get("args") is None:
            bound.arguments["args"] = TrainingArguments(output_dir="tmp_trainer")
        check_arguments(bound.arguments["args"], bound.arguments.get("model"))
        use_single_process(bound.arguments["args"])
        self._member: Member | None = None
        self._are_members_aligned = False  # Whether all members are at this point of the program.
        self._have_callbacks_begun = False
        self._resume_request: str | bool | None = None
        super().__init__(*bound.args, **bound.kwargs)
        self.accelerator.dataloader_config.dispatch_batches = False  # It would wait for rank 0.

    # ---- The training loop ----

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """Trains, from the newest checkpoint in `output_dir` if there is one.

        With a path, it starts there unless `output_dir` has a later checkpoint of that run. With
        False, it ignores the checkpoints of other jobs.
        """
        if trial is not None:
            raise Error(
                Code.INVALID_ARGUMENT,
                "ElasticTrainer does not support hyperparameter_search: start a job for each trial",
            )
        self._resume_request = resume_from_checkpoint
        return super().train(None, None, *arguments, **options)

    def _inner_training_loop(
        self, batch_size: int | None = None, *, ignore_keys_for_eval: Any = None, **_: Any
    ) -> Any:
        self.accelerator.free_memory()
        self._checkpoints = Checkpoints(self.args.output_dir, self._resume_request)
        self._run = Run(
            self._train_batch_size * self.args.gradient_accumulation_steps, self._checkpoints.origin
        )
        if (saved_run := self._checkpoints.find_saved_run()) is not None:
            self._run.keep_step_size(saved_run)
        loader = GlobalBatches(_unwrap_loader(self.get_train_dataloader()), self._run.worker_count)
        epoch_count, epoch_step_count, _count, sample_count, _size, epoch_length, step_count = (
            self.set_initial_training_values(self.args, loader)
        )
        initialize_state = functools.partial(
            self._init_training_state, step_count, epoch_step_count, epoch_count, trial=None
        )
        initialize_state(None)
        model, _loader = self._prepare_for_training(step_count, loader, None)
        model.zero_grad()
        member = self._join_job()

        def load_checkpoint(path: str) -> None:
            self._load_checkpoint(member, path, position=initialize_state(path))

        with member.train(self._checkpoints.find_checkpoint, load_checkpoint):
            self._call_callbacks("on_train_begin")
            self._have_callbacks_begun = True
            if self.args.eval_on_start and not member.is_joining:
                self._evaluate(None, ignore_keys_for_eval, skip_scheduler=True)
            while (
                member.progress.epoch < epoch_count
                and self.state.global_step < step_count
                and not self.control.should_training_stop
            ):
                self._train_epoch(member, model, loader, epoch_length, ignore_keys_for_eval)
        self._have_callbacks_begun = False
        self._are_members_aligned = True
        return self._finalize_training(None, sample_count, self._loop_state.start_time)

    def _join_job(self) -> Member:
        self._loop_state = LoopState(self)
        self._parameters = list(self.model.parameters())
        self._are_members_aligned = False
        others = [self._loop_state, self.lr_scheduler, self.accelerator.scaler]
        self._member = Member(
            self.model,
            unwrap_optimizer(self.optimizer),
            self._run,
            [other for other in others if other is not None],
            save=functools.partial(self._write_checkpoint, is_preempted=True),
            on_view=self._set_rank,
        )
        return self._member

    def _train_epoch(
        self, member: Member, model: Any, loader: GlobalBatches, length: int, ignore_keys: Any
    ) -> None:
        """Runs the rest of an epoch that has `length` global batches, or at most that many."""
        epoch, accumulation = member.progress.epoch, self.args.gradient_accumulation_steps
        report = functools.partial(self._report, member, model, epoch, ignore_keys)
        has_steps = member.progress.batch > 0
        gradient_norm = learning_rate = None
        self._call_callbacks("on_epoch_begin")
        for step in member.iterate_steps(loader, accumulation, count_items=self._count_items):
            has_steps = True
            if not self._loop_state.has_begun_step:
                self._call_callbacks("on_step_begin")
                self._loop_state.has_begun_step = True
            batch_count = member.progress.batch * accumulation + step.global_batch_count
            if not self._compute_gradients(member, model, step):
                continue
            self._loop_state.has_begun_step = False
            gradient_norm, learning_rate = self._apply_gradients(model)
            self.state.global_step += 1
            self.state.epoch = epoch + batch_count / length
            self._call_callbacks("on_step_end")
            report(gradient_norm, learning_rate)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                member.end_epoch(epoch)
                break
        if not has_steps:
            logger.warning("shoal: stopping, because epoch %d of train_dataset is empty", epoch)
            self.control.should_training_stop = True
        self._call_callbacks("on_epoch_end")
        report(gradient_norm, learning_rate)

    def _count_items(self, batches: list[Any]) -> float:
        """Returns NaN if the loss is not normalized by the number of labels."""
        count = self._get_num_items_in_batch(batches, self.args.device)
        return math.nan if count is None else float(count)

    def _compute_gradients(self, member: Member, model: Any, step: Step) -> bool:
        """Returns False if the step is discarded, and has then changed nothing."""
        self.current_gradient_accumulation_steps = step.global_batch_count
        # An overriding training_step may make several backward passes.
        can_overlap = type(self).training_step is Trainer.training_step
        own_statistics = []
        for batch in step.batches:
            is_last = batch is step.batches[-1]
            self.accelerator.gradient_state._set_sync_gradients(is_last)
            with member.run_micro_batch(batch, is_last=is_last and can_overlap):
                statistics = self._train_micro_batch(model, step, batch)
            if not batch.is_padding:
                own_statistics.append(statistics)
        if (gathered := member.commit(own_statistics)) is None:
            return False

        losses, flop_counts, token_counts = zip(*itertools.chain(*gathered), strict=True)
        loss = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
        if self.args.logging_nan_inf_filter and not math.isfinite(loss):
            unlogged_count = self.state.global_step - self._globalstep_last_logged
            loss = self._tr_loss / max(unlogged_count, 1)
        self._tr_loss += loss
        self.current_flos += sum(flop_counts)
        self.state.num_input_tokens_seen += sum(token_counts)
        for _ in range(step.global_batch_count - 1):
            self._call_callbacks("on_substep_end")
        return True

    def _train_micro_batch(self, model: Any, step: Step, batch: MicroBatch) -> _Statistics:
        # The loss is multiplied by batch.fraction, which cancels if it is divided by this count.
        item_count = None
        if not math.isnan(step.item_count):
            item_count = torch.tensor(
                step.item_count * batch.fraction, dtype=torch.float64, device=self.args.device
            )
        backward = self.accelerator.backward
        backward_count = 0

        def run_scaled_backward(loss: torch.Tensor, **options: Any) -> None:
            nonlocal backward_count
            backward_count += 1
            backward(loss * step.get_loss_scale(batch), **options)

        with replace_attributes(self.accelerator, backward=run_scaled_backward):
            loss = self.training_step(model, batch.data, item_count)
        if not backward_count and any(p.grad is not None for p in self._parameters):
            raise Error(
                Code.FAILED_PRECONDITION,
                "training_step must call self.accelerator.backward(loss), which weighs the batch",
            )
        with replace_attributes(self.state, num_input_tokens_seen=0):
            self._track_num_input_tokens(batch.data)
            token_count = self.state.num_input_tokens_seen
        flop_count = float(self.floating_point_ops(batch.data))
        return _Statistics(float(loss) * batch.fraction, flop_count, token_count)

    def _apply_gradients(self, model: Any) -> tuple[Any, float]:
        """Returns the gradient's norm and the learning rate that was used."""
        clipped_norm = self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        gradient_norm = self._get_grad_norm(model, grad_norm=clipped_norm)
        self._call_callbacks("on_pre_optimizer_step")
        with replace_attributes(accelerate.optimizer, is_lomo_available=_is_lomo_available):
            self.optimizer.step()
        self._call_callbacks("on_optimizer_step")
        learning_rate = self._get_learning_rate()
        follows_metric = isinstance(
            self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR
        )
        if not follows_metric and not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        for parameter in self._parameters:  # model.zero_grad() would traverse all modules.
            parameter.grad = None
        return gradient_norm, learning_rate

    def _report(
        self,
        member: Member,
        model: Any,
        epoch: int,
        ignore_keys: Any,
        gradient_norm: Any,
        learning_rate: float | None,
    ) -> None:
        """Logs, evaluates and saves as the callbacks have decided."""
        self._share_control(member)
        control = self.control
        if not (control.should_log or control.should_evaluate or control.should_save):
            return
        with replace_attributes(self, _are_members_aligned=True):
            self._maybe_log_save_evaluate(
                self._tr_loss,
                gradient_norm,
                model,
                None,
                epoch,
                ignore_keys,
                self._loop_state.start_time,
                learning_rate=learning_rate,
            )
        self._share_control(member)

    def _share_control(self, member: Member) -> None:
        flags = member.reduce_any(*(getattr(self.control, name) for name in _CONTROL_FLAGS))
        vars(self.control).update(zip(_CONTROL_FLAGS, flags, strict=True))

    def _call_callbacks(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _set_rank(self, rank: int) -> None:
        is_promoted = rank == 0 and not self.state.is_world_process_zero
        set_rank(self.args.distributed_state, rank)
        set_rank(self.accelerator.state, rank)
        self.state.is_world_process_zero = self.state.is_local_process_zero = rank == 0
        if is_promoted and self._have_callbacks_begun:
            promote_callbacks(self)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._run.step_size if self.is_in_train else super().get_total_train_batch_size(args)

    # ---- Evaluation ----

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Returns the same complete output on all members."""
        run_loop = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        member = self._member
        if member is None or not self._are_members_aligned or self.args.batch_eval_metrics:
            return run_loop(dataloader)
        member.skip_solitary_calls()
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        prediction_step, preprocess_logits = (
            self.prediction_step,
            self.preprocess_logits_for_metrics,
        )

        def predict(batch: Any) -> Any:
            loss, logits, labels = prediction_step(
                self.model_wrapped, batch, prediction_loss_only, ignore_keys=ignore_keys
            )
            if logits is not None and preprocess_logits is not None:
                logits = preprocess_logits(logits, labels)
            return loss, logits, labels

        predictions = SharedPredictions(member, _unwrap_loader(dataloader), predict)
        with replace_attributes(
            self,
            prediction_step=lambda *_arguments, **_options: predictions.take_output(),
            preprocess_logits_for_metrics=None,
            gather_function=functools.partial(predictions.trim_values, self.args.eval_batch_size),
        ):
            return run_loop(predictions)

    # ---- Checkpoints ----

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves on rank 0. After training, its successor saves again if rank 0 is lost."""
        save = functools.partial(super().save_model, output_dir, _internal_call)
        member = self._member
        if member is None or self.is_in_train or _internal_call or not member.group.is_elastic:
            save()
        else:
            member.run_on_rank_zero(save)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        member = self._member
        if member is None:
            super()._save_checkpoint(model, trial)
            return
        self.store_flos()
        directory, best_step = self._checkpoints.directory, self.state.best_global_step
        if best_step and (
            best_step == self.state.global_step or directory.get_path(best_step).exists()
        ):
            self.state.best_model_checkpoint = os.path.join(
                self.args.output_dir, directory.get_path(best_step).name
            )
        if self._are_members_aligned:
            member.run_on_rank_zero(self._write_checkpoint)
        elif self.args.should_save:
            self._write_checkpoint()

    def _write_checkpoint(self, *, is_preempted: bool = False) -> None:
        """Writes a checkpoint atomically, on any one member."""
        directory, step = self._checkpoints.directory, self.state.global_step
        path = directory.get_path(step)
        existing_run = read_run(path)
        if existing_run is None or existing_run.id != self._run.id:
            with directory.publish(step) as temporary_path:
                save_only_model = self.args.save_only_model and not is_preempted
                self._write_checkpoint_files(temporary_path, save_only_model=save_only_model)
                shutil.rmtree(path, ignore_errors=True)  # That of another run.
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(path))
        rotate_checkpoints(
            self.args.output_dir,
            self.args.save_total_limit,
            self.state.best_model_checkpoint,
            use_mtime=True,
        )

    def _write_checkpoint_files(self, path: Path, *, save_only_model: bool) -> None:
        assert self._member is not None
        with (
            replace_attributes(self, _get_output_dir=lambda trial: str(path)),
            replace_attributes(self.args.distributed_state, process_index=0),
            replace_attributes(self.args, save_only_model=save_only_model),
            replace_attributes(self.state, best_model_checkpoint=None),
            replace_attributes(self, _push_from_checkpoint=lambda _path: None),
        ):
            super()._save_checkpoint(self.model_wrapped, None)
        (subdirectory,) = path.iterdir()
        for entry in list(subdirectory.iterdir()):
            entry.rename(path / entry.name)
        subdirectory.rmdir()
        # Trainer's copy has the temporary path as that of the best checkpoint.
        self.state.save_to_json(str(path / TRAINER_STATE_NAME))
        if not save_only_model:
            record = self._loop_state.get_counters() | {
                "run": self._run.state_dict(),
                "progress": self._member.progress.state_dict(),
            }
            torch.save(record, path / RECORD_NAME)

    def _load_checkpoint(self, member: Member, path: str, position: tuple[int, int]) -> None:
        """`position` is the epoch and the global batch that Trainer derives from the step."""
        if member.group.rank == 0:
            logger.warning("shoal: resuming from the checkpoint %s", path)
        self._load_from_checkpoint(path)
        self._load_optimizer_and_scheduler(path)
        self._load_scaler(path)
        progress = member.progress
        if (record := read_record(path)) is not None:
            self._run.continue_run(Run(**record["run"]))
            self._loop_state.load_counters(record)
            progress.load_state_dict(record["progress"])
        else:
            progress.step = self.state.global_step
            progress.epoch = position[0]
            progress.batch = position[1] // self.args.gradient_accumulation_steps
            self._globalstep_last_logged = self._initial_global_step = progress.step
        if self.args.ignore_data_skip:
            progress.batch = 0
            progress.data.pop("stream", None)


def _unwrap_loader(loader: Any) -> Any:
    """Returns the DataLoader inside Accelerate's wrapper, which reads ahead and counts epochs."""
    return getattr(loader, "base_dataloader", loader)
