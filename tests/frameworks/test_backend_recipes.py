"""The documented recipes for the fixed-size backend "shoal" under each framework."""

import os

import accelerate
import lightning
import torch
import torch.distributed as dist
from frameworks import lightning_program, trainer_program
from frameworks.launcher import assert_same_results
from lightning.pytorch.strategies import DDPStrategy
from pytorch.forks import Fork
from torch.utils.data import DataLoader

INPUTS = lightning_program.INPUTS[:24]


def assert_recipe_equals_one_process(launcher, train):
    """`train` takes the number of processes, and returns the weights."""

    def run_recipe():
        dist.init_process_group("shoal")
        weights = train(2)
        assert (dist.get_backend(), dist.get_world_size()) == ("shoal", 2)
        return weights

    results = launcher.get_results(launcher.start_function("-n 2", run_recipe))
    assert len(results) == 2
    assert_same_results(results, Fork(train, 1).get_result())


def test_trainer(launcher):
    def train(size):
        trainer = trainer_program.make_trainer(
            launcher.output_directory,
            is_elastic=False,
            dropout=0,
            per_device_train_batch_size=4 // size,
            max_steps=3,
        )
        trainer.train()
        return trainer.model.state_dict()

    assert_recipe_equals_one_process(launcher, train)


def test_accelerate(launcher):
    def train(size):
        accelerator = accelerate.Accelerator(cpu=True)
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 1)
        model, optimizer, loader = accelerator.prepare(
            layer, torch.optim.SGD(layer.parameters(), 0.1), DataLoader(INPUTS, 4 // size)
        )
        for inputs in loader:
            optimizer.zero_grad()
            accelerator.backward(model(inputs).square().mean())
            optimizer.step()
        return layer.state_dict()

    assert_recipe_equals_one_process(launcher, train)


def test_lightning(launcher):
    def train(size):
        module = lightning_program.Regression()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
            num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
            strategy=DDPStrategy(process_group_backend="shoal") if size > 1 else "auto",
            max_epochs=1,
            default_root_dir=launcher.output_directory,
        )
        sampler = torch.utils.data.DistributedSampler(
            INPUTS, size, int(os.environ.get("RANK", "0"))
        )
        trainer.fit(module, DataLoader(INPUTS, 4 // size, sampler=sampler), DataLoader(INPUTS, 4))
        return module.state_dict()

    assert_recipe_equals_one_process(launcher, train)
