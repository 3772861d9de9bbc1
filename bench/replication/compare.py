"""Measures replication with two ps tasks on this host. Each figure is a median of trials."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import shoal
from launch.jobs import User
from replication.jobs import ServerJob
from task_servers import QUIET_TENSORFLOW, TaskServer, make_cluster

KILL_COUNT = 15
TRIAL_COUNT = 5
TRIAL_SECONDS = 0.3
STEP_COUNTS = {"small-dense": 40, "large-dense": 8, "embedding": 10}


@contextlib.contextmanager
def start_job(bin_dir: Path, replica_count: int) -> Iterator[ServerJob]:
    with tempfile.TemporaryDirectory() as home:
        user = User(bin_dir, Path(home))
        try:
            yield ServerJob(user, 2, f"--replicas={replica_count}")
        finally:
            user.close()


def measure_failover(job: ServerJob) -> None:
    delays_ms = []
    with job.open_client() as client:
        weights = client.variable("weights", shape=(1 << 18, 16), dtype="float32")
        ids, rows = np.arange(0, 1 << 18, 1 << 12), np.ones((64, 16), np.float32)
        for count in range(KILL_COUNT):
            job.wait_until_replicated()
            pid = job.get_pid(count % 2)
            weights.scatter_add(ids, rows)
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            weights.scatter_add(ids, rows)
            client.flush()
            delays_ms.append(1000 * (time.perf_counter() - start))
            job.wait_for_exits(pid)
        assert (weights.gather(ids) == 2 * KILL_COUNT).all()
    print(
        f"From SIGKILL to the next acknowledged update: {statistics.median(delays_ms):.1f} ms, "
        f"and at most {max(delays_ms):.1f} ms\n"
    )


def build_workloads(client: shoal.Client) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    small = client.variable("small", np.zeros(256, np.float32))
    dense = client.variable("dense", np.zeros(1 << 20, np.float32))
    table = client.variable("table", shape=(1 << 20, 32), dtype="float32")
    ones, gradient = np.ones(1 << 20, np.float32), np.ones((4096, 32), np.float32)

    def train_rows() -> None:
        ids = rng.integers(1 << 20, size=4096)
        table.gather(ids)
        table.step(shoal.Optimizer.adagrad(0.1), gradient, ids)

    return {
        "add 1 KiB, pipelined": lambda: small.add(ones[:256]),
        "add 1 KiB, then read": lambda: (small.add(ones[:256]), small.read()),
        "add 4 MiB, then read": lambda: (dense.add(ones), dense.read()),
        "gather 4,096 rows of 32": lambda: table.gather(rng.integers(1 << 20, size=4096)),
        "gather and Adagrad on them": train_rows,
    }


def measure_rate(client: shoal.Client, workload: Callable[[], object]) -> float:
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < TRIAL_SECONDS:
        workload()
        count += 1
    client.flush()
    return count / (time.perf_counter() - start)


def print_medians(name: str, trials: list[list[float]]) -> None:
    """The first trial is a warm-up."""
    rate, baseline = map(statistics.median, zip(*trials[1:], strict=True))
    print(f"| {name} | {rate:,.1f} | {baseline:,.1f} | {rate / baseline:.2f}x |", flush=True)


def compare_client_rates(jobs: list[ServerJob]) -> None:
    print("| Calls/s | Replicated | `--replicas 1` | Ratio |\n|---|--:|--:|--:|")
    with jobs[0].open_client() as first, jobs[1].open_client() as second:
        cases = [(client, build_workloads(client)) for client in (first, second)]
        for name in cases[0][1]:
            trials = [
                [measure_rate(client, workloads[name]) for client, workloads in cases]
                for _ in range(1 + TRIAL_COUNT)
            ]
            print_medians(name, trials)


class Trainer:
    """A coordinator and one of TensorFlow's own workers."""

    def __init__(
        self, ps_addresses: list[str], directory: Path, stack: contextlib.ExitStack
    ) -> None:
        self.cluster, self.directory = make_cluster(worker=1) | {"ps": ps_addresses}, directory
        self.stack = stack
        stack.enter_context(TaskServer("stock", self.cluster, "worker"))
        self.start_coordinator()

    def start_coordinator(self) -> None:
        program = Path(__file__).with_name("checkpointing_coordinator.py")
        self.coordinator = subprocess.Popen(
            [sys.executable, program, json.dumps(self.cluster), self.directory],
            # As `shoal run` sets it.
            env=os.environ
            | QUIET_TENSORFLOW
            | {"TF_COORDINATOR_IGNORE_TRANSIENT_PS_FAILURES": "100000"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(self.coordinator)
        self.stack.callback(self.coordinator.kill)

    def time_command(self, command: str, interrupt: Callable[[], object] = lambda: None) -> float:
        assert self.coordinator.stdin is not None and self.coordinator.stdout is not None
        start = time.perf_counter()
        print(command, file=self.coordinator.stdin, flush=True)
        interrupt()
        if not self.coordinator.stdout.readline():
            raise RuntimeError("the coordinator failed")
        return time.perf_counter() - start


def measure_lost_seconds(job: ServerJob, trainer: Trainer) -> float:
    """Returns how much longer 40 steps take if a ps is killed among them."""
    differences = []
    for count in range(TRIAL_COUNT):
        job.wait_until_replicated()
        pid = job.get_pid(count % 2)
        seconds = trainer.time_command("small-dense 40")

        def kill_server(pid: int = pid, delay_seconds: float = seconds / 2) -> None:
            time.sleep(delay_seconds)
            os.kill(pid, signal.SIGKILL)

        differences.append(trainer.time_command("small-dense 40", kill_server) - seconds)
        job.wait_for_exits(pid)
    job.wait_until_replicated()
    return statistics.median(differences)


def measure_stock_restart(server: TaskServer, trainer: Trainer) -> float:
    """Restarts the ps and the coordinator at once, from a checkpoint of the very last step."""
    trainer.time_command("small-dense save")
    start = time.perf_counter()
    server.kill()
    trainer.coordinator.kill()
    server.start()
    trainer.start_coordinator()
    trainer.time_command("small-dense 1")
    return time.perf_counter() - start


def compare_tensorflow(job: ServerJob) -> None:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        replicated = Trainer(job.addresses, directory / "shoal", stack)
        stock = Trainer(make_cluster(ps=2)["ps"], directory / "stock", stack)
        servers = [stack.enter_context(TaskServer("stock", stock.cluster, "ps", i)) for i in (0, 1)]
        for trainer in (replicated, stock):
            trainer.time_command("small-dense 40")
        lost, restart = (
            measure_lost_seconds(job, replicated),
            measure_stock_restart(servers[0], stock),
        )
        print(
            f"\nTensorFlow's time lost to a ps kill: {lost:.3f} s, against {restart:.1f} s for a "
            f"stock restart ({lost / restart:.3f}x)\n"
        )
        print("| Steps/s | Shoal, replicated | Stock | Ratio |\n|---|--:|--:|--:|")
        for model, count in STEP_COUNTS.items():
            trials = [
                [
                    count / trainer.time_command(f"{model} {count}")
                    for trainer in (replicated, stock)
                ]
                for _ in range(1 + TRIAL_COUNT)
            ]
            print_medians(model, trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the directory of the shoal command")
    parser.add_argument("--only", choices=["client", "tensorflow"])
    arguments = parser.parse_args()
    bin_dir = arguments.bin_dir.resolve()
    if arguments.only != "tensorflow":
        with start_job(bin_dir, 2) as replicated, start_job(bin_dir, 1) as unreplicated:
            measure_failover(replicated)
            replicated.wait_until_replicated()
            compare_client_rates([replicated, unreplicated])
    if arguments.only != "client":
        with start_job(bin_dir, 2) as replicated:
            compare_tensorflow(replicated)


if __name__ == "__main__":
    main()
