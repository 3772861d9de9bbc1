"""One torchft replica group of one process. Usage: train_torchft.py LIGHTHOUSE_URL INDEX

A step of torchft has a smaller batch while a replica is missing, so progress is counted in batches.
"""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch.utils.data import DataLoader
from torchft.checkpointing.pg_transport import PGTransport
from workload import WORKER_BATCH_SIZE, WORKER_COUNT, build_dataset, build_model, log_event

# A survivor that is not connected to the lost replica waits this long, so it is a few steps.
COLLECTIVE_TIMEOUT = timedelta(seconds=3)

lighthouse_url, index = sys.argv[1], int(sys.argv[2])
model, optimizer = build_model()


def get_state() -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load_state(state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
group = torchft.ProcessGroupGloo(timeout=COLLECTIVE_TIMEOUT)
manager = torchft.Manager(
    pg=group,
    load_state_dict=load_state,
    state_dict=get_state,
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    lighthouse_addr=lighthouse_url,
    replica_id=str(index),
    hostname="127.0.0.1",
    checkpoint_transport=PGTransport(group, timeout=timedelta(seconds=10), device="cpu"),
    init_sync=False,
)

# torchft 0.2's DistributedDataParallel fails an assertion on the survivors when an allreduce fails.
# So the gradients are views of one buffer, which the manager reduces.
parameters = list(model.parameters())
sizes = [parameter.numel() for parameter in parameters]
gradients = torch.zeros(sum(sizes))
for parameter, gradient in zip(parameters, gradients.split(sizes), strict=True):
    parameter.grad = gradient.view_as(parameter)

managed_optimizer = torchft.Optimizer(manager, optimizer)
loader = DataLoader(build_dataset(), WORKER_BATCH_SIZE, shuffle=True)
while True:
    for (tokens,) in loader:
        managed_optimizer.zero_grad(set_to_none=False)
        model(tokens, labels=tokens).loss.backward()
        manager.allreduce(gradients).wait()
        managed_optimizer.step()
        log_event("step", step=manager.batches_committed() / WORKER_COUNT, rank=index)
