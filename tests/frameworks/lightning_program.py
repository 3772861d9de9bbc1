"""Trains a tiny regression model with Lightning, alone or with ElasticStrategy."""

import warnings

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from shoal.lightning import ElasticStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

# With 3 workers and an accumulation of 2, an epoch has 4 steps. The last has one short batch.
SAMPLE_COUNT, BATCH_SIZE, STEP_COUNT = 37, 2, 12
INPUTS = torch.randn(SAMPLE_COUNT, 4, generator=torch.Generator().manual_seed(1))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(INPUTS)


class Regression(lightning.LightningModule):
    def __init__(self, dropout=0.0, on_event=lambda *_: None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1)
        )
        self.error = torchmetrics.MeanAbsoluteError()
        self._on_event = on_event

    def report(self, name):
        self._on_event(name, self.global_step, self.trainer.global_rank)

    def training_step(self, inputs, batch_index):
        outputs, targets = self.layers(inputs), inputs.sum(1, keepdim=True).sin()
        loss = nn.functional.mse_loss(outputs, targets)
        self.error(outputs, targets)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_epoch=True)
        self.log("batch_index", float(batch_index), reduce_fx="max")
        self.report("step")
        return loss

    def validation_step(self, inputs):
        if not self.trainer.sanity_checking:
            self.report("evaluate" if self.trainer.state.fn == "fit" else "test")
        loss = nn.functional.mse_loss(self.layers(inputs), inputs.sum(1, keepdim=True).sin())
        self.log("validation_loss", loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02, eps=1e-3)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, "min", 0.7, 0, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "validation_loss"},
        ]


class History(lightning.Callback):
    """Keeps the metrics after each batch and epoch, in the checkpointed state."""

    def __init__(self):
        self.rows, self.start_count = [], 0

    def on_train_batch_start(self, *_):
        self.start_count += 1

    def on_train_batch_end(self, trainer, _module, outputs, _batch, batch_index):
        metrics = trainer.callback_metrics
        names = ["loss_step", "error_step", "batch_index"]
        self.rows.append([trainer.global_step, batch_index, float(outputs["loss"])])
        self.rows.append([float(metrics[name]) for name in names])

    def on_train_epoch_end(self, trainer, _module):
        metrics = trainer.callback_metrics
        names = ["loss_epoch", "error_epoch", "validation_loss"]
        self.rows.append([trainer.current_epoch, *(float(metrics[name]) for name in names)])

    def state_dict(self):
        return {"rows": list(self.rows), "start_count": self.start_count}

    def load_state_dict(self, state):
        vars(self).update(state)


def make_loader(*, is_elastic=True, is_stream=False):
    batch_size = BATCH_SIZE if is_elastic else 3 * BATCH_SIZE
    if is_stream:
        return DataLoader(Stream(), batch_size)
    # Unlike shuffle=True, this has the same order under any strategy.
    return DataLoader(INPUTS, batch_size, sampler=DistributedSampler(INPUTS, 1, 0))


def make_trainer(output_directory, *, is_elastic=True, **overrides):
    warnings.simplefilter("ignore")
    options = {
        "strategy": ElasticStrategy() if is_elastic else "auto",
        "accelerator": "cpu",
        "default_root_dir": output_directory,
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "log_every_n_steps": 1,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**options | overrides)


def train(
    output_directory,
    on_event,
    *,
    is_elastic=True,
    is_stream=False,
    dropout=0.1,
    checkpoint_options=(("every_n_train_steps", 3),),
    ckpt_path=None,
    enable_progress_bar=False,
    **overrides,
):
    module, history = Regression(dropout, on_event), History()
    save = torch.save

    def save_and_report(value, path, *arguments, **options):
        save(value, path, *arguments, **options)
        if isinstance(value, dict) and "global_step" in value:
            module.report("save")

    torch.save = save_and_report
    callbacks = [history, ModelCheckpoint(**dict(checkpoint_options))]
    trainer = make_trainer(
        output_directory,
        is_elastic=is_elastic,
        callbacks=callbacks,
        enable_progress_bar=enable_progress_bar,
        **overrides,
    )
    validation_loader = DataLoader(INPUTS[:11], 3)
    loader = make_loader(is_elastic=is_elastic, is_stream=is_stream)
    trainer.fit(module, loader, validation_loader, ckpt_path=ckpt_path)
    (metrics,) = trainer.validate(module, validation_loader, verbose=False)
    trainer.save_checkpoint(output_directory / "final.ckpt")
    return {
        "weights": module.state_dict(),
        "logs": history.rows,
        "losses": metrics,
        "counts": [history.start_count, trainer.global_step, trainer.current_epoch],
    }
