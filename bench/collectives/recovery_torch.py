"""The torchrun counterpart of recovery.c: the last rank is killed, and all ranks restart."""

import os
import signal
import time

import torch
import torch.distributed as dist

KILL_STEP = 50


def print_time(event: str) -> None:
    os.write(1, f"{event} {time.monotonic_ns()}\n".encode())


def main() -> None:
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's store outlives an attempt, so a prefix hides the previous attempt's addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size
    )
    buffer = torch.zeros(2**20 // 4)
    if attempt == "0":
        for step in range(KILL_STEP + 1):
            if step == KILL_STEP and rank == size - 1:
                print_time("killed")
                signal.raise_signal(signal.SIGKILL)
            dist.all_reduce(buffer)
    else:
        dist.all_reduce(buffer)
        print_time("recovered")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
