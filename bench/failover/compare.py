"""What the loss of the driver costs a job, and what its record adds to a member's recovery."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHOAL_BUILD_DIR", ROOT / "build" / "bench")).resolve() / "bin"
SHOAL = str(BIN / "shoal")
LISTEN = ("--listen", "127.0.0.1")
KILL_COUNT = 10
PHASE_SECONDS = 0.3
SIMULATED_MEMBERS = 1000


def start_driver(*arguments: str | Path) -> subprocess.Popen[str]:
    """Starts `shoal`, and returns once its driver listens."""
    driver = subprocess.Popen(
        [SHOAL, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    assert driver.stderr is not None
    next(line for line in driver.stderr if "to offer K slots" in line)
    return driver


def kill_process(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()


def parse_times_ms(text: str, label: str) -> list[float]:
    return [int(value) / 1e6 for value in re.findall(rf"{label} (\d+)", text)]


def measure_step_times(directory: Path) -> None:
    job, end_file = directory / "steps", directory / "end"
    program = (BIN / "failover_timed_steps", end_file)
    driver = start_driver("run", *LISTEN, "-n2:2", "--here=2", "--dir", job, *program)
    phases: dict[str, list[tuple[float, float]]] = {}
    time.sleep(1)
    for _ in range(KILL_COUNT):
        for name in ("With a driver", "From its SIGKILL on", "From `shoal resume` on"):
            start_ms = time.monotonic() * 1e3
            if "SIGKILL" in name:
                kill_process(driver)
            elif "resume" in name:
                driver = start_driver("resume", job)
            time.sleep(PHASE_SECONDS * (2 if "resume" in name else 1))
            phases.setdefault(name, []).append((start_ms, time.monotonic() * 1e3))
    end_file.touch()
    driver.communicate()

    ends = parse_times_ms((job / "logs/worker-0.0.stdout").read_text(), "step")
    print(
        f"Step times around {KILL_COUNT} kills of the driver, ms: median, and median of the worst"
    )
    for name, spans in phases.items():
        groups = [
            [end - start for start, end in itertools.pairwise(ends) if first <= end < last]
            for first, last in spans
        ]
        median = statistics.median(itertools.chain(*groups))
        print(f"  {name:<28}{median:8.2f}{statistics.median(map(max, groups)):8.2f}")


def measure_takeover_ms(directory: Path, encryption: str) -> list[float]:
    job = directory / f"takeover-{encryption}"
    options = (f"-n{SIMULATED_MEMBERS}", "--heartbeat-timeout=10m", f"--encryption={encryption}")
    driver = start_driver("run", *LISTEN, *options, "--dir", job, "true")
    address = re.findall(r'"driver": "(.*?)"', (job / "job.json").read_text())[0]
    peers = subprocess.Popen(
        [BIN / "failover_simulated_job", address, str(SIMULATED_MEMBERS)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ
        | {"SHOAL_SECRET": (job / "secret").read_text(), "SHOAL_ENCRYPTION": encryption},
    )
    assert peers.stdout is not None
    peers.stdout.readline()
    times = []
    for _ in range(5):
        kill_process(driver)
        time.sleep(1)  # The peers' backoff reaches its limit.
        start_ns = time.monotonic_ns()
        driver = start_driver("resume", job)
        times.append((int(peers.stdout.readline().split()[2]) - start_ns) / 1e6)
    kill_process(driver)
    kill_process(peers)
    return times


def measure_recovery_ms(command: Sequence[str | Path], run_count: int) -> float:
    outputs = [
        subprocess.run(command, capture_output=True, text=True, check=False).stdout
        for _ in range(run_count)
    ]
    return statistics.median(
        max(parse_times_ms(output, "recovered")) - parse_times_ms(output, "killed")[0]
        for output in outputs
    )


def compare_recovery() -> None:
    shoal = (SHOAL, "run", *LISTEN, "-n1:4", "--here=4", "--restarts=0")
    program = BIN / "collectives_recovery"
    torchrun = (
        *("env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"),
        *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"),
        *("--max-restarts=1", "--monitor-interval=0.01"),
        ROOT / "bench/collectives/recovery_torch.py",
    )
    with_record = measure_recovery_ms((*shoal, program), 15)
    without_record = measure_recovery_ms((*shoal, "--driver-timeout=0", program), 15)
    print("From the SIGKILL of one of 4 members to the survivors' next 1 MiB allreduce, ms")
    print(
        f"  {'Shoal':<28}{with_record:8.1f}\n  {'Shoal without a record':<28}{without_record:8.1f}"
    )
    if "--no-baselines" not in sys.argv:
        baseline = measure_recovery_ms(torchrun, 3)
        print(f"  {'torchrun':<28}{baseline:8.1f}\n  Shoal takes 1/{baseline / with_record:.0f}")


def main() -> None:
    # The record belongs on a disk, which TMPDIR may not be.
    with tempfile.TemporaryDirectory(dir=BIN.parent) as name:
        os.environ["XDG_STATE_HOME"] = name
        measure_step_times(Path(name))
        print(f"From `shoal resume` until it has {SIMULATED_MEMBERS} members, ms: median, worst")
        for label, encryption in (("Plain text", "off"), ("TLS", "always")):
            times = measure_takeover_ms(Path(name), encryption)
            print(f"  {label:<28}{statistics.median(times):8.0f}{max(times):8.0f}")
        compare_recovery()


if __name__ == "__main__":
    main()
