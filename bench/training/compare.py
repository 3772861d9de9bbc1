"""Measures the cost of a training step to a ps, for Shoal's server and for TensorFlow's.

Each kind of ps has its own cluster with one TensorFlow worker. Their trials are interleaved, and
each result is the median over the trials.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from task_servers import QUIET_TENSORFLOW, TaskServer, make_cluster

# The number of steps in a trial, by model.
MODELS = {
    "small-dense": 40,
    "small-dense-legacy": 40,
    "large-dense": 8,
    "embedding": 10,
    "embedding-legacy": 10,
    "embedding-adam": 1,
}


class Trainer:
    def __init__(self, kind: str, bin_dir: Path, stack: contextlib.ExitStack) -> None:
        cluster = make_cluster(ps=1, worker=1)
        self.ps = stack.enter_context(TaskServer(kind, cluster, bin_dir=bin_dir))
        stack.enter_context(TaskServer("stock", cluster, "worker"))
        self.coordinator = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("coordinator.py"), json.dumps(cluster)],
            env=os.environ | QUIET_TENSORFLOW,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(self.coordinator)
        stack.callback(self.coordinator.kill)

    def run_trial(self, model: str) -> tuple[float, float]:
        """Returns (ps CPU milliseconds per step, steps per second)."""
        assert self.coordinator.stdin is not None and self.coordinator.stdout is not None
        steps = MODELS[model]
        cpu_seconds, seconds = self.ps.get_cpu_seconds(), time.perf_counter()
        print(model, steps, file=self.coordinator.stdin, flush=True)
        if not self.coordinator.stdout.readline():
            raise RuntimeError(f"the coordinator failed; ps log: {self.ps.read_log()}")
        cpu_seconds, seconds = (
            self.ps.get_cpu_seconds() - cpu_seconds,
            time.perf_counter() - seconds,
        )
        return 1000 * cpu_seconds / steps, steps / seconds


def print_row(model: str, trainers: list[Trainer], trial_count: int) -> None:
    trials = [[trainer.run_trial(model) for trainer in trainers] for _ in range(1 + trial_count)]
    (shoal_cpu, shoal_rate), (stock_cpu, stock_rate) = (
        [statistics.median(samples) for samples in zip(*trainer_trials, strict=True)]
        for trainer_trials in zip(*trials[1:], strict=True)  # The first trial builds the model.
    )
    print(
        f"| {model} | {shoal_cpu:.2f} | {stock_cpu:.2f} | {stock_cpu / shoal_cpu:.1f}x "
        f"| {shoal_rate:.1f} | {stock_rate:.1f} | {shoal_rate / stock_rate:.2f}x |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the directory of the shoal command")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--trials", type=int, default=7)
    arguments = parser.parse_args()

    print("| Model | ps CPU ms/step: Shoal | Stock | Ratio | Steps/s: Shoal | Stock | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with contextlib.ExitStack() as stack:
        trainers = [Trainer(kind, arguments.bin_dir, stack) for kind in ("shoal", "stock")]
        for model in arguments.models:
            print_row(model, trainers, arguments.trials)


if __name__ == "__main__":
    main()
