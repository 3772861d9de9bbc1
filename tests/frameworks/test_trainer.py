"""What is particular to ElasticTrainer."""

import json
import re
import runpy
import sys

import pytest
import torch
from frameworks import trainer_program as program
from frameworks.launcher import assert_same_results, list_steps, train_alone, train_undisturbed
from python_jobs import ROOT, make_python_command, run_command
from pytorch.forks import Fork
from shoal import Code
from shoal.transformers import ElasticTrainer
from transformers import (
    AutoTokenizer,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
)


def list_checkpoints(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size: members could"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"optim": "galore_adamw_layerwise"}, "during the backward pass"),
        ({"save_on_each_node": True}, "shared storage"),
    ],
)
def test_unsupported_options_are_refused(tmp_path, options, message):
    error = Fork(lambda: program.make_trainer(tmp_path, **options)).get_result()
    assert error.code == Code.INVALID_ARGUMENT and message in str(error)


@pytest.mark.parametrize("drop_last", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_mean_loss_is_weighted_as_in_one_process(launcher, drop_last):
    def train(base):
        class MeanLossTrainer(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                outputs = model(inputs["input_ids"])
                loss = outputs.logits[:, 0].square().mean()
                return (loss, outputs) if return_outputs else loss

        trainer = program.make_trainer(
            launcher.output_directory / base.__name__,
            is_elastic=base is ElasticTrainer,
            trainer_class=MeanLossTrainer,
            dropout=0,
            dataloader_drop_last=drop_last,
            gradient_accumulation_steps=4,
            max_steps=-1,
            num_train_epochs=2,
        )
        trainer.model_accepts_loss_kwargs = False
        loss = trainer.train().training_loss
        return trainer.model.state_dict(), loss, trainer.state.epoch

    job = launcher.start_function("-n 3", lambda: train(ElasticTrainer))
    assert_same_results(launcher.get_results(job), Fork(train, Trainer).get_result())


def test_bfloat16_and_the_best_model_survive_the_loss_of_rank_0(launcher):
    def train(on_event):
        trainer = program.make_trainer(
            launcher.output_directory,
            bf16=True,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            greater_is_better=True,
        )
        trainer.add_callback(EarlyStoppingCallback(1))

        class FileLogger(TrainerCallback):
            def on_train_begin(self, args, state, control, **_):
                if state.is_world_process_zero:
                    self.path = launcher.output_directory / "steps.txt"

            def on_step_end(self, args, state, control, **_):
                on_event("step", state.global_step, args.process_index)

            def on_log(self, args, state, control, logs, **_):
                if state.is_world_process_zero and "loss" in logs:
                    with self.path.open("a") as file:
                        print(state.global_step, file=file)

        trainer.add_callback(FileLogger())
        trainer.train()
        return trainer.state.global_step, trainer.state.best_model_checkpoint

    job = launcher.start_function("-n 3:3", lambda: train(launcher.make_killer(("step", 4, 0))))
    best_path = launcher.output_directory / "checkpoint-4"
    assert launcher.get_results(job) == [(8, str(best_path))] * 3
    assert (launcher.output_directory / "steps.txt").read_text().split() == ["2", "4", "6", "8"]
    state = json.loads((best_path / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(best_path)


@pytest.mark.soak
def test_rank_0_alone_may_save_the_model(launcher):
    def train():
        trainer = program.make_trainer(launcher.output_directory, max_steps=1)
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.save_model()
        return trainer.evaluate()["eval_loss"]

    assert len(set(launcher.get_results(launcher.start_function("-n 2:2", train)))) == 1
    assert (launcher.output_directory / "model.safetensors").exists()


def test_the_successor_of_rank_0_repeats_the_final_save(launcher):
    def train():
        trainer = program.make_trainer(launcher.output_directory, max_steps=1)
        trainer.train()
        on_event, save = launcher.make_killer(("save", 0, 0)), trainer._save
        trainer._save = lambda path: (on_event("save", 0, 0), save(path))
        trainer.save_model()

    launcher.get_results(launcher.start_function("-n 1:2 --restarts 0", train))
    assert (launcher.output_directory / "model.safetensors").exists()


def test_a_damaged_checkpoint_falls_back_to_the_previous_one(launcher):
    expected = launcher.get_results(launcher.start("-n 2", program))[0]
    assert list_checkpoints(launcher.output_directory) == [9, 12]
    (launcher.output_directory / "checkpoint-12" / "optimizer.pt").write_bytes(b"")
    job = launcher.start("-n 2", program)
    assert_same_results(launcher.get_results(job), expected)
    assert min(list_steps(job)) == 9 and "checkpoint-12 is damaged" in job.err


@pytest.mark.soak
def test_a_checkpoint_of_a_plain_trainer_can_be_continued(launcher, tmp_path):
    train_alone(program, tmp_path / "plain", is_elastic=False, dropout=0)
    path = tmp_path / "plain" / "checkpoint-9"
    job = launcher.start("-n 3", program, dropout=0, resume_from_checkpoint=path)
    expected = train_undisturbed(program, is_stream=False, dropout=0)["weights"]
    assert_same_results([result["weights"] for result in launcher.get_results(job)], expected)
    assert min(list_steps(job)) == 9


@pytest.mark.soak
def test_false_starts_again_and_another_step_size_is_refused(tmp_path):
    expected = train_alone(program, tmp_path, max_steps=3)
    error = train_alone(program, tmp_path, per_device_train_batch_size=3)
    assert "has 4 samples in a step" in str(error)
    options = {"max_steps": 3, "learning_rate": 0.0}
    result = train_alone(program, tmp_path, resume_from_checkpoint=False, **options)
    assert not torch.equal(*(each["weights"]["lm_head.weight"] for each in (result, expected)))
    assert_same_results([train_alone(program, tmp_path, **options)["weights"]], result["weights"])


def test_the_example_lowers_the_perplexity(launcher, tmp_path):
    def save_small_model():  # The pretrained one would take a minute.
        config = GPT2Config(n_positions=64, n_embd=8, n_layer=1, n_head=1)
        GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "model")

    def run_example():
        sys.argv[1:] = [
            f"--model={tmp_path / 'model'}",
            "--steps=2",
            f"--output-directory={launcher.output_directory}",
        ]
        runpy.run_path(ROOT / "examples" / "finetune_gpt2.py")

    Fork(save_small_model).get_result()
    job = launcher.start_function("-n 1:2", run_example)
    job.assert_exit()
    before, after = re.search(r"perplexity (\S+) before, (\S+) after", job.out).groups()
    assert float(after) < float(before)


def test_a_plain_trainer_refuses_to_train_alone_in_an_elastic_job(launcher):
    job = launcher.start("-n 2:2 --restarts 0", program, is_elastic=False)
    job.assert_exit(1)
    assert "each worker would train alone" in job.err


def test_a_replacement_may_create_the_arguments_before_it_imports_shoal(tmp_path):
    source = """
        import torch.distributed as dist
        from transformers import TrainingArguments

        arguments = TrainingArguments(use_cpu=True)
        print("result", dist.is_initialized(), arguments.world_size, arguments.process_index)
    """
    env = {"SHOAL_ELASTIC": "1", "SHOAL_DRIVER": "", "RANK": "1", "WORLD_SIZE": "2"}
    assert "result False 1 1" in run_command(make_python_command(source), env=env, cwd=tmp_path)
