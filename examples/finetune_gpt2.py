"""Fine-tunes distilgpt2 on Python's own reference manual, and continues if workers are lost.

    shoal run -n 1:2 -- python examples/finetune_gpt2.py

Only the import of ElasticTrainer differs from a program for transformers.Trainer.
"""

import argparse
import math
from pydoc_data.topics import topics

from shoal.transformers import ElasticTrainer as Trainer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
)

SEQUENCE_LENGTH = 64
EVALUATION_SAMPLE_COUNT = 8

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output-directory", default="finetuned-gpt2")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
samples = [{"input_ids": row, "labels": row} for row in tokens.split(SEQUENCE_LENGTH)[:-1]]

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=TrainingArguments(
        options.output_directory,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        max_steps=options.steps,
        learning_rate=1e-4,
        logging_steps=5,
        save_steps=10,
        save_total_limit=2,
        eval_on_start=True,
        dataloader_pin_memory=False,
    ),
    train_dataset=samples[EVALUATION_SAMPLE_COUNT:],
    eval_dataset=samples[:EVALUATION_SAMPLE_COUNT],
    processing_class=tokenizer,
    data_collator=default_data_collator,
)
trainer.train()
final_loss = trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    initial_loss = trainer.state.log_history[0]["eval_loss"]
    print(f"perplexity {math.exp(initial_loss):.1f} before, {math.exp(final_loss):.1f} after")
