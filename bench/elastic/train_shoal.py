"""The plain Elastic loop."""

import sys
import time

from shoal.torch import Elastic, Sampler
from torch.utils.data import DataLoader
from workload import WORKER_BATCH_SIZE, WORKER_COUNT, build_dataset, build_model, log_event

model, optimizer = build_model()
dataset = build_dataset()
loader = DataLoader(dataset, batch_sampler=Sampler(dataset, WORKER_COUNT * WORKER_BATCH_SIZE))
elastic = Elastic(model, optimizer)
log_event("has_state", cpu_seconds=time.process_time())
for _ in elastic.epochs(sys.maxsize):
    for (tokens,) in elastic.batches(loader):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        if elastic.commit():
            optimizer.step()
            log_event("step", step=elastic.progress.step, rank=elastic.group.rank)
