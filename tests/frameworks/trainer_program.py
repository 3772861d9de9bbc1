"""Trains a tiny language model with Trainer or ElasticTrainer."""

import torch
from shoal.transformers import ElasticTrainer
from torch.utils.data import IterableDataset
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState

# With 3 workers and an accumulation of 2, an epoch has 4 steps. The last has one short batch.
SAMPLE_COUNT, BATCH_SIZE, STEP_COUNT = 37, 2, 12
VOCABULARY_SIZE = 16
GENERATOR = torch.Generator().manual_seed(1)
SAMPLES = [
    {"input_ids": torch.randint(1, VOCABULARY_SIZE, (3 + index % 5,), generator=GENERATOR)}
    for index in range(SAMPLE_COUNT)
]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def collate(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def make_model(dropout):
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = GPT2Config(
        vocab_size=VOCABULARY_SIZE, bos_token_id=0, eos_token_id=0, **sizes, **rates
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


class EventCounter(TrainerCallback, ExportableState):
    def __init__(self):
        self.begin_count = self.end_count = 0

    def on_step_begin(self, *_, **__):
        self.begin_count += 1

    def on_step_end(self, *_, **__):
        self.end_count += 1

    def state(self):
        return {"args": {}, "attributes": vars(self).copy()}


def make_trainer(output_directory, *, is_elastic=True, is_stream=False, dropout=0.1, **overrides):
    trainer_class = overrides.pop("trainer_class", ElasticTrainer if is_elastic else Trainer)
    arguments = {
        "per_device_train_batch_size": BATCH_SIZE if is_elastic else 3 * BATCH_SIZE,
        "per_device_eval_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "max_steps": STEP_COUNT,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,  # Otherwise Adam amplifies the rounding of gradients that are zero.
        "max_grad_norm": 0.5,
        "warmup_steps": 2,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 5,
        "save_steps": 3,
        "save_total_limit": 2,
        "include_num_input_tokens_seen": "no",
        "use_cpu": True,
    }
    return trainer_class(
        make_model(dropout),
        TrainingArguments(output_directory, **arguments | overrides),
        collate,
        Stream() if is_stream else SAMPLES,
        SAMPLES[:11],
        compute_metrics=lambda output: {"accuracy": (output[0] == output[1]).mean()},
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[EventCounter()],
    )


def train(output_directory, on_event, resume_from_checkpoint=None, **options):
    trainer = make_trainer(output_directory, **options)

    def report(name):
        on_event(name, trainer.state.global_step, trainer.args.process_index)

    def save_scaler(path):
        report("save")
        Trainer._save_scaler(trainer, path)

    def on_forward(model, *_):
        report("step" if model.training else "evaluate" if trainer.is_in_train else "test")

    trainer._save_scaler = save_scaler  # Called between the files of a checkpoint.
    trainer.model.register_forward_hook(on_forward)
    output = trainer.train(resume_from_checkpoint)
    history = list(trainer.state.log_history)
    test_loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    names = ["step", "loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy"]
    return {
        "weights": trainer.model.state_dict(),
        "logs": [{name: float(row[name]) for name in names if name in row} for row in history],
        "losses": [output.training_loss, test_loss],
        "counts": vars(trainer.pop_callback(EventCounter)),
    }
