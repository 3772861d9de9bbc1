"""harness.c's arguments, method and output, for in-place float32 sums with PyTorch's Gloo."""

import os
import socket
import statistics
import sys
import time

import torch
import torch.distributed as dist

BATCH_COUNT = 7
BATCH_SECONDS = int(os.environ.get("COLLECTIVES_BATCH_MS", "10")) / 1000


def time_batch(buffer: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(buffer)
    slowest = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def time_call_us(size_bytes: int) -> tuple[float, float]:
    """Returns the median and the mean."""
    buffer = torch.ones(max(size_bytes // 4, 1))
    time_batch(buffer, 1)
    calls = 1
    batches: list[tuple[float, int]] = []
    while len(batches) < BATCH_COUNT:
        seconds = time_batch(buffer, calls)
        if seconds < BATCH_SECONDS:
            calls *= 2
        else:
            batches.append((seconds, calls))
    median = statistics.median(seconds / calls for seconds, calls in batches)
    mean = sum(seconds for seconds, _ in batches) / sum(calls for _, calls in batches)
    return median * 1e6, mean * 1e6


def wait_for_scheduler(scheduler: socket.socket | None) -> None:
    if scheduler is not None and not (scheduler.send(b".") and scheduler.recv(1)):
        sys.exit("the scheduler closed the connection")


def main() -> None:
    dist.init_process_group("gloo")
    scheduler = None
    if "COLLECTIVES_SCHEDULER" in os.environ:
        scheduler = socket.socket(socket.AF_UNIX)
        scheduler.connect(os.environ["COLLECTIVES_SCHEDULER"])
    wait_for_scheduler(scheduler)
    for size_bytes in sys.argv[4::5]:
        median_us, mean_us = time_call_us(int(size_bytes))
        if dist.get_rank() == 0:
            print(f"time {median_us:.4f}\nmean {mean_us:.4f}")
        wait_for_scheduler(scheduler)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
