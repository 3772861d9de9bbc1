"""Times Group.allreduce on NumPy arrays against the C call and against mpi4py on Open MPI."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from timing import (
    KIB,
    MIB,
    format_ratio,
    format_size,
    format_time,
    print_heading,
    print_mean,
    print_row,
)

SIZES = [8, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB]

# Open MPI with and without cross-memory attach: which is faster depends on the message size.
COPY_SETTINGS = [{}, {"smsc": "^cma"}]


def time_sizes(
    arguments: argparse.Namespace, members: int, extra_settings: dict[str, str]
) -> list[dict[str, float]]:
    is_oversubscribed = members > len(os.sched_getaffinity(0))
    settings = {
        "pml": "ob1",
        "btl": "self,sm",
        "mpi_yield_when_idle": int(is_oversubscribed),
        **extra_settings,
    }
    env = {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
    env |= {"LD_LIBRARY_PATH": f"{arguments.open_mpi}/lib", "MPI4PY_RC_THREADS": "0"}
    command = [
        f"{arguments.open_mpi}/bin/mpirun",
        *("--allow-run-as-root", "-n", str(members), "--host", f"localhost:{members}"),
        *("--map-by", "core:oversubscribe", "--bind-to", "core:overload-allowed"),
        *(sys.executable, Path(__file__).with_name("numpy_member.py"), arguments.c_loop),
        *map(str, arguments.sizes),
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("open_mpi", help="where Open MPI is installed")
    parser.add_argument("c_loop", help="the library built from c_loop.c")
    parser.add_argument("--members", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    arguments = parser.parse_args()

    title = "In-place float32 sums, microseconds per call"
    print_heading(title, "Members", "API", *map(format_size, arguments.sizes))
    ratios = []
    for members in arguments.members:
        runs = [time_sizes(arguments, members, extra_settings) for extra_settings in COPY_SETTINGS]
        cases = [min(pair, key=lambda case: case["mpi4py"]) for pair in zip(*runs, strict=True)]
        for name in cases[0]:
            print_row(members, name, *(format_time(case[name]) for case in cases))
        row = [case["mpi4py"] / case["Shoal"] for case in cases]
        print_row(members, "Ratio", *map(format_ratio, row))
        ratios += row
    print_mean("Shoal against mpi4py", ratios)


if __name__ == "__main__":
    main()
