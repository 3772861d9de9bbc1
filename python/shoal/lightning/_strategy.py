"""Lightning's strategy interface: devices, ranks, collectives and saving."""

import fcntl
import functools
import os
import tempfile
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from shoal import Code, Error
from shoal._frameworks.member import Member, get_device_index, get_initial_rank
from shoal.lightning._checkpoints import write_atomically
from shoal.lightning._fit_loop import FitLoop
from shoal.lightning._logging import open_loggers
from shoal.lightning._validation import check_trainer


class ElasticStrategy(Strategy):
    """Data-parallel training that continues when members are lost or join.

    The global batch is the loader's batch times the job's maximum number of workers. Checkpoints
    are loaded for resuming without running code, unless `weights_only` is False.
    """

    strategy_name = "shoal_elastic"
    is_distributed = True  # Enables sync_dist.

    def __init__(self, *, weights_only: bool = True) -> None:
        super().__init__()
        self.parallel_devices: list[torch.device] | None = None  # Set by the trainer.
        self._weights_only = weights_only
        self._loop: FitLoop | None = None
        self._lock_descriptor: int | None = None
        self._rank = rank_zero_only.rank = get_initial_rank()

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    # ---- Setup ----

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[get_device_index(len(self.parallel_devices))]

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer: Any = self._trainer
        trainer._accelerator_connector.use_distributed_sampler = False
        if trainer.state.fn == TrainerFn.FITTING:
            check_trainer(trainer)
            self._loop = FitLoop.install(trainer.fit_loop, weights_only=self._weights_only)
        if self._member is None and any(
            is_overridden("prepare_data", owner)
            for owner in (trainer.lightning_module, trainer.datamodule)
        ):
            # Members have not met yet, so those of one host prepare the data one at a time.
            self._lock_descriptor = os.open(tempfile.gettempdir(), os.O_RDONLY)
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)

    def setup(self, trainer: Trainer) -> None:
        self._release_lock()
        if self._loop is not None:
            self._loop.read_requested_run()
        super().setup(trainer)

    def teardown(self) -> None:
        self._release_lock()
        super().teardown()

    def _release_lock(self) -> None:
        if self._lock_descriptor is not None:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_UN)  # A forked child may share it.
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def process_dataloader(self, dataloader: object) -> object:
        if self._loop is None or not self._trainer.training:
            return dataloader
        return self._loop.wrap_loader(dataloader)

    # ---- Ranks ----

    @property
    def _member(self) -> Member | None:
        return None if self._loop is None else self._loop.member

    @property
    def is_global_zero(self) -> bool:
        return self._rank == 0

    @property
    def global_rank(self) -> int:
        """This is 0 before joining, so that a loader that shards by rank loads all the data."""
        return 0 if self._member is None else self._rank

    @property
    def local_rank(self) -> int:
        return self.global_rank

    @property
    def world_size(self) -> int:
        return 1 if self._member is None else self._member.group.size

    def set_rank(self, rank: int) -> None:
        is_promoted = rank == 0 and self._rank != 0
        self._rank = rank_zero_only.rank = rank
        if is_promoted:
            open_loggers(self._trainer)

    def update_progress_bar(self, *, is_in_epoch: bool = True) -> None:
        """Shows the bar only on rank 0. A bar can start only between batches."""
        trainer = self._trainer
        bar: Any = trainer.progress_bar_callback
        if bar is None or not hasattr(bar, "is_enabled"):
            return
        if not self.is_global_zero:
            bar.disable()
        elif not bar.is_enabled and bar.refresh_rate > 0:
            bar.enable()
            if is_in_epoch:
                bar.on_train_start(trainer, trainer.lightning_module)
                bar.on_train_epoch_start(trainer, trainer.lightning_module)

    # ---- Collectives. Where only some members might call one, it involves only the caller. ----

    def _get_aligned_member(self) -> Member | None:
        loop = self._loop
        if loop is None or not loop.epoch_loop.are_members_aligned or self._trainer.interrupted:
            return None
        return loop.member

    def barrier(self, name: str | None = None) -> None:
        self.reduce_boolean_decision(False)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if (member := self._get_aligned_member()) is None:
            return decision
        is_any_true, is_any_false = member.reduce_any(bool(decision), not decision)
        return not is_any_false if all else is_any_true

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if (member := self._get_aligned_member()) is None:
            return obj
        if src != 0:
            raise Error(Code.INVALID_ARGUMENT, f"src is {src}, but only rank 0 is certain to exist")
        return member.compute_on_rank_zero(lambda: obj)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Outside training it returns `tensor`, since each member evaluates all the data."""
        member = self._get_aligned_member()
        if member is None or not self._trainer.training or not isinstance(tensor, torch.Tensor):
            return tensor
        name = getattr(reduce_op, "name", reduce_op or "sum").lower()
        op: Any = "avg" if name == "mean" else name
        values = tensor.detach().to("cpu", torch.float64).contiguous().numpy()
        result = torch.from_numpy(member.allreduce(values, op))
        keeps_type = tensor.is_floating_point() or op != "avg"
        return result.to(tensor.device, tensor.dtype if keeps_type else torch.get_default_dtype())

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Outside training the result has one row, since each member evaluates all the data."""
        loop = self._loop
        if loop is None or not loop.is_training or not self._trainer.training:
            return tensor.unsqueeze(0)
        if (member := self._get_aligned_member()) is None:
            raise Error(
                Code.FAILED_PRECONDITION,
                "all_gather cannot be called in training_step or at the start of an epoch, "
                "which members run different numbers of times",
            )
        own_tensor = move_data_to_device(tensor.detach(), "cpu")
        while True:
            tensors = member.gather_objects({member.group.rank: own_tensor}, member.group.size)
            if tensors:
                return torch.stack(list(tensors.values())).to(tensor.device)

    # ---- Checkpoints ----

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Saves on rank 0, or on its successor if rank 0 is lost meanwhile."""
        save = functools.partial(self._write_checkpoint, checkpoint, str(filepath), storage_options)
        if (member := self._get_aligned_member()) is not None:
            member.run_on_rank_zero(save)
        elif self.is_global_zero or self._is_preemption_path(filepath):
            save()

    def _is_preemption_path(self, path: Any) -> bool:
        """Any one member saves on preemption."""
        loop = self._loop
        return loop is not None and loop.is_training and path == loop.checkpoints.preemption_path

    def _write_checkpoint(self, checkpoint: dict[str, Any], path: str, options: Any) -> None:
        if self._loop is not None:
            self._loop.add_record(checkpoint)
        if type(self.checkpoint_io) is TorchCheckpointIO and options is None:
            write_atomically(path, functools.partial(_save_file, checkpoint))
        else:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)


def _save_file(checkpoint: dict[str, Any], path: str) -> None:
    if _is_local_file_protocol(path):
        torch.save(checkpoint, path)  # TorchCheckpointIO would copy it through memory and /tmp.
    else:
        TorchCheckpointIO().save_checkpoint(checkpoint, path)
