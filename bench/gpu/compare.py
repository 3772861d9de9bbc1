"""Compares training on GPUs with DDP on NCCL: an undisturbed step, and recovery from a kill.

With fewer GPUs than members, the members share them and NCCL communicates through sockets.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

MEMBER = Path(__file__).with_name("member.py")
BUILD_DIRECTORY = Path(os.environ.get("SHOAL_BUILD_DIR", MEMBER.parents[2] / "build" / "bench"))
RECOVERY_SIZE = 3
TIMEOUT_SECONDS = 90


def run_job(command):
    """Returns the values that the job's members have reported, as a list for each name."""
    process = subprocess.run(
        command,
        env=os.environ | {"PYTHONPATH": str(BUILD_DIRECTORY / "python")},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    if process.returncode != 0:
        sys.exit(f"{command} failed:\n{process.stdout}{process.stderr}")
    results = {}
    for line in process.stdout.splitlines():
        if line.startswith("result "):
            for name, value in json.loads(line.removeprefix("result ")).items():
                results.setdefault(name, []).append(value)
    return results


def run_with_shoal(size, mode):
    launcher = [BUILD_DIRECTORY / "bin" / "shoal", "run", "--no-prefix", "-n", str(size), "--"]
    return run_job([*launcher, sys.executable, MEMBER, mode])


def run_with_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    launcher += [f"--nproc-per-node={RECOVERY_SIZE}", "--max-restarts=1", "--monitor-interval=0.01"]
    with tempfile.TemporaryDirectory() as directory:
        return run_job([*launcher, MEMBER, "recover-torchrun", Path(directory, "checkpoint")])


def compare_steps(sizes):
    print("members   DDP on NCCL   DDP on shoal   ratio   Elastic   ratio")
    for size in sizes:
        results = run_with_shoal(size, "steps")
        nccl, backend, elastic = (1000 * results[name][0] for name in results)
        print(
            f"{size:7} {nccl:10.2f} ms {backend:11.2f} ms {backend / nccl:7.3f} "
            f"{elastic:6.2f} ms {elastic / nccl:7.3f}"
        )


def compare_recovery(trial_count):
    medians = []
    for name, run in [
        ("torchrun", run_with_torchrun),
        ("Elastic", lambda: run_with_shoal(f"2:{RECOVERY_SIZE}", "recover-elastic")),
    ]:
        trials = [run() for _ in range(trial_count)]
        seconds = [max(trial["step_time"]) - trial["kill_time"][0] for trial in trials]
        medians.append(statistics.median(seconds))
        listed = ", ".join(f"{value:.2f}" for value in seconds)
        print(f"kill to the end of the next step, {name}: {medians[-1]:.2f} s ({listed})")
    print(f"Elastic continues {medians[0] / medians[1]:.1f}x sooner")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", help="members in the step comparison")
    parser.add_argument("--trials", type=int, default=1, help="kills for each launcher")
    arguments = parser.parse_args()
    device_count = torch.cuda.device_count()
    if device_count == 0:
        sys.exit("error: this benchmark needs a GPU")
    nccl_version = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{device_count} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, ", end="")
    print(f"NCCL {nccl_version}")
    compare_steps([1, max(2, device_count)] if arguments.sizes is None else arguments.sizes)
    if arguments.trials > 0:
        compare_recovery(arguments.trials)


if __name__ == "__main__":
    main()
