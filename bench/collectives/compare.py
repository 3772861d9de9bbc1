"""Times Shoal's collectives and the baseline libraries, and prints Markdown tables."""

import argparse
import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice

import libraries
from hosts.network import Network
from libraries import (
    ELASTIC,
    ELASTIC_TCP,
    FIXED,
    FIXED_TCP,
    GLOO,
    MPICH,
    OPEN_MPI,
    OPEN_MPI_NO_CMA,
    OPEN_MPI_TCP,
    BenchmarkCase,
    Harness,
    Library,
    parse_results,
    run_and_capture,
)

KIB = 2**10
MIB = 2**20
SIZES = [8, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB]
ODD_SIZES = [4 * count for count in (3, 25, 251, 4_099, 50_021, 777_777, 3_000_017)]
OTHER_COLLECTIVES = ["allgather", "reduce-scatter", "gather", "scatter", "all-to-all", "send"]
BUSY_COUNTS = [0, 2, 6, 16]
LINK_BYTES_PER_US = 125  # 1 Gbit/s.


@dataclass(frozen=True)
class Selection:
    """Command-line overrides of a table's defaults."""

    members: list[int] | None
    sizes: list[int] | None
    rounds: int
    no_baselines: bool


def format_size(size_bytes: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit and size_bytes % unit == 0:
            return f"{size_bytes // unit} {name}"
    return f"{size_bytes:,} B"


def format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def print_row(*columns: object) -> None:
    first, second, *rest = map(str, columns)
    print(f"| {first:7} | {second:25} |", *(f"{column:>11} |" for column in rest), flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row("-" * 7, "-" * 25, *["-" * 10 + ":"] * (len(columns) - 2))


def time_interleaved(
    compared: Sequence[Library], members: int, cases: Sequence[BenchmarkCase], rounds: int
) -> dict[Library, list[float]]:
    """Returns each case's median time. Cases of up to 4 MiB get three samples per round."""
    counts = [rounds * (3 if case.size_bytes <= 4 * MIB else 1) for case in cases]
    schedule = [case for case, count in zip(cases, counts, strict=True) for _ in range(count)]
    harnesses = {library: Harness(library, members, schedule) for library in compared}
    for _ in schedule:
        for harness in harnesses.values():
            harness.run_next_case()
    times = {library: iter(harness.finish()) for library, harness in harnesses.items()}
    return {
        library: [statistics.median(islice(times[library], count)) for count in counts]
        for library in compared
    }


def print_comparison(
    selection: Selection,
    title: str,
    compared: Sequence[Library],
    case: BenchmarkCase,
    member_counts: Sequence[int] = (2, 4),
    sizes: Sequence[int] = SIZES,
    against: Sequence[Library] = (),
) -> dict[str, list[float]]:
    """Prints times by size. Returns speedups over the fastest baseline, or each of `against`."""
    compared = [c for c in compared if not (selection.no_baselines and c.is_baseline)]
    baselines = [c for c in compared if c.is_baseline]
    references = {library.name: [library] for library in against} or {
        "the fastest baseline": baselines
    }
    sizes = [0] if case.collective == "barrier" else selection.sizes or sizes
    cases = [replace(case, size_bytes=size) for size in sizes]
    ratios: dict[str, list[float]] = {}
    print_heading(f"{title}, microseconds per call", "Members", "Library", *map(format_size, sizes))
    for members in selection.members or member_counts:
        times = time_interleaved(compared, members, cases, selection.rounds)
        for library in compared:
            print_row(members, library.name, *map(format_number, times[library]))
        for shoal_library in (c for c in compared if baselines and not c.is_baseline):
            for reference, group in references.items():
                row = [
                    min(times[p][i] for p in group) / us
                    for i, us in enumerate(times[shoal_library])
                ]
                ratios.setdefault(f"{shoal_library.name} against {reference}", []).extend(row)
                label = f"{shoal_library.name} / {reference if against else 'baseline'}"
                print_row(members, label, *(f"{ratio:.2f}x" for ratio in row))
    print_means(ratios)
    return ratios


def print_means(ratios: dict[str, list[float]]) -> None:
    print()
    for name, row in ratios.items():
        mean = statistics.geometric_mean(row)
        print(f"- {name}: {mean:.2f}x in the geometric mean, {min(row):.2f}x at worst")


def define_single_host_table(
    title: str, case: BenchmarkCase, **overrides: Sequence[int]
) -> Callable[[Selection], object]:
    elastic = [ELASTIC] if case.collective == "allreduce" else []
    compared = [FIXED, *elastic, OPEN_MPI, OPEN_MPI_NO_CMA, MPICH]
    return lambda selection: print_comparison(selection, title, compared, case, **overrides)


def compare_tcp(selection: Selection) -> None:
    baselines = [OPEN_MPI_TCP, GLOO]
    title = "Allreduce over loopback TCP"
    print_comparison(
        selection, title, [FIXED_TCP, ELASTIC_TCP, *baselines], BenchmarkCase(0), against=baselines
    )


def define_collective_table(collective: str) -> Callable[[Selection], dict[str, list[float]]]:
    title = "Send and receive, round trip" if collective == "send" else collective.capitalize()
    case = BenchmarkCase(0, collective, in_place=False)
    return lambda selection: print_comparison(
        selection, title, [FIXED, OPEN_MPI, OPEN_MPI_NO_CMA], case
    )


def compare_other_collectives(selection: Selection) -> None:
    ratios: dict[str, list[float]] = {}
    for collective in [*OTHER_COLLECTIVES, "barrier"]:
        for name, row in define_collective_table(collective)(selection).items():
            ratios.setdefault(f"Over all of these, {name}", []).extend(row)
    print_means(ratios)


def compare_types(selection: Selection) -> None:
    sizes = selection.sizes or [4 * KIB, MIB, 25 * MIB]
    pairs = [(dtype, "sum") for dtype in ("float32", "float64", "float16", "bfloat16", "int32")]
    pairs += [("int64", "sum"), ("uint8", "sum"), ("bool", "or"), ("int32", "avg")]
    pairs += [("float32", op) for op in ("avg", "product", "max")]
    title = "Shoal's allreduce by type and op, microseconds per call"
    print_heading(title, "Members", "Type and op", *map(format_size, sizes))
    for members in selection.members or (2, 4):
        cases = [BenchmarkCase(size, dtype=dtype, op=op) for dtype, op in pairs for size in sizes]
        times = iter(time_interleaved([FIXED], members, cases, selection.rounds)[FIXED])
        for pair in pairs:
            print_row(members, " ".join(pair), *(format_number(next(times)) for _ in sizes))


def time_recovery_ms(command: Sequence[str], runs: int) -> list[float]:
    outputs = [run_and_capture(command) for _ in range(runs)]
    return [
        (max(parse_results(o, "recovered")) - parse_results(o, "killed")[0]) / 1e6 for o in outputs
    ]


def compare_recovery(selection: Selection) -> None:
    title = "From SIGKILL until every survivor has finished a 1 MiB allreduce, milliseconds"
    print_heading(title, "Members", "Library", "Median", "Worst")
    program = str(libraries.BIN / "collectives_recovery")
    for members in selection.members or [4]:
        rows = {
            name: time_recovery_ms(
                [*libraries.build_shoal_command(f"1:{members}", *options), program], 15
            )
            for name, options in (("Shoal", ()), ("Shoal over TCP", libraries.OVER_TCP))
        }
        if not selection.no_baselines:
            torchrun = [
                *("env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"),
                *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={members}"),
                *("--max-restarts=1", "--monitor-interval=0.01"),
                str(libraries.HERE / "recovery_torch.py"),
            ]
            rows["torchrun"] = time_recovery_ms(torchrun, selection.rounds)
        for name, times in rows.items():
            print_row(members, name, *map(format_number, (statistics.median(times), max(times))))
        if "torchrun" in rows:
            ratio = statistics.median(rows["torchrun"]) / statistics.median(rows["Shoal"])
            print_row(members, "Shoal / torchrun", f"{ratio:.0f}x", "")


def compare_memory(selection: Selection) -> None:
    sizes = selection.sizes or [8, MIB, 128 * MIB]
    title = "A member's peak resident memory beyond its buffer, shared pages included, MiB"
    print_heading(title, "Members", "Library", *map(format_size, sizes))
    for members in selection.members or (2, 4):
        for library in (FIXED, ELASTIC, replace(FIXED_TCP, name="Shoal over TCP"), OPEN_MPI):
            outputs = {
                s: run_and_capture(library.build_command(members, [BenchmarkCase(s)]))
                for s in sizes
            }
            extra = [parse_results(output, "peak")[0] - size for size, output in outputs.items()]
            print_row(members, library.name, *(f"{size / MIB:.1f}" for size in extra))


def time_on_hosts(
    network: Network, per_host: int, program: Sequence[str], job_options: Sequence[str] = ()
) -> list[float]:
    """Returns the time of each case in `program`'s arguments."""
    os.environ["SHOAL_SECRET"] = secrets.token_hex(32)
    address = f"{network.switch.address}:7000"
    options = ["--listen", address, "--env", "GLOO_SOCKET_IFNAME=eth0", *job_options]
    run = libraries.build_shoal_command(per_host * len(network.hosts), *options)
    agent = [run[0], "agent", address, "-n", str(per_host)]
    null_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    agents = [subprocess.Popen([*host.command, *agent], **null_output) for host in network.hosts]
    try:
        return parse_results(run_and_capture([*network.switch.command, *run, *program]), "time")
    finally:
        for process in agents:
            process.kill()
            process.wait()


def compare_shaped_links(selection: Selection) -> None:
    """Of N bytes, each of h hosts must send 2 N (h - 1) / h. A flat ring has h = members."""
    case = BenchmarkCase(selection.sizes[0] if selection.sizes else 25 * MIB)
    title = f"Allreduce of {format_size(case.size_bytes)} on links of 1 Gbit/s"
    print_heading(title, "Hosts", "Library", "ms", "Of bound", "Over a ring")
    programs = {"Shoal": [libraries.HARNESS]}
    if not selection.no_baselines:
        programs["Gloo, a flat ring"] = libraries.GLOO_HARNESS

    def compute_bound_us(endpoint_count: int) -> float:
        return 2 * case.size_bytes * (endpoint_count - 1) / endpoint_count / LINK_BYTES_PER_US

    for hosts, per_host in ((4, 1), (2, 2)):
        with Network(hosts) as network:
            network.limit_bandwidth("1gbit")
            times = {
                name: time_on_hosts(network, per_host, [*program, *case.get_arguments()])[0]
                for name, program in programs.items()
            }
        ring_us = times.get("Gloo, a flat ring", compute_bound_us(hosts * per_host))
        for name, us in times.items():
            efficiency = f"{compute_bound_us(hosts) / us:.1%}"
            print_row(
                f"{hosts} of {per_host}",
                name,
                f"{us / 1e3:.0f}",
                efficiency,
                f"{ring_us / us:.2f}x",
            )


@contextlib.contextmanager
def run_busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def compare_busy_host(selection: Selection) -> None:
    """Uses means over long batches, since a median would hide the lost time slices."""
    case = BenchmarkCase(selection.sizes[0] if selection.sizes else 4 * MIB)
    title = f"Allreduce of {format_size(case.size_bytes)} beside busy processes, mean microseconds"
    print_heading(title, "Members", "Library", *(f"{count} busy" for count in BUSY_COUNTS))
    compared = [FIXED] if selection.no_baselines else [FIXED, GLOO]
    schedule = BUSY_COUNTS * selection.rounds
    for members in selection.members or (2, 4):
        cases = [case] * len(schedule)
        harnesses = [Harness(library, members, cases, batch_ms=150) for library in compared]
        for count in schedule:
            with run_busy_processes(count):
                for harness in harnesses:
                    harness.run_next_case()
        rows = []
        for library, harness in zip(compared, harnesses, strict=True):
            rounds = batched(harness.finish("mean"), len(BUSY_COUNTS), strict=True)
            rows.append([statistics.mean(column) for column in zip(*rounds, strict=True)])
            print_row(members, library.name, *map(format_number, rows[-1]))
        if not selection.no_baselines:
            ratios = (gloo_us / shoal_us for shoal_us, gloo_us in zip(*rows, strict=True))
            print_row(members, "Shoal / Gloo", *(f"{ratio:.2f}x" for ratio in ratios))


TABLES: dict[str, Callable[[Selection], object]] = {
    "allreduce": define_single_host_table("Allreduce in place", BenchmarkCase(0)),
    "broadcast": define_single_host_table("Broadcast", BenchmarkCase(0, "broadcast")),
    "reduce": define_single_host_table("Reduce", BenchmarkCase(0, "reduce", in_place=False)),
    "out-of-place": define_single_host_table(
        "Allreduce out of place", BenchmarkCase(0, in_place=False)
    ),
    "odd": define_single_host_table(
        "Allreduce of odd counts", BenchmarkCase(0), member_counts=(2, 3, 4), sizes=ODD_SIZES
    ),
    "three": define_single_host_table("Allreduce over three", BenchmarkCase(0), member_counts=[3]),
    "busy": compare_busy_host,
    "types": compare_types,
    "recovery": compare_recovery,
    "memory": compare_memory,
    "tcp": compare_tcp,
    "shaped": compare_shaped_links,
    "others": compare_other_collectives,
}
SINGLE_COLLECTIVE_TABLES = {
    collective: define_collective_table(collective)
    for collective in [*OTHER_COLLECTIVES, "barrier"]
}


def parse_sizes(text: str) -> list[int]:
    def parse_size(word: str) -> int:
        match = re.fullmatch(r"(\d+)([KMG]?)", word.upper())
        if match is None:
            raise ValueError(word)
        return int(match[1]) * {"": 1, "K": KIB, "M": MIB, "G": KIB * MIB}[match[2]]

    return [parse_size(word) for word in text.split(",")]


def main() -> None:
    all_tables = TABLES | SINGLE_COLLECTIVE_TABLES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(all_tables))
    parser.add_argument("--members", type=parse_sizes, help="as in 2,4")
    parser.add_argument("--sizes", type=parse_sizes, help="as in 8,64K,25M")
    parser.add_argument("--rounds", type=int, default=1, help="more samples, for steadier medians")
    parser.add_argument("--no-baselines", action="store_true", help="time Shoal alone")
    arguments = vars(parser.parse_args())
    names: Iterable[str] = arguments.pop("tables") or TABLES
    for name in set(names) - set(all_tables):
        parser.error(f"no table is named {name}")
    for name in names:
        all_tables[name](Selection(**arguments))


if __name__ == "__main__":
    main()
