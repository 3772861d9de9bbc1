"""One MPI rank: times an allreduce in Shoal, C and mpi4py, and prints JSON."""

import contextlib
import ctypes
import json
import sys

import numpy as np
import shoal
from mpi4py import MPI
from timing import time_interleaved

WORLD = MPI.COMM_WORLD


def start_driver(stack: contextlib.ExitStack) -> tuple[str, str]:
    """Starts a driver on rank 0, and returns its address and secret on all ranks."""
    driver = stack.enter_context(shoal.Driver(WORLD.size)) if WORLD.rank == 0 else None
    return WORLD.bcast(driver and (driver.address, driver.secret))


def time_size(
    size_bytes: int, group: shoal.Group, library: ctypes.CDLL, c_group: ctypes.c_void_p
) -> dict[str, float]:
    data = np.zeros(size_bytes // 4, np.float32)
    buffer = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.size)

    def run_shoal(count: int) -> None:
        for _ in range(count):
            group.allreduce(data)

    def run_c(count: int) -> None:
        if library.c_loop_run(c_group, *buffer, ctypes.c_size_t(count)) != 0:
            sys.exit("an allreduce from C failed")

    def run_mpi(count: int) -> None:
        world, in_place = WORLD, MPI.IN_PLACE
        for _ in range(count):
            world.Allreduce(in_place, data)

    loops = {"Shoal": run_shoal, "C": run_c, "mpi4py": run_mpi}
    return time_interleaved(loops, lambda value: WORLD.allreduce(value, MPI.MAX))


def main() -> None:
    library = ctypes.CDLL(sys.argv[1])
    library.c_loop_open.restype = ctypes.c_void_p
    with contextlib.ExitStack() as stack:
        address, secret = start_driver(stack)
        group = shoal.Group(driver=address, secret=secret, task_index=WORLD.rank)
        stack.enter_context(group)
        c_group = ctypes.c_void_p(
            library.c_loop_open(*map(str.encode, start_driver(stack)), WORLD.rank)
        )
        if not c_group:
            sys.exit("the group for C could not be opened")
        stack.callback(library.c_loop_close, c_group)
        times = [time_size(int(size), group, library, c_group) for size in sys.argv[2:]]
    if WORLD.rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main()
