"""Measures what a joining member costs the survivors: peak memory, and time spent waiting.

Usage: join.py SHOAL_COMMAND. In each job one of three members is killed, and its replacement joins.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
LAYER_COUNT, WIDTH = 12, 2048
STATE_BYTES = 3 * LAYER_COUNT * WIDTH * WIDTH * 4  # The weights, and Adam's two moments.
KILL_STEP = 2


def read_memory_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def measure_call(function):
    """Returns the call's duration, and the peak growth of resident memory during it."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_bytes, start = read_memory_bytes("VmRSS"), time.perf_counter()
    function()
    return time.perf_counter() - start, read_memory_bytes("VmHWM") - initial_bytes


def run_elastic_member(case):
    import torch
    from shoal.torch import Elastic

    width = WIDTH if case == "large" else 64
    layers = [torch.nn.Linear(width, width, bias=False) for _ in range(LAYER_COUNT)]
    model = torch.nn.Sequential(*(m for layer in layers for m in (layer, torch.nn.GELU())))
    if case != "large":
        model = torch.compile(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_backward():
        model(torch.ones(2, width)).sum().backward()

    def finish_step():
        optimizer.zero_grad()
        run_backward()
        if elastic.commit():
            optimizer.step()

    elastic = Elastic(model, optimizer, warm_up=run_backward if case == "warm_up" else None)
    is_replacement = os.environ["SHOAL_ATTEMPT"] != "0"
    has_replacement = False
    while not has_replacement:
        if not is_replacement and case != "large":
            time.sleep(0.05)  # Leaves the cores to the replacement.
        sync_seconds, growth_bytes = measure_call(elastic.sync)
        if elastic.progress.step == KILL_STEP and elastic.group.member == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        step_seconds, _ = measure_call(finish_step)
        has_replacement = elastic.group.members[-1] == 3
    if not is_replacement:
        result = {"sync": sync_seconds, "step": step_seconds, "growth": growth_bytes}
        print(json.dumps({"rank": elastic.group.rank, **result}))


def run_gloo_member():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    transfer = dist.recv if dist.get_rank() else dist.send

    def transfer_state():
        # As in a join, the receiver has memory for the weights and allocates the optimizer's.
        if dist.get_rank():
            tensors[LAYER_COUNT:] = [torch.empty_like(t) for t in tensors[LAYER_COUNT:]]
        for tensor in tensors:
            transfer(tensor, 1 - dist.get_rank())
        dist.barrier()

    tensors = [torch.ones(WIDTH, WIDTH) for _ in range(3 * LAYER_COUNT)]
    dist.barrier()
    seconds = statistics.median(measure_call(transfer_state)[0] for _ in range(3))
    print(json.dumps({"rank": dist.get_rank(), "sync": seconds}))
    dist.destroy_process_group()


def run_job(shoal, size, case, directory):
    """Returns the members' results by rank."""
    environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache"}
    options = ["-n", size, "--no-prefix", "--dir", f"{directory}/{case}"]
    process = subprocess.run(
        [shoal, "run", *options, "--", sys.executable, __file__, "--member", case],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        sys.exit(process.stderr)
    return sorted(map(json.loads, process.stdout.splitlines()), key=lambda result: result["rank"])


def main(shoal):
    with tempfile.TemporaryDirectory() as directory:
        results = run_job(shoal, "2:3", "large", directory)
        for role, result in zip(["sender", "other survivor"], results, strict=True):
            growth = max(result["growth"], 0)
            print(f"peak memory of the {role}: {growth / MIB:+.1f} MiB, {growth / STATE_BYTES:.1%}")
        seconds = results[0]["sync"]
        gloo_seconds = run_job(shoal, "2", "gloo", directory)[0]["sync"]
        print(
            f"join with {STATE_BYTES // MIB} MiB of state: {seconds:.2f} s; Gloo's send alone: "
            f"{gloo_seconds:.2f} s; Gloo / Shoal: {gloo_seconds / seconds:.2f}x"
        )
        for case in "default", "warm_up":
            result = run_job(shoal, "2:3", case, directory)[0]
            print(f"wait for a compiled model, {case}: {result['sync'] + result['step']:.3f} s")


if __name__ == "__main__":
    if sys.argv[1] != "--member":
        main(sys.argv[1])
    elif sys.argv[2] == "gloo":
        run_gloo_member()
    else:
        run_elastic_member(sys.argv[2])
