"""One worker of compare.py: train.py FRAMEWORK MODE WIDTH STEP_COUNT."""

import itertools
import os
import statistics
import sys
import tempfile
import time

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

BATCH_SIZE, SEQUENCE_LENGTH, VOCABULARY_SIZE = 4, 32, 1000
WARM_UP_STEP_COUNT = 5

type Samples = list[dict[str, Tensor]]


class LanguageModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in "12"]
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY_SIZE, width), *layers, nn.Linear(width, VOCABULARY_SIZE)
        )
        self.forward_times: list[float] = []

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self.forward_times.append(time.perf_counter())
        logits = self.layers(input_ids).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


def train_with_trainer(model: nn.Module, samples: Samples, *, is_elastic: bool) -> None:
    from shoal.transformers import ElasticTrainer
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            ddp_static_graph=True,
        )
        (ElasticTrainer if is_elastic else Trainer)(model, arguments, None, samples).train()


def train_with_lightning(model: nn.Module, samples: Samples, *, is_elastic: bool) -> None:
    import lightning
    from lightning.pytorch.strategies import DDPStrategy
    from shoal.lightning import ElasticStrategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            loss = self.model(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

    ddp_options = {
        "static_graph": True,
        "gradient_as_bucket_view": True,
        "broadcast_buffers": False,
    }
    lightning.Trainer(
        strategy=ElasticStrategy() if is_elastic else DDPStrategy(**ddp_options),
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), DataLoader(samples, BATCH_SIZE, shuffle=True))


def main() -> None:
    framework, mode, width, step_count = sys.argv[1:]
    torch.manual_seed(0)
    batch_count = (WARM_UP_STEP_COUNT + int(step_count)) * int(os.environ["WORLD_SIZE"])
    rows = torch.randint(VOCABULARY_SIZE, (batch_count * BATCH_SIZE, SEQUENCE_LENGTH))
    model = LanguageModel(int(width))
    train = train_with_trainer if framework == "trainer" else train_with_lightning
    train(model, [{"input_ids": row, "labels": row} for row in rows], is_elastic=mode == "elastic")
    intervals = itertools.pairwise(model.forward_times[WARM_UP_STEP_COUNT:])
    print("step_ms", 1000 * statistics.median(end - start for start, end in intervals))


if __name__ == "__main__":
    main()
