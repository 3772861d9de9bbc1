"""What is particular to ElasticStrategy."""

import csv
from pathlib import Path

import lightning
import pytest
import torch
from frameworks import lightning_program as program
from frameworks.launcher import (
    assert_same_results,
    is_first_attempt,
    kill_self,
    list_steps,
    train_alone,
    train_undisturbed,
)
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from pytorch.forks import Fork
from shoal import Code
from torch.utils.data import DataLoader


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("manual", "manual optimization: training_step applies"),
        ("loaders", "a collection of training loaders"),
        ("averaging", "StochasticWeightAveraging"),
        ("sync_batchnorm", "sync_batchnorm"),
        ("lbfgs", "LBFGS"),
    ],
)
def test_unsupported_options_are_refused(tmp_path, case, message):
    def train():
        module, loader = program.Regression(), program.make_loader()
        module.automatic_optimization = case != "manual"
        if case == "lbfgs":
            module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
        program.make_trainer(
            tmp_path,
            accumulate_grad_batches=1,
            gradient_clip_val=None,
            sync_batchnorm=case == "sync_batchnorm",
            callbacks=[StochasticWeightAveraging(0.1)] if case == "averaging" else [],
        ).fit(module, [loader, loader] if case == "loaders" else loader)

    error = Fork(train).get_result()
    assert error.code == Code.INVALID_ARGUMENT and message in str(error)


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint_options": (), "accumulate_grad_batches": 1},
        {"checkpoint_options": (("every_n_train_steps", 4),)},
        {"checkpoint_options": (), "val_check_interval": 3},
        {"checkpoint_options": (("save_on_train_epoch_end", False),), "is_stream": True},
    ],
    ids=["epoch end", "last batch", "validation within a step", "validation after a stream"],
)
@pytest.mark.soak
def test_a_run_resumes_exactly_from_a_checkpoint_of_any_hook(launcher, options):
    killed_step = 9 if options.get("accumulate_grad_batches") == 1 else 6

    def on_event(name, step, _rank):
        if (name, step) == ("step", killed_step) and is_first_attempt():
            kill_self()

    job = launcher.start("-n 3:3 --restarts 1", program, on_event, **options)
    results, expected = launcher.get_results(job), train_undisturbed(program, **options)
    assert "resuming from" in job.err
    for key in "weights", "losses":
        assert_same_results([result[key] for result in results], expected[key])


@pytest.mark.soak
def test_limits_and_intervals_count_global_batches(tmp_path):
    options = {"dropout": 0, "limit_train_batches": 5, "val_check_interval": 2, "max_steps": 8}
    expected = train_alone(program, tmp_path, is_elastic=False, **options)
    assert_same_results([train_undisturbed(program, **options)], expected)


def test_logs_and_callbacks_move_to_the_new_rank_0(launcher):
    def train(on_event):
        module = program.Regression(0.1, on_event)
        module.hparams["path"] = Path("data")
        callbacks = [
            TQDMProgressBar(),
            WeightAveraging(),
            EarlyStopping("validation_loss", 0.0, 1, mode="max"),
            ModelCheckpoint(monitor="validation_loss", save_top_k=2, save_last=True),
        ]
        trainer = program.make_trainer(
            launcher.output_directory,
            logger=CSVLogger(launcher.output_directory),
            callbacks=callbacks,
            precision="bf16-mixed",
        )
        loader = DataLoader(program.INPUTS, program.BATCH_SIZE, shuffle=True)
        trainer.fit(module, loader, DataLoader(program.INPUTS, 8))
        trainer.validate(
            module, DataLoader(program.INPUTS, 8), ckpt_path="best", weights_only=False
        )
        return module.state_dict(), trainer.global_step

    on_event = launcher.make_killer(("step", 2, 0), ("step", 5, 0))
    results = launcher.get_results(launcher.start_function("-n 3:3", lambda: train(on_event)))
    assert_same_results(results, results[0], tolerance=0)
    assert results[0][1] == 8
    (directory,) = (launcher.output_directory / "lightning_logs").iterdir()
    with (directory / "metrics.csv").open() as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["loss_step"]]
    assert steps == list(range(8))
    assert len(list(directory.glob("checkpoints/*.ckpt"))) == 3


@pytest.mark.soak
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(launcher):
    directory = launcher.output_directory / "checkpoints"
    options = {"checkpoint_options": (("dirpath", directory), ("save_top_k", -1))}
    expected = launcher.get_results(launcher.start("-n 3", program, **options))[0]
    path = directory / "epoch=2-step=12.ckpt"
    path.write_bytes(path.read_bytes()[:1000])
    job = launcher.start("-n 3", program, **options)
    assert_same_results(launcher.get_results(job), expected)
    assert min(list_steps(job)) == 8 and "step=12.ckpt is damaged" in job.err


@pytest.mark.soak
def test_a_finished_run_in_a_numbered_directory_is_not_resumed(launcher):
    for _ in range(2):
        job = launcher.start("-n 1", program, max_epochs=1)
        launcher.get_results(job)
        assert min(list_steps(job)) == 0


@pytest.mark.soak
def test_a_checkpoint_of_another_strategy_can_be_continued(launcher, tmp_path):
    checkpoint_options = (("dirpath", tmp_path), ("every_n_train_steps", 6), ("save_top_k", -1))
    expected = train_alone(
        program, tmp_path, is_elastic=False, dropout=0, checkpoint_options=checkpoint_options
    )
    job = launcher.start("-n 3", program, dropout=0, ckpt_path=tmp_path / "epoch=1-step=6.ckpt")
    assert_same_results(
        [each["weights"] for each in launcher.get_results(job)], expected["weights"]
    )
    assert min(list_steps(job)) == 6


class DataModule(lightning.LightningDataModule):
    def prepare_data(self):
        pass

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        return DataLoader(program.INPUTS, 2, shuffle=True, drop_last=True, **options)

    def val_dataloader(self):
        return DataLoader(program.INPUTS, batch_size=20)

    def predict_dataloader(self):
        return DataLoader(program.INPUTS, batch_size=20)


class RegressionWithCollectives(program.Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        step_count = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_epoch_start(self):
        self.log("started_epoch", float(self.current_epoch), sync_dist=True)

    def on_train_batch_end(self, *_):
        self.log("mean_rank", float(self.global_rank), sync_dist=True, on_epoch=True)

    def on_train_epoch_end(self):
        self.log("member_count", self.all_gather(torch.ones(())).sum())

    def forward(self, inputs):
        return self.layers(inputs)


@pytest.mark.soak
def test_hooks_may_call_collectives_while_members_join(launcher):
    def train(name, on_event):
        module = RegressionWithCollectives(0.1, on_event)
        trainer = program.make_trainer(launcher.output_directory / name)
        trainer.fit(module, datamodule=DataModule())
        assert trainer.global_step == trainer.estimated_stepping_batches == 9
        metrics = dict(trainer.callback_metrics)
        assert (metrics["mean_rank_step"], metrics["member_count"]) == (1, 3)
        return module.state_dict(), metrics, trainer.predict(module, DataModule())

    def run_job(name, *kill_events):
        on_event = launcher.make_killer(*kill_events)
        return launcher.get_results(
            launcher.start_function("-n 3:3", lambda: train(name, on_event))
        )

    assert_same_results(run_job("disturbed", ("step", 4, 0)), run_job("undisturbed")[0])
