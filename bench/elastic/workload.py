"""What the training scripts share: a small GPT-2 on random tokens, and the log of their steps."""

import json
import os
import time

import torch
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

WORKER_COUNT = 4
WORKER_BATCH_SIZE = 4
SEQUENCE_LENGTH = 64
VOCABULARY_SIZE = 4096
SAMPLE_COUNT = 32768


def build_model() -> tuple[GPT2LMHeadModel, torch.optim.Optimizer]:
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY_SIZE,
        n_positions=SEQUENCE_LENGTH,
        n_embd=256,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, torch.optim.AdamW(model.parameters(), lr=3e-4)


def build_dataset() -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    shape = SAMPLE_COUNT, SEQUENCE_LENGTH
    return TensorDataset(torch.randint(VOCABULARY_SIZE, shape, generator=generator))


def log_event(event: str, **fields: float) -> None:
    """Appends one line to the file that compare.py reads."""
    record = {"event": event, "time": time.time(), "pid": os.getpid(), **fields}
    with open(os.environ["BENCH_LOG"], "a") as log:
        log.write(json.dumps(record) + "\n")
