"""Compares Shoal's task server and client with TensorFlow's. Prints Markdown tables."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from task_servers import QUIET_TENSORFLOW, TaskServer, is_listening, make_cluster

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4, 4 * KIB, 4 * MIB, 64 * MIB]
ODD_SIZES = [40_004, 1_000_004, 13_000_004]
CLIENT_COUNTS = [8, 64]
ROW_COUNT, ID_COUNT = 10_000_000, 4096
SCRIPT_DIRECTORY = Path(__file__).parent
BIN_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / "build" / "bench" / "bin"
OP_NAMES = {"queue": "queued add", "scatter": "scatter-add"}

BenchmarkCase = tuple[str, int] | tuple[str, int, int] | tuple[str, int, int, int]


def print_row(*columns: object) -> None:
    print("|", " | ".join(map(str, columns)), "|", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def format_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def format_ratio(stock: float, shoal: float) -> str:
    return f"{stock / shoal:,.1f}x"


def format_case(case: BenchmarkCase) -> str:
    op, size = OP_NAMES.get(case[0], case[0]), case[1]
    if len(case) == 4:
        return op
    unit, unit_name = next(
        pair for pair in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if size >= pair[0]
    )
    return f"{op}, {size / unit:.3g} {unit_name}"


@contextmanager
def run_server(kind: str) -> Iterator[TaskServer]:
    with TaskServer(kind, make_cluster(ps=1, client=1), bin_dir=BIN_DIRECTORY) as server:
        yield server.wait_until_ready()


def time_tensorflow(server: TaskServer, cases: list[BenchmarkCase]) -> list[list[float]]:
    """Returns the wall seconds and the server's CPU seconds per op, for each of `cases`."""
    arguments = map(json.dumps, [server.cluster, server.process.pid, cases])
    command = [sys.executable, SCRIPT_DIRECTORY / "tensorflow_client.py", *arguments]
    lines = subprocess.check_output(command, env=os.environ | QUIET_TENSORFLOW).splitlines()
    return [json.loads(line) for line in lines]


def time_client(target: str, case: BenchmarkCase) -> float:
    return float(subprocess.check_output([BIN_DIRECTORY / "bench_client", target, *map(str, case)]))


def measure_startup(kind: str) -> tuple[float, int]:
    """Returns the seconds until the server listens, and its resident bytes 0.2 s later."""
    cluster = make_cluster(ps=1)
    start = time.perf_counter()
    with TaskServer(kind, cluster, bin_dir=BIN_DIRECTORY) as server:
        while not is_listening(server.address):
            assert server.process.poll() is None, server.read_log()
            time.sleep((time.perf_counter() - start) / 50)
        seconds = time.perf_counter() - start
        time.sleep(0.2)
        return seconds, server.get_resident_bytes()


def compare_start() -> None:
    stock, shoal = (
        [statistics.median(column) for column in zip(*map(measure_startup, kinds), strict=True)]
        for kinds in (["stock"], ["shoal"] * 9)
    )
    print_heading("A server's start", "", "TensorFlow", "Shoal", "Ratio")
    print_row(
        "Until it accepts, ms",
        *(f"{x[0] * 1e3:,.1f}" for x in (stock, shoal)),
        format_ratio(stock[0], shoal[0]),
    )
    print_row(
        "Idle memory, MiB",
        *(f"{x[1] / MIB:.1f}" for x in (stock, shoal)),
        format_ratio(stock[1], shoal[1]),
    )


def compare_cpu(sizes: list[int]) -> None:
    cases: list[BenchmarkCase] = [(op, size) for op in ("add", "read") for size in sizes]
    cpu = {}
    for kind in ("stock", "shoal"):
        with run_server(kind) as server:
            cpu[kind] = [seconds for _, seconds in time_tensorflow(server, cases)]

    title = "A server's CPU time per op under TensorFlow's client, µs"
    print_heading(title, "Op", "TensorFlow", "Shoal", "Ratio")
    for case, stock, shoal in zip(cases, cpu["stock"], cpu["shoal"], strict=True):
        print_row(
            format_case(case),
            format_microseconds(stock),
            format_microseconds(shoal),
            format_ratio(stock, shoal),
        )
    print_row("Geometric mean", "", "", format_ratio(*map(statistics.geometric_mean, cpu.values())))


def compare_speed(sizes: list[int]) -> None:
    cases: list[BenchmarkCase] = [(op, size) for op in ("add", "queue", "read") for size in sizes]
    with run_server("stock") as server:
        stock_times = time_tensorflow(server, cases)

    title = "Time per op, each client with its own server, µs"
    print_heading(title, "Op", "TensorFlow", "Shoal", "Ratio", "Plain TCP", "Share of its rate")
    with run_server("shoal") as server:
        for case, (stock, _) in zip(cases, stock_times, strict=True):
            shoal, tcp = time_client(server.address, case), time_client("tcp", case)
            print_row(
                format_case(case),
                format_microseconds(stock),
                format_microseconds(shoal),
                format_ratio(stock, shoal),
                format_microseconds(tcp),
                f"{tcp / shoal:.0%}",
            )


def compare_rows(width: int) -> None:
    cases: list[BenchmarkCase] = [(op, ROW_COUNT, width, ID_COUNT) for op in ("scatter", "gather")]
    with run_server("stock") as server:
        stock_times = time_tensorflow(server, cases)
        stock_bytes = server.get_peak_resident_bytes()

    title = f"{ID_COUNT:,} random rows of a float32 table of {ROW_COUNT:,} by {width}"
    print_heading(title, "", "TensorFlow", "Shoal", "Ratio")
    with run_server("shoal") as server:
        for case, (stock, _) in zip(cases, stock_times, strict=True):
            shoal = time_client(server.address, case)
            print_row(
                f"{format_case(case)}, µs",
                format_microseconds(stock),
                format_microseconds(shoal),
                format_ratio(stock, shoal),
            )
        peaks = stock_bytes, server.get_peak_resident_bytes()
    print_row(
        "Peak memory over the table's size",
        *(f"{peak / (ROW_COUNT * width * 4):.2f}" for peak in peaks),
        "",
    )


def compare_concurrency() -> None:
    title = "Ops a second from many of Shoal's clients, all on one variable"
    print_heading(title, "Op", "Clients", "TensorFlow's server", "Shoal's", "Ratio")
    with run_server("stock") as stock, run_server("shoal") as shoal:
        for op, size, count in itertools.product(("add", "read"), (4 * KIB, MIB), CLIENT_COUNTS):
            times = [time_client(server.address, (op, size, count)) for server in (stock, shoal)]
            print_row(
                format_case((op, size)),
                count,
                *(f"{1 / t:,.0f}" for t in times),
                format_ratio(*times),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=["start", "cpu", "speed", "rows", "concurrency"]
    )
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    parser.add_argument(
        "--width", type=int, default=32, help="the column count of the table in the rows benchmark"
    )
    options = parser.parse_args()
    tables = {
        "start": compare_start,
        "cpu": lambda: compare_cpu(options.sizes or SIZES),
        "speed": lambda: compare_speed(options.sizes or sorted(SIZES + ODD_SIZES)),
        "rows": lambda: compare_rows(options.width),
        "concurrency": compare_concurrency,
    }
    for name, compare in tables.items():
        if name in (options.only or tables):
            compare()


if __name__ == "__main__":
    main()
