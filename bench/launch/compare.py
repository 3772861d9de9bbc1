"""Compares `shoal run` with mpirun. Usage: compare.py [start] [many] [output] [counters]"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from libraries import (
    BIN,
    build_mpich_command,
    build_open_mpi_command,
    build_shoal_command,
    parse_results,
    run_and_capture,
)

# Each returns the launcher's arguments. The baselines prefix output lines, as Shoal does.
LAUNCHERS: dict[str, Callable[[int], list[str]]] = {
    "Shoal": build_shoal_command,
    "Open MPI": lambda tasks: [*build_open_mpi_command(tasks, "sm")[:-1], "--output", "tag"],
    "MPICH": lambda tasks: [*build_mpich_command(tasks)[:-1], "-prepend-rank"],
}
PROGRAMS = {"Shoal": "launch_shoal", "Open MPI": "launch_open_mpi", "MPICH": "launch_mpich"}


def print_heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_comparison(label: str, measure: Callable[[str], float], rounds: int) -> None:
    """Prints a row of medians. The launchers are interleaved, so noise affects all equally."""
    samples = [[measure(name) for name in LAUNCHERS] for _ in range(rounds)]
    shoal_seconds, *baselines = times = [
        statistics.median(column) for column in zip(*samples, strict=True)
    ]
    columns = " | ".join(f"{seconds * 1e3:.1f}" for seconds in times)
    print(f"| {label} | {columns} | {min(baselines) / shoal_seconds:.1f}x |", flush=True)


def time_first_allreduce(name: str, tasks: int) -> float:
    start = time.monotonic()
    output = run_and_capture([*LAUNCHERS[name](tasks), str(BIN / PROGRAMS[name])])
    assert parse_results(output, "sum") == [tasks] * tasks, output
    return max(parse_results(output, "done")) - start


def time_echo(name: str, tasks: int) -> float:
    start = time.monotonic()
    output = run_and_capture([*LAUNCHERS[name](tasks), "echo", "ran", "1"])
    assert output.count("ran 1") == tasks, output
    return time.monotonic() - start


def compare_start() -> None:
    print_heading("Launch to first allreduce, ms", *LAUNCHERS, "Against the faster")
    for tasks, rounds in (2, 11), (4, 21), (16, 5):
        print_comparison(
            f"{tasks} tasks", lambda name, n=tasks: time_first_allreduce(name, n), rounds
        )


def compare_task_counts() -> None:
    print_heading("Start to end of `echo`, ms", *LAUNCHERS, "Against the faster")
    for tasks, rounds in (4, 11), (256, 3):
        print_comparison(f"{tasks} tasks", lambda name, n=tasks: time_echo(name, n), rounds)


def read_peak_mib(pid: int) -> float:
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024 if peak else 0


def time_output_flood(source: str, size: str) -> tuple[float, float]:
    """Returns the elapsed seconds and the launcher's peak MiB, read while the task still runs."""
    with tempfile.TemporaryDirectory() as directory:
        marker = Path(directory, "done")
        script = f"{source} | head -c {size}; touch {marker}; exec sleep 1000"
        start_seconds = time.monotonic()
        with subprocess.Popen(
            [*build_shoal_command(1), "sh", "-c", script],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as launcher:
            while not marker.exists():
                assert launcher.poll() is None
                time.sleep(0.005)
            result = time.monotonic() - start_seconds, read_peak_mib(launcher.pid)
            launcher.terminate()
    return result


def measure_output() -> None:
    print_heading("One task writes", "Seconds", "Launcher's peak memory, MiB")
    for shape, source in (
        ("in lines of 80 bytes", f"yes {'x' * 79}"),
        ("in one line", "cat /dev/zero"),
    ):
        for size in "16M", "1G":
            seconds, peak_mib = time_output_flood(source, size)
            print(
                f"| {size[:-1]} {size[-1]}iB {shape} | {seconds:.2f} | {peak_mib:.1f} |", flush=True
            )


def measure_counters() -> None:
    print_heading("In one 8-byte allreduce of 2 members", "ns", "Share")
    with_own_pid = ["sh", "-c", 'exec "$@" $$', "sh"]
    timings = run_and_capture(
        [*with_own_pid, *build_shoal_command(2), str(BIN / "launch_counters")]
    )
    call = statistics.mean(parse_results(timings, "call"))
    parts = {
        label: statistics.mean(parse_results(timings, key))
        for key, label in (
            ("counting", "Updating the counters"),
            ("heartbeats", "The member's heartbeat thread"),
            ("driver", "The driver, with its events, status and report"),
        )
    }
    for label, cost in (parts | {"All three": sum(parts.values()), "The call": call}).items():
        print(f"| {label} | {cost:.2f} | {cost / call:.2%} |")


if __name__ == "__main__":
    tables = {
        "start": compare_start,
        "many": compare_task_counts,
        "output": measure_output,
        "counters": measure_counters,
    }
    with tempfile.TemporaryDirectory() as os.environ["XDG_STATE_HOME"]:
        for table in sys.argv[1:] or tables:
            tables[table]()
