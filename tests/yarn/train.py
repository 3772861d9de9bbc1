"""Fits y = w x, where rank r has the data of w = r + 1. Averaging converges to their mean."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
x = torch.ones(4, 1)
for _ in range(30):
    model.zero_grad()
    torch.nn.functional.mse_loss(model(x), x * (dist.get_rank() + 1)).backward()
    model.module.weight.data -= 0.25 * model.module.weight.grad
weight = model.module.weight.item()
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has the weight {weight:.3f}")
dist.barrier()
dist.destroy_process_group()
