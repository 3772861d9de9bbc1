"""DDP on Gloo, under torchrun. Usage: train_ddp.py CHECKPOINT_PATH INTERVAL_STEPS

Rank 0 saves after the first step, which times a save, and then at each interval. A restart resumes
from the last save, and does not replay the data loader.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workload import WORKER_BATCH_SIZE, build_dataset, build_model, log_event

checkpoint_path, interval_steps = Path(sys.argv[1]), int(sys.argv[2])

# torchrun's store outlives an attempt, so a prefix hides the previous attempt's addresses.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

model, optimizer = build_model()
step = 0
if checkpoint_path.exists():
    checkpoint = torch.load(checkpoint_path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    step = checkpoint["step"]
ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
dataset = build_dataset()
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, WORKER_BATCH_SIZE, sampler=sampler)


def save_checkpoint() -> None:
    start = time.monotonic()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    temporary_path = checkpoint_path.with_suffix(".tmp")
    torch.save(state, temporary_path)
    temporary_path.replace(checkpoint_path)
    log_event("save", seconds=time.monotonic() - start)


for epoch in itertools.count(step):
    sampler.set_epoch(epoch)
    for (tokens,) in loader:
        optimizer.zero_grad()
        ddp_model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        step += 1
        log_event("step", step=step, rank=rank)
        if rank == 0 and (step == 1 or step % interval_steps == 0):
            save_checkpoint()
