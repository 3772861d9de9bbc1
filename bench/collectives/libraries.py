"""The compared libraries at their best settings, and the commands that start their harnesses."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("SHOAL_BUILD_DIR", HERE.parent.parent / "build" / "bench")) / "bin"
TIMEOUT_SECONDS = 120
CORE_COUNT = len(os.sched_getaffinity(0))
HARNESS = str(BIN / "collectives_shoal")
GLOO_HARNESS = [sys.executable, str(HERE / "harness_gloo.py")]


@dataclass(frozen=True)
class BenchmarkCase:
    size_bytes: int
    collective: str = "allreduce"
    dtype: str = "float32"
    op: str = "sum"
    in_place: bool = True

    def get_arguments(self) -> list[str]:
        placement = "in-place" if self.in_place else "out-of-place"
        return [self.collective, self.dtype, self.op, str(self.size_bytes), placement]


def run_and_capture(command: Sequence[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def parse_results(output: str, name: str) -> list[float]:
    """Returns the values of the lines that end with `name` and a number."""
    lines = (line.split() for line in output.splitlines())
    return [float(words[-1]) for words in lines if words[-2:-1] == [name]]


@dataclass(frozen=True)
class Library:
    name: str
    command: Callable[[int], list[str]]  # Returns the launch command for a member count.
    is_baseline: bool = True

    def build_command(self, members: int, cases: Sequence[BenchmarkCase]) -> list[str]:
        return self.command(members) + [word for case in cases for word in case.get_arguments()]


class Harness:
    """A library's running members, which time one case on each call of `run_next_case`."""

    def __init__(
        self, library: Library, members: int, cases: Sequence[BenchmarkCase], batch_ms: int = 10
    ) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/scheduler"
            with socket.create_server(path, family=socket.AF_UNIX) as listener:
                listener.settimeout(TIMEOUT_SECONDS)
                self._launcher = subprocess.Popen(
                    library.build_command(members, cases),
                    env=os.environ
                    | {"COLLECTIVES_SCHEDULER": path, "COLLECTIVES_BATCH_MS": str(batch_ms)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
                self._members = [listener.accept()[0] for _ in range(members)]
        self._await_members()

    def _await_members(self) -> None:
        if not all(member.recv(1) for member in self._members):
            sys.exit(self._launcher.communicate()[0])

    def _wake_members(self) -> None:
        for member in self._members:
            member.send(b".")

    def run_next_case(self) -> None:
        self._wake_members()
        self._await_members()

    def finish(self, statistic: str = "time") -> list[float]:
        """Lets the members exit after the last case, and returns each case's statistic."""
        self._wake_members()
        return parse_results(self._launcher.communicate(timeout=TIMEOUT_SECONDS)[0], statistic)


def build_shoal_command(size: int | str, *options: str) -> list[str]:
    return [str(BIN / "shoal"), "run", "-n", str(size), "--restarts", "0", *options, "--"]


def build_open_mpi_command(members: int, transport: str, **extra_settings: str) -> list[str]:
    settings = {
        "pml": "ob1",
        "btl": f"self,{transport}",
        "btl_tcp_if_include": "lo",
        "mpi_yield_when_idle": str(int(members > CORE_COUNT)),
        **extra_settings,
    }
    return [
        os.environ["OPEN_MPI_ROOT"] + "/bin/mpirun",
        *("--allow-run-as-root", "-n", str(members), "--host", f"localhost:{members}"),
        *("--map-by", "core:oversubscribe", "--bind-to", "core:overload-allowed"),
        *(word for item in settings.items() for word in ("--mca", *item)),
        str(BIN / "collectives_open_mpi"),
    ]


def build_mpich_command(members: int) -> list[str]:
    is_oversubscribed = members > CORE_COUNT
    return [
        *("mpirun.mpich", "-n", str(members), "-hosts", "127.0.0.1", "-iface", "lo"),
        *("-bind-to", "hwthread", "-genv", "UCX_TLS", "self,sm"),
        str(BIN / ("collectives_mpich_yielding" if is_oversubscribed else "collectives_mpich")),
    ]


OVER_TCP = ("--env", "SHOAL_TRANSPORT=tcp")

FIXED = Library("Shoal", lambda n: [*build_shoal_command(n), HARNESS], is_baseline=False)
ELASTIC = Library(
    "Shoal, elastic", lambda n: [*build_shoal_command(f"1:{n}"), HARNESS], is_baseline=False
)
FIXED_TCP = Library(
    "Shoal", lambda n: [*build_shoal_command(n, *OVER_TCP), HARNESS], is_baseline=False
)
ELASTIC_TCP = Library(
    "Shoal, elastic",
    lambda n: [*build_shoal_command(f"1:{n}", *OVER_TCP), HARNESS],
    is_baseline=False,
)
OPEN_MPI = Library("Open MPI", lambda n: build_open_mpi_command(n, "sm"))
# Copying through shared memory, and not through the kernel, is faster at some sizes.
OPEN_MPI_NO_CMA = Library(
    "Open MPI, no CMA", lambda n: build_open_mpi_command(n, "sm", smsc="^cma")
)
OPEN_MPI_TCP = Library("Open MPI", lambda n: build_open_mpi_command(n, "tcp"))
MPICH = Library("MPICH", build_mpich_command)
GLOO = Library(
    "Gloo", lambda n: [*build_shoal_command(n, "--env", "GLOO_SOCKET_IFNAME=lo"), *GLOO_HARNESS]
)
